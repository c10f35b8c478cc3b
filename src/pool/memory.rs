//! The pages that a pool holds, and the limit on them.

use std::ops::Range;

use crate::align::Alignment;
use crate::device::Device;
use crate::device::pages::{Held, round_growth};
use crate::error::Result;

/// Everything in `held` is committed on the device.
pub(super) struct Pages {
    held: Held,
    pub peak: usize,
    /// The bytes returned since this was last reported.
    pub returned: usize,
    pub limit: usize,
    /// The device's page size, if it can return pages.
    pub page: Option<Alignment>,
    /// No block reaches beyond this offset. Where pages cannot be returned, that is how the limit
    /// is kept.
    pub ceiling: usize,
}

impl Pages {
    pub fn new(device: &mut dyn Device, limit: usize) -> Result<Self> {
        let page = device.page_size();
        if let Some(page) = page {
            device.trim(page.round_down(limit).min(device.size()))?;
        }
        let ceiling = device.capacity().min(if page.is_some() { usize::MAX } else { limit });
        let mut held = Held::default();
        held.insert(0..device.size().min(ceiling));
        Ok(Self { peak: held.bytes(), returned: 0, held, limit, page, ceiling })
    }

    pub fn bytes(&self) -> usize {
        self.held.bytes()
    }

    /// While no page has been returned, the first comparison decides.
    #[inline]
    pub fn covers(&self, range: Range<usize>) -> bool {
        range.end <= self.held.prefix() || self.covers_above_prefix(range.start, range.end)
    }

    #[cold]
    fn covers_above_prefix(&self, start: usize, end: usize) -> bool {
        start == end || self.held.around(start).is_some_and(|run| end <= run.end)
    }

    /// The pages that `range` touches.
    pub fn under(&self, range: Range<usize>) -> Range<usize> {
        self.page.map_or(0..range.end, |page| page.outward(range))
    }

    /// By how much holding `pages` as well would exceed the limit.
    pub fn excess(&self, pages: &Range<usize>) -> usize {
        (self.bytes() + (pages.len() - self.held.count(pages.clone()))).saturating_sub(self.limit)
    }

    /// Commits `pages`, for which the limit has room.
    pub fn commit(&mut self, device: &dyn Device, pages: Range<usize>) -> Result<()> {
        device.commit(pages.clone())?;
        self.held.insert(pages);
        self.peak = self.peak.max(self.bytes());
        Ok(())
    }

    /// As [`Pages::commit`], with some of the free pages that follow, so that they make a huge page.
    pub fn commit_amply(&mut self, device: &dyn Device, pages: Range<usize>) -> Result<()> {
        let ample = self.under(pages.start..round_growth(pages.end).min(self.ceiling));
        if self.excess(&ample) == 0 && self.commit(device, ample).is_ok() {
            return Ok(());
        }
        self.commit(device, pages)
    }

    /// Chooses held pages that lie wholly in the `idle` ranges and outside `except`, until they
    /// come to `wanted` bytes. In each range the highest go first, as blocks are placed low.
    pub fn choose(
        &self,
        idle: impl Iterator<Item = Range<usize>>,
        except: &Range<usize>,
        wanted: usize,
    ) -> Vec<Range<usize>> {
        let (Some(page), mut chosen) = (self.page, Vec::new()) else { return Vec::new() };
        let mut left = page.outward(0..wanted.min(self.bytes())).end;
        for Range { start, end } in idle.map(|range| page.inward(range)) {
            let sides = [start..end.min(except.start), start.max(except.end)..end];
            let sides = sides.into_iter().filter(|side| !side.is_empty());
            let parts: Vec<_> = sides.flat_map(|side| self.held.present(side)).collect();
            for part in parts.into_iter().rev() {
                if left == 0 {
                    break;
                }
                let len = part.len().min(left);
                chosen.push(part.end - len..part.end);
                left -= len;
            }
            if left == 0 {
                break;
            }
        }
        chosen
    }

    /// # Safety
    /// No block touches the `chosen` pages.
    pub unsafe fn release(&mut self, device: &dyn Device, chosen: Vec<Range<usize>>) -> Result<()> {
        for pages in chosen {
            self.held.remove(pages.clone());
            // SAFETY: the caller's promise; and they are committed again before a block gets them.
            if let Err(error) = unsafe { device.release(pages.clone()) } {
                // Some of them may be gone. Have them all again, or count none.
                if device.commit(pages.clone()).is_ok() {
                    self.held.insert(pages);
                }
                return Err(error);
            }
            self.returned += pages.len();
        }
        Ok(())
    }
}
