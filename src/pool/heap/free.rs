//! Returning a block to its heap.

use std::ptr::NonNull;

use super::Settle;
use super::lanes::{Extra, Fence};
use super::state::{Freed, Heap, State};
use crate::device::{Streams, poison};
use crate::pool::index::NodeId;
use crate::sync::Guard;

impl Heap {
    /// Frees a block that has nothing but its range.
    ///
    /// # Safety
    /// The block is an owner of `this`, and is not used again. (The heap may be gone afterwards,
    /// which is why this takes no reference.)
    #[inline]
    pub unsafe fn free_plain(this: NonNull<Self>, node: NodeId) {
        // SAFETY: the block keeps the heap alive until the lock is released.
        let mut guard = unsafe { this.as_ref() }.state.lock();
        guard.counts.owners -= 1;
        if guard.free_plain(node) || guard.counts.owners == 0 {
            finish_plain(guard);
        }
    }

    /// Frees any block, or parks it if a graph may still use it.
    ///
    /// # Safety
    /// As [`Heap::free_plain`].
    #[inline(never)]
    pub unsafe fn free(this: NonNull<Self>, node: NodeId, mut extra: Box<Extra>) {
        // The usual block on a GPU: one stream has used it, and that stream has a lane.
        if let Extra { streams: Some(Streams { own, others }), entry: None, parked: false, len } =
            &mut *extra
            && others.get_mut().is_empty()
            && node != NodeId::NONE
            && !poison::ENABLED
            && !own.raw().is_capturing()
        {
            // SAFETY: the block keeps the heap alive, and here is not its last owner.
            let State { counts, index, lanes, .. } = &mut *unsafe { this.as_ref() }.state.lock();
            if let Some(lane) = lanes.of(own).filter(|_| counts.owners > 1) {
                (counts.headroom, counts.owners) = (counts.headroom + *len, counts.owners - 1);
                index.free(node, lane.lists[0]);
                return lane.spare.push(extra);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { Self::give_back(this, Freed { node, extra }, true) }
    }

    /// Frees a block that was parked.
    pub fn free_captured(&self, freed: Freed) {
        // SAFETY: the heap outlives the borrow.
        unsafe { Self::give_back(self.into(), freed, false) }
    }

    #[inline(never)]
    unsafe fn give_back(this: NonNull<Self>, Freed { node, mut extra }: Freed, owned: bool) {
        // The driver is asked before the lock is taken.
        let (mut parked, mut fences) = (std::mem::take(&mut extra.parked), Vec::new());
        if let Some(Streams { own, others }) = &mut extra.streams {
            let others = others.get_mut();
            parked |= own.raw().is_capturing();
            if !others.is_empty() {
                parked |= others.iter().any(|stream| stream.raw().is_capturing());
                if !parked {
                    fences = others.drain(..).chain([own.clone()]).map(Fence::now).collect();
                }
            }
        }

        // SAFETY: the caller keeps the heap alive until the lock is released.
        let heap = unsafe { this.as_ref() };
        let mut guard = heap.state.lock();
        let state = &mut *guard;
        state.counts.kept = state.counts.kept + usize::from(parked) - usize::from(!owned);
        let mut unwanted = None;
        if parked {
            state.captured.push(Freed { node, extra });
        } else {
            state.counts.headroom += extra.len;
            if let Some(entry) = extra.entry.take() {
                state.ledger.close(entry);
            }
            if node != NodeId::NONE {
                heap.device.poison(|| state.index.range(node), extra.len, 0);
            }
            unwanted = state.lanes.free(&mut state.index, node, extra, fences);
        }
        let crowded = if state.lanes.is_crowded() { state.itself.clone() } else { None };
        let last = if owned { state.lose_owner() } else { None };
        drop(guard);
        if let Some(heap) = crowded {
            // What fails now is tried again, and reported, when memory is short.
            let _ = heap.settle(Settle::Poll);
        }
        drop((unwanted, last));
    }
}

/// Merges, unlocks, and lets the heap go if it has no owner left.
#[inline(never)]
fn finish_plain(mut guard: Guard<'_, State>) {
    guard.merge();
    if guard.counts.owners == 0 {
        let itself = guard.itself.take();
        drop((guard, itself));
    }
}
