//! Which blocks of a prefix a sequence needs.

use std::ops::Range;

/// The blocks that the next token attends to: the `first` few, and the `last` few.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub first: usize,
    pub last: usize,
}

impl Window {
    pub fn slides(self) -> bool {
        self.last < usize::MAX
    }

    /// The most blocks that a sequence has while it grows token by token: besides the window, one
    /// that is being filled, and one so that draft tokens can be cut off.
    pub fn most_blocks(self) -> usize {
        self.first.saturating_add(self.last).saturating_add(2)
    }

    /// The indices of the blocks that a prefix of `blocks` does without.
    pub fn unneeded(self, blocks: usize) -> Range<usize> {
        self.first..blocks.saturating_sub(self.last).max(self.first)
    }

    /// The lengths in blocks that can be served, in rising order, given which blocks are there.
    pub fn servable(self, present: impl Iterator<Item = bool>) -> impl Iterator<Item = usize> {
        let mut run = 0;
        let present = present.zip(1..).take_while(move |&(there, len)| there || len > self.first);
        present.filter_map(move |(there, len)| {
            run = if there { run + 1 } else { 0 };
            (run >= self.last.min(len)).then_some(len)
        })
    }
}
