//! Moving a page: its memory is mapped at the new address too, and nothing waits for the GPU.

use std::collections::BTreeMap;
use std::ops::Range;

use super::old_addresses::PageId;
use super::pages::{Allocation, Mapping, Placed};
use super::virtual_memory::{VirtualMemory, while_doing};
use crate::error::{Result, Size};
use crate::range_set::RangeSet;

impl<D: VirtualMemory> Mapping<D> {
    /// As [`Device::move_pages`](crate::Device::move_pages). It declines if `from` has a bundle.
    ///
    /// # Safety
    /// As that method.
    pub unsafe fn move_pages(&self, from: &[Range<usize>], to: &[Range<usize>]) -> Result<bool> {
        let _turn = self.take_turn(&[from, to].concat());
        let Some(mut sources) = self.pages_in(from) else { return Ok(false) };

        // Each pair is a page's present offset and its next.
        let (mut returning, mut unmapped) = (Vec::new(), Vec::new());
        let old = self.old.lock();
        for target in self.offsets(to) {
            match old.at(target).and_then(|page| sources.remove(&page)) {
                Some(source) => returning.push((source.0, target)),
                None => unmapped.push(target),
            }
        }
        drop(old);
        let moving: Vec<_> = sources.into_values().zip(unmapped).collect();
        let placed = moving.iter().map(|((_, allocation), target)| (*target, allocation.clone()));
        // SAFETY: the caller vouches that no work uses what was mapped at `to`.
        unsafe { self.map_again(placed.collect())? };

        let moved = moving.iter().map(|((source, _), target)| (*source, *target));
        let old = &mut *self.old.lock();
        for (source, target) in moved.chain(returning) {
            let allocation = self.forget(source..source + self.page.get());
            old.remove(target);
            old.insert(source, allocation.id);
            self.keep(vec![(target, allocation)]);
        }
        Ok(true)
    }

    fn offsets(&self, ranges: &[Range<usize>]) -> impl Iterator<Item = usize> {
        ranges.iter().flat_map(|range| range.clone().step_by(self.page.get()))
    }

    /// Each page with its offset. `None` unless they are all single pages.
    fn pages_in(
        &self,
        ranges: &[Range<usize>],
    ) -> Option<BTreeMap<PageId, (usize, Allocation<D>)>> {
        let page = |offset| {
            let allocation = self.allocation_at(offset).filter(|it| it.len == self.page.get())?;
            Some((allocation.id, (offset, allocation)))
        };
        self.offsets(ranges).map(page).collect()
    }

    /// # Safety
    /// No queued work uses the offsets of `placed`, where nothing is held.
    unsafe fn map_again(&self, placed: Placed<D>) -> Result<()> {
        if placed.is_empty() {
            return Ok(());
        }
        let runs: RangeSet = placed.iter().map(|(at, page)| *at..at + page.len).collect();
        let (entered, len) = (self.driver.enter()?, Size(runs.total()));
        let runs: Vec<_> = runs.iter().collect();
        // SAFETY: the caller's promise.
        let cleared = unsafe { self.unmap_old_addresses_in(&runs, &entered) };
        let mapped = cleared.and_then(|()| self.map(&placed, &runs, &entered));
        mapped.map_err(|cause| while_doing(self.driver.id(), format_args!("move {len}"), &cause))
    }
}
