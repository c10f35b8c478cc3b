//! Filling a pool's blocks with zeros, together with their padding.

use super::{GrowableBlock, PoolBlock};
use crate::block::Block;
use crate::error::Result;

impl PoolBlock {
    #[inline]
    pub(in crate::pool) fn zero_with_padding(&mut self) -> Result<()> {
        // SAFETY: it is the whole block.
        unsafe { zero_tail(self.view_mut()) }
    }
}

impl GrowableBlock {
    pub(super) fn zero_with_padding_from(&mut self, start: usize) -> Result<()> {
        let end = self.len();
        // SAFETY: it ends where the block does.
        unsafe { zero_tail(self.view_mut().narrow(start..end)?) }
    }
}

/// Zeros `tail`, and what follows it up to the device's alignment.
///
/// # Safety
/// `tail` ends where a pool's block does.
unsafe fn zero_tail(mut tail: Block<'_>) -> Result<()> {
    if tail.is_empty() {
        return Ok(());
    }
    let (device, start) = (tail.backing().device(), tail.offset());
    let end = start + tail.len();
    // The last block's padding may lie beyond the device.
    let held = if device.page_size().is_some() { device.capacity() } else { device.size() };
    let padded = start..(end + device.alignment().padding(end)).min(held).max(end);
    // SAFETY: a block's range, and the pages that it is lent, end at a multiple of the alignment.
    unsafe { tail.fill_with_padding(padded, |all| all.zero_sparingly_if_large()) }
}
