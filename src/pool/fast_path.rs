//! The fast path: a free range in the request's own heap, at the device's alignment.

use std::sync::atomic::Ordering::Relaxed;

use super::blocks::{PoolBlock, Pooled};
use super::core::Core;
use crate::block::BlockOf;
use crate::device::{Stream, poison};

impl Core {
    /// `None` sends the request down the slow path. An empty block always goes there, and so does any
    /// while blocks need more than a range: with tracking, in a recording, under AddressSanitizer.
    #[inline(always)]
    pub fn alloc_quickly(&self, len: usize, stream: Option<&Stream>) -> Option<PoolBlock> {
        self.follow_fork();
        let lender = &*self.state.lender;
        if len == 0 || self.tracking || poison::ENABLED || lender.detours.load(Relaxed) > 0 {
            return None;
        }
        if self.state.sleep.is_set() {
            return None;
        }
        let size = self.alignment.round_up(len)?;
        let last_start = lender.ceiling().checked_sub(len)?;
        let (offset, owner) = match stream.or(self.stream.as_ref()) {
            None => {
                let padding = u32::try_from(size - len).ok()?;
                let (heap, mut state) = self.heaps.lock_own()?;
                let (node, offset) = state.index.take(size, last_start)?;
                // SAFETY: it is that heap's state.
                let owner = Pooled::plain(unsafe { heap.clone_under(&mut state) }, node, padding);
                heap.count_allocation(state, len, offset + len);
                (offset, owner)
            }
            Some(stream) => self.take_on(stream, len, size, last_start)?,
        };
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        Some(unsafe { BlockOf::new(owner.heap().base + offset, len, owner) })
    }

    /// Only a stream that the slow path has checked has a heap.
    #[inline(never)]
    fn take_on(
        &self,
        stream: &Stream,
        len: usize,
        size: usize,
        last_start: usize,
    ) -> Option<(usize, Pooled)> {
        let (heap, node, offset) = self.heaps.with_heap_of(stream, |heap| {
            let mut state = heap.state.lock();
            if state.is_crowded() {
                return None;
            }
            let (node, offset) = state.index.take(size, last_start)?;
            // SAFETY: it is that heap's state.
            let user = unsafe { heap.clone_under(&mut state) };
            heap.count_allocation(state, len, offset + len);
            Some((user, node, offset))
        })??;
        Some((offset, Pooled::with_extra(heap, node, self.extra(len, Some(stream), None))))
    }
}
