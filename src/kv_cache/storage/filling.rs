//! Zeros for new blocks, and for the slots of tokens that were cut off.

use std::ops::Range;

use super::store::Store;
use crate::block::{Block, Source, Target, copy_strided};
use crate::error::{ErrorKind, Result};
use crate::shape::{DType, Order, Shape, Walk};

/// A device that cannot fill is sent so many zeros at a time.
const ZEROS_AT_ONCE: usize = 1 << 20;

impl Store {
    /// Fills blocks that the caller has just taken. Neighbours take one call together, and pages that
    /// were never touched stay so.
    pub fn zero_blocks(&self, taken: &[u32]) -> Result<()> {
        if taken.is_empty() {
            return Ok(());
        }
        let own = self.blocks.lock();
        let mut sorted: Vec<_> = taken.iter().map(|&block| (block, own[block].is_fresh)).collect();
        drop(own);
        sorted.sort_unstable();
        self.eagerly(|eager| {
            for run in sorted.chunk_by(|low, high| low.0 + 1 == high.0) {
                let len = (run.len() - 1) * self.stride() + self.layout.block_bytes();
                // SAFETY: every block of the run is backed, and nobody has it yet.
                let mut bytes = unsafe { eager.part_mut(run[0].0, 0..len) };
                // Sparing takes a system call, which a cache that only reuses its blocks does without.
                let has_fresh = run.iter().any(|&(_, is_fresh)| is_fresh);
                let outcome = if has_fresh { bytes.zero_sparingly() } else { bytes.zero() };
                or_send_zeros(outcome, bytes)?;
            }
            Ok(())
        })
    }

    /// Fills some `slots` of every plane. Planes of one size take one call together.
    ///
    /// # Safety
    /// The block is live, and the caller's alone.
    pub unsafe fn zero_slots(&self, block: u32, slots: Range<usize>) -> Result<()> {
        self.eagerly(|eager| {
            let mut start = 0;
            for run in &self.layout.runs {
                let plane = self.layout.block_tokens * run.token_bytes;
                let (skipped, len) = (slots.start * run.token_bytes, slots.len() * run.token_bytes);
                let shape =
                    Shape::strided(DType::U8, &[run.planes, len], &[plane, 1], Order::RowMajor)?;
                // SAFETY: the caller's promise.
                let mut bytes = unsafe { eager.part_mut(block, start..start + run.planes * plane) };
                let target = Target::Block(bytes.view_mut().narrow(skipped..run.planes * plane)?);
                match copy_strided(Source::Zeros, target, &Walk::between(&shape, &shape)?) {
                    Ok(()) => {}
                    Err(error) => {
                        for from in (0..run.planes).map(|at| at * plane + skipped) {
                            let slots = bytes.view_mut().narrow(from..from + len)?;
                            or_send_zeros(Err(error.clone()), slots)?;
                        }
                    }
                }
                start += run.planes * plane;
            }
            Ok(())
        })
    }
}

/// If a fill has failed because the device has no way to fill, copies zeros from the host.
fn or_send_zeros(outcome: Result<()>, mut bytes: Block<'_>) -> Result<()> {
    if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotHostMemory) {
        return outcome;
    }
    let (len, zeros) = (bytes.len(), vec![0; bytes.len().min(ZEROS_AT_ONCE)]);
    for from in (0..len).step_by(ZEROS_AT_ONCE) {
        let to = len.min(from + ZEROS_AT_ONCE);
        bytes.view_mut().narrow(from..to)?.copy_from_host(&zeros[..to - from])?;
    }
    Ok(())
}
