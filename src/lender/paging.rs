//! All that depends on whether a device can return pages.
//!
//! | | with pages | without |
//! | --- | --- | --- |
//! | the unit of lending | a page | the alignment |
//! | the root's limit | bounds the pages that are held | is an offset by which blocks end |
//! | a growable block or a KV cache | sets addresses aside | takes ranges as a heap does |
//! | free pages | can be released | stay |

use std::ops::Range;

use crate::align::Alignment;
use crate::device::Device;
use crate::error::{Result, Size};

#[derive(Clone, Copy)]
pub(crate) struct Paging {
    has_pages: bool,
    /// The unit of lending.
    pub page: Alignment,
    capacity: usize,
}

impl Paging {
    /// Leaves `device` holding at most `limit` bytes, in pages that can each be returned.
    pub(super) fn adopt(device: &mut dyn Device, limit: usize) -> Result<Self> {
        let (alignment, capacity) = (device.alignment(), device.capacity());
        let Some(page) = device.page_size().map(|page| page.max(alignment)) else {
            return Ok(Self { has_pages: false, page: alignment, capacity });
        };
        let keep = page.round_down(limit.min(device.size()));
        match device.first_bundle() {
            Some(bundle) => {
                device.trim(bundle.min(keep))?;
                device.commit(0..keep)?;
            }
            None => device.trim(keep)?,
        }
        Ok(Self { has_pages: true, page, capacity })
    }

    /// The offset by which blocks end, in a root pool with this limit.
    pub(super) fn ceiling(self, limit: usize) -> usize {
        if self.has_pages { self.capacity } else { self.capacity.min(limit) }
    }

    /// The bytes that may be lent under a limit. Without pages, the last unit may reach past it.
    pub fn budget_for(self, limit: usize) -> usize {
        let whole = |bytes| self.page.outward(0..bytes).end;
        let limit = limit.min(whole(self.capacity));
        if self.has_pages { limit } else { whole(limit) }
    }

    /// Whether addresses are plentiful, so that a borrower may set aside more than it has memory
    /// for, and threads may have a heap each. Otherwise addresses are the memory: evicting a block
    /// frees them, and two heaps would cut them up where one would not.
    pub fn has_spare_addresses(self) -> bool {
        self.has_pages
    }

    /// Whether releasing free pages gives the system anything.
    pub fn can_release(self) -> bool {
        self.has_pages
    }

    /// What to ask the device for, so that it holds `pages`. Without pages it holds a prefix.
    pub(super) fn to_commit(self, pages: Range<usize>, ceiling: usize) -> Range<usize> {
        let start = if self.has_pages { pages.start } else { 0 };
        start..pages.end.min(ceiling)
    }

    /// The longest block that fits in the vacant `run`.
    pub(super) fn usable_len(self, run: Range<usize>, ceiling: usize) -> usize {
        let pages = self.page.inward(run);
        let run = pages.start..pages.end.min(ceiling);
        if self.has_pages { self.page.inward(run).len() } else { run.len() }
    }

    /// For an error message: why live blocks can need more than their lengths.
    pub fn rounding_rule(self) -> String {
        if self.has_pages {
            format!("each page of {} that a block touches counts whole", Size(self.page.get()))
        } else {
            format!("each block takes a multiple of {}", Size(self.page.get()))
        }
    }

    /// For an error message: why a limit that is above the live bytes can be too low.
    pub fn why_a_limit_is_too_low(self) -> &'static str {
        if self.has_pages {
            ", and each page that a block touches counts whole"
        } else {
            ", of which some lie beyond it on a device without pages"
        }
    }

    /// How much of what it is lent a pool holds. Without pages, the last unit ends at the limit.
    pub fn held_under(self, limit: usize, lent: usize) -> usize {
        if self.has_pages { lent } else { lent.min(limit) }
    }

    /// Whether a pool with this limit would run out of addresses first, and should be told so.
    pub fn is_beyond_reach(self, limit: usize) -> bool {
        self.has_pages && self.capacity < limit && limit < usize::MAX
    }
}
