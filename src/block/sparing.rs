//! Filling a block with zeros without touching its pages.
//!
//! A page that the system has just given reads as zeros, and takes no memory until it is written. So
//! the device is asked to zero a large block, which it can do without writing to such pages.

use std::ops::Range;

use super::{Block, BlockOf, Unique, Writable};
use crate::device::poison;
use crate::error::Result;

/// From this length on, a system call costs little beside filling the block.
const LARGE: usize = 256 << 10;

impl<O: Writable> BlockOf<O> {
    /// Has `fill` write the offsets `padded`, which are the block's and its padding's.
    ///
    /// # Safety
    /// They are all held, and no other block has any of them.
    #[inline]
    pub(crate) unsafe fn fill_with_padding(
        &mut self,
        padded: Range<usize>,
        fill: impl FnOnce(&mut Block<'_>) -> Result<()>,
    ) -> Result<()> {
        let (backing, own) = (self.backing(), self.offset()..self.offset() + self.len);
        poison::allow(backing.data(), padded.clone());
        // SAFETY: the caller's promise, and `&mut self` keeps users of this block away.
        let mut whole =
            unsafe { BlockOf::new(backing.base() + padded.start, padded.len(), Unique(backing)) };
        let filled = fill(&mut whole);
        poison::forbid(backing.data(), padded.start..own.start);
        poison::forbid(backing.data(), own.end..padded.end);
        filled
    }

    #[inline]
    pub(crate) fn zero_sparingly_if_large(&mut self) -> Result<()> {
        if self.len >= LARGE { self.zero_sparingly() } else { self.zero() }
    }

    /// As [`zero`](Self::zero), but pages that were never touched stay so, at the price of a
    /// system call.
    #[inline(never)]
    pub(crate) fn zero_sparingly(&mut self) -> Result<()> {
        self.check_awake()?;
        let range = self.offset()..self.offset() + self.len;
        // SAFETY: the block's bytes are held, and it has them to itself.
        if unsafe { self.backing().device().zero_sparingly(range) } {
            return Ok(());
        }
        self.zero()
    }
}
