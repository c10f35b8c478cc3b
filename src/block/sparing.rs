//! Filling a block with zeros without touching its pages.
//!
//! A page that the system has just given reads as zeros, and takes no memory until it is written. So
//! the device is asked to zero a large block, which it can do without writing to such pages.

use super::{BlockOf, Writable};
use crate::error::Result;

/// From this length on, a system call costs little beside filling the block.
const LARGE: usize = 256 << 10;

impl<O: Writable> BlockOf<O> {
    #[inline]
    pub(crate) fn zero_sparingly_if_large(&mut self) -> Result<()> {
        if self.len >= LARGE { self.zero_sparingly() } else { self.zero() }
    }

    /// As [`zero`](Self::zero), but pages that were never touched stay so, at the price of a
    /// system call.
    #[inline(never)]
    pub(crate) fn zero_sparingly(&mut self) -> Result<()> {
        let range = self.offset()..self.offset() + self.len;
        // SAFETY: the block's bytes are held, and it has them to itself.
        if unsafe { self.backing().device().zero_sparingly(range) } {
            return Ok(());
        }
        self.zero()
    }
}
