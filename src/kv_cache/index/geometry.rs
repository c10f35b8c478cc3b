//! Which blocks lie on which pages. Pages are given as offsets from the start of block 0.

use std::ops::Range;

use crate::align::Alignment;

#[derive(Clone, Copy)]
pub struct Geometry {
    /// The bytes from one block to the next.
    pub stride: usize,
    /// The unit of lending.
    pub page: Alignment,
    /// Every block has a lower number than this.
    pub blocks: usize,
}

impl Geometry {
    /// Whether no two blocks share a page, so that every block costs the same.
    pub fn is_uniform(self) -> bool {
        self.page.is_aligned(self.stride)
    }

    /// Whether a block can lie wholly on pages that other blocks keep. It is then called a *hole*.
    pub fn has_holes(self) -> bool {
        !self.is_uniform() && self.stride / 2 < self.page.get()
    }

    /// The bytes that are kept beside admitted blocks. Where blocks lie across the edges of pages,
    /// freeing one can leave a part of a block on either side that no other can use.
    pub fn margin(self) -> usize {
        if self.is_uniform() || self.page.get().is_multiple_of(self.stride) {
            return 0;
        }
        self.page.outward(0..2 * self.stride.min(self.page.get())).end
    }

    /// The pages that `blocks` touch.
    pub fn pages_of(self, blocks: Range<usize>) -> Range<usize> {
        self.page.outward(blocks.start * self.stride..blocks.end * self.stride)
    }

    /// Those of them that no other block touches.
    pub fn pages_only_of(self, blocks: Range<usize>) -> Range<usize> {
        let is_last = blocks.end == self.blocks;
        let end =
            if is_last { self.pages_of(blocks.clone()).end } else { blocks.end * self.stride };
        self.page.inward(blocks.start * self.stride..end)
    }

    /// The blocks that touch `pages`.
    pub fn blocks_on(self, pages: Range<usize>) -> Range<usize> {
        pages.start / self.stride..pages.end.div_ceil(self.stride).min(self.blocks)
    }

    /// How many of the first `blocks` can be had for `bytes`, if all of them take the new `pages`.
    pub fn affordable(self, blocks: Range<usize>, pages: Range<usize>, bytes: usize) -> usize {
        if pages.len() <= bytes {
            return blocks.len();
        }
        let paid_to = pages.start + self.page.round_down(bytes);
        (paid_to / self.stride).saturating_sub(blocks.start)
    }
}
