//! A sequence's table of blocks.
//!
//! A block's *index* is its first position divided by the tokens in a block. Its *entry* is its
//! place in the table. The two differ once blocks are forgotten, since the table leaves those out:
//!
//! ```text
//!  index      0   1   2   3   4   5
//!  table    [ 6 ]           [ 8   3 ]     one block is kept for good; three are left out
//! ```

#![forbid(unsafe_code)]

use std::ops::Range;

use crate::kv_cache::index::Window;

#[derive(Clone)]
pub struct Table {
    pub entries: Vec<u32>,
    /// The blocks at the start that are never forgotten.
    pub first: usize,
    /// The blocks after those that have been.
    pub forgotten: usize,
}

impl Table {
    /// The table of a prefix of `blocks`. `block_at` gives each one that the window needs.
    pub fn new(window: Window, blocks: usize, block_at: impl FnMut(usize) -> u32) -> Self {
        let gap = window.unneeded(blocks);
        let entries = (0..gap.start.min(blocks)).chain(gap.end..blocks).map(block_at).collect();
        Self { entries, first: window.first, forgotten: gap.len() }
    }

    /// The index after the last block's.
    #[inline]
    pub fn end(&self) -> usize {
        self.entries.len() + self.forgotten
    }

    /// The indices of the forgotten blocks.
    pub fn gap(&self) -> Range<usize> {
        self.first..self.first + self.forgotten
    }

    /// The entry of the block at `index`, which is not forgotten.
    #[inline]
    pub fn entry(&self, index: usize) -> usize {
        if index < self.first { index } else { index - self.forgotten }
    }

    /// The index of the block at `entry`.
    pub fn index(&self, entry: usize) -> usize {
        if entry < self.first { entry } else { entry.saturating_add(self.forgotten) }
    }

    /// Forgets the blocks before `index`, but for the first few, and gives those that it had.
    pub fn forget_before(&mut self, index: usize) -> Vec<u32> {
        let count = index.saturating_sub(self.gap().end);
        if count == 0 {
            return Vec::new();
        }
        self.forgotten += count;
        self.entries.drain(self.first..self.entries.len().min(self.first + count)).collect()
    }

    /// Drops the blocks from `index` on, and gives those that were not forgotten.
    pub fn truncate(&mut self, index: usize) -> Vec<u32> {
        self.forgotten = self.forgotten.min(index.saturating_sub(self.first));
        self.entries.split_off(self.entry(index).min(self.entries.len()))
    }
}
