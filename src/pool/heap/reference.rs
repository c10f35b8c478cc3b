//! Counting a heap's users: its blocks, its pool, and the requests that are under way.
//!
//! The count is under the heap's lock, which a request and a free take anyway. An `Arc` would cost
//! each block two more atomic operations.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::shared::Heap;
use super::state::HeapState;
use crate::device::Stream;
use crate::lender::{Borrower, Urge};
use crate::pool::serving::PoolState;
use crate::sync::{Guard, Quiet};

/// One user of a heap. The lender keeps the heap alive until the last has made it leave.
pub struct HeapRef(NonNull<Heap>);

static_assertions::assert_impl_all!(Heap: Send, Sync);
// SAFETY: the pointer stands for an `Arc<Heap>`.
unsafe impl Send for HeapRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for HeapRef {}

impl HeapRef {
    /// The first user of a new heap.
    pub(super) fn open(pool: &Arc<PoolState>, stream: Option<&Stream>) -> Self {
        let heap = Arc::as_ptr(&Heap::register(pool, stream));
        Self(NonNull::new(heap.cast_mut()).expect("an `Arc` is never null"))
    }

    /// A clone, for a caller that has the lock.
    ///
    /// # Safety
    /// `state` is this heap's.
    #[inline(always)]
    pub unsafe fn clone_under(&self, state: &mut HeapState) -> Self {
        state.users += 1;
        Self(self.0)
    }

    /// Lets `free` return a range under the lock, and ends this use in the same step.
    #[inline(always)]
    pub fn end_with(self, free: impl FnOnce(&Heap, &mut HeapState)) {
        let heap = ManuallyDrop::new(self).0;
        // SAFETY: the heap lives at least until it is unlocked with this user gone.
        let shared = unsafe { heap.as_ref() };
        let mut state = shared.state.lock();
        free(shared, &mut state);
        state.users -= 1;
        if state.users == 0 || !state.has_told {
            // SAFETY: it is that heap's state, and one of its uses has just ended.
            unsafe { tell_the_lender(heap, state) };
        }
    }
}

/// # Safety
/// `state` is that of the heap, and the caller has taken a user off its count since it locked that.
/// The heap may be gone before this returns, so it is no reference.
#[cold]
#[inline(never)]
unsafe fn tell_the_lender(pointer: NonNull<Heap>, mut state: Guard<'_, HeapState>) {
    let _quiet = Quiet::new();
    // SAFETY: the heap cannot leave while it is locked, and only its last user makes it.
    let heap = unsafe { pointer.as_ref() };
    let was_last = state.users == 0;
    heap.list(&mut state);
    let is_asleep = !was_last && heap.pool.sleep.is_set();
    state.users += usize::from(is_asleep);
    drop(state);
    if is_asleep {
        // The saved copy of a block goes with it. If the driver fails, that is only later.
        let user = HeapRef(pointer);
        let _ = user.give_back(Urge::Look);
    } else if was_last {
        let kept_by_the_lender = heap.leave();
        drop(kept_by_the_lender);
    }
}

impl Deref for HeapRef {
    type Target = Heap;

    #[inline(always)]
    fn deref(&self) -> &Heap {
        // SAFETY: a heap with a user has not left, so the lender keeps it.
        unsafe { self.0.as_ref() }
    }
}

impl PartialEq for HeapRef {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Clone for HeapRef {
    fn clone(&self) -> Self {
        // SAFETY: it is this heap's state.
        unsafe { self.clone_under(&mut self.state.lock()) }
    }
}

impl Drop for HeapRef {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.users -= 1;
        if state.users == 0 {
            // SAFETY: it is this heap's state, and this use has just ended.
            unsafe { tell_the_lender(self.0, state) };
        }
    }
}
