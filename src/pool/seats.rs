//! Which heap a thread allocates from: its *seat*. Every thread starts at the first heap. When two
//! keep meeting at one heap's lock, one of them moves to the next.

#![forbid(unsafe_code)]

use std::cell::Cell;

use super::heap::{Heap, State};
use super::shared::{Core, MAX_HEAPS};
use crate::sync::{self, Guard, thread_id};

sync::thread_local!(static SEAT: Cell<usize> = Cell::new(0));

impl Core {
    /// The index of the calling thread's heap.
    pub(super) fn home(&self) -> usize {
        Some(SEAT.with(Cell::get)).filter(|&seat| self.heaps[seat].get().is_some()).unwrap_or(0)
    }

    #[inline(always)]
    pub(super) fn home_heap(&self) -> &Heap {
        self.heaps[SEAT.with(Cell::get) % MAX_HEAPS].get().unwrap_or(&self.first)
    }

    /// Waits for a heap that was found locked. The first thread to find it so becomes its
    /// *resident* and stays. The next moves to another heap, and gets `None`. A thread that only
    /// frees here drives nobody away.
    #[cold]
    pub(super) fn wait_for<'a>(&self, heap: &'a Heap) -> Option<Guard<'a, State>> {
        let mut state = heap.state.lock();
        // Without pages to pass between heaps, one heap's free memory would be lost to another.
        if !self.paged || state.resident == 0 || state.resident == thread_id() {
            state.resident = thread_id();
            return Some(state);
        }
        // The resident thread may have ended. If not, it takes its place again at its next wait.
        state.resident = 0;
        drop(state);
        let next = (self.home() + 1) % MAX_HEAPS;
        let _books = self.books.lock();
        self.heaps[next].get_or_init(|| Heap::new(&self.first.device));
        SEAT.with(|seat| seat.set(next));
        None
    }
}
