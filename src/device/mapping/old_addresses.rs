//! The addresses that a GPU's pages have moved away from.
//!
//! Queued work may still use such an address, so it stays mapped. It is unmapped when other memory is
//! to go there, or when its page is returned. A page that moves back needs no driver call.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Names a page's memory, wherever that is mapped.
pub(super) type PageId = u64;

#[derive(Default)]
pub(super) struct OldAddresses {
    by_offset: BTreeMap<usize, PageId>,
    by_page: BTreeSet<(PageId, usize)>,
}

impl OldAddresses {
    pub fn insert(&mut self, offset: usize, page: PageId) {
        self.by_offset.insert(offset, page);
        self.by_page.insert((page, offset));
    }

    pub fn remove(&mut self, offset: usize) {
        if let Some(page) = self.by_offset.remove(&offset) {
            self.by_page.remove(&(page, offset));
        }
    }

    /// The page that is still mapped at `offset`.
    pub fn at(&self, offset: usize) -> Option<PageId> {
        self.by_offset.get(&offset).copied()
    }

    pub fn within(&self, range: Range<usize>) -> Vec<usize> {
        self.by_offset.range(range).map(|(&offset, _)| offset).collect()
    }

    pub fn of(&self, page: PageId) -> Vec<usize> {
        self.by_page.range((page, 0)..=(page, usize::MAX)).map(|&(_, offset)| offset).collect()
    }
}
