//! A sequence's table of blocks.
//!
//! A block's *index* is its first position divided by the tokens in a block. Its *entry* is its
//! place in the table. The two differ only where the table leaves forgotten blocks out:
//!
//! ```text
//!  index            0   1   2   3   4   5
//!  no window      [ -   -   -   -   8   3 ]     forgotten blocks stay, as NO_BLOCK
//!  with a window  [ 6 ]           [ 8   3 ]     one block is kept for good; three are left out
//! ```

#![forbid(unsafe_code)]

use std::ops::Range;

use crate::kv_cache::index::Window;

/// In a table, in place of a block that has been forgotten.
pub const NO_BLOCK: u32 = u32::MAX;

#[derive(Clone)]
pub struct Table {
    pub entries: Vec<u32>,
    /// The blocks at the start that are never forgotten.
    pub first: usize,
    /// The blocks after those that have been.
    forgotten: usize,
    /// Whether they are left out of `entries`.
    compact: bool,
}

impl Table {
    /// The table of a prefix of `blocks`. `block_at` gives each one that the window needs.
    pub fn new(window: Window, blocks: usize, block_at: impl FnMut(usize) -> u32) -> Self {
        let gap = window.unneeded(blocks);
        let entries = (0..gap.start.min(blocks)).chain(gap.end..blocks).map(block_at).collect();
        Self { entries, first: window.first, forgotten: gap.len(), compact: window != Window::FULL }
    }

    /// The number of forgotten blocks that have no entry.
    #[inline]
    pub fn left_out(&self) -> usize {
        if self.compact { self.forgotten } else { 0 }
    }

    /// The index after the last block's.
    #[inline]
    pub fn end(&self) -> usize {
        self.entries.len() + self.left_out()
    }

    /// The indices of the forgotten blocks.
    pub fn gap(&self) -> Range<usize> {
        self.first..self.first + self.forgotten
    }

    /// The entry of the block at `index`, which is not forgotten.
    #[inline]
    pub fn entry(&self, index: usize) -> usize {
        if index < self.first { index } else { index - self.left_out() }
    }

    /// The index of the block at `entry`.
    pub fn index(&self, entry: usize) -> usize {
        if entry < self.first { entry } else { entry.saturating_add(self.left_out()) }
    }

    /// The entries that have a block.
    pub fn kept(&self) -> Range<usize> {
        self.forgotten - self.left_out()..self.entries.len()
    }

    /// Their blocks.
    pub fn blocks(&self) -> &[u32] {
        &self.entries[self.kept()]
    }

    /// Forgets the blocks before `index`, but for the first few, and gives them.
    pub fn forget_before(&mut self, index: usize) -> Vec<u32> {
        let (from, count) = (self.entry(self.gap().end), index.saturating_sub(self.gap().end));
        if count == 0 {
            return Vec::new();
        }
        self.forgotten += count;
        let stand_ins = std::iter::repeat_n(NO_BLOCK, if self.compact { 0 } else { count });
        self.entries.splice(from..from + count, stand_ins).collect()
    }

    /// Drops the blocks from `index` on, and gives those that were not forgotten.
    pub fn truncate(&mut self, index: usize) -> Vec<u32> {
        self.forgotten = self.forgotten.min(index.saturating_sub(self.first));
        let from = self.entry(index).min(self.entries.len());
        self.entries.drain(from..).filter(|&block| block != NO_BLOCK).collect()
    }
}
