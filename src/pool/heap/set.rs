//! Which of a pool's heaps a request goes to.
//!
//! With streams, each has its own. Without, every thread starts at the first heap, and when two
//! keep meeting at one heap's lock, one of them moves on to the next.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use super::reference::HeapRef;
use super::shared::Heap;
use super::state::HeapState;
use crate::device::Stream;
use crate::error::Result;
use crate::lender::{Borrower, Urge};
use crate::pool::serving::PoolState;
use crate::sync::{self, ForkDelay, Guard, Lock, Mutex, Quiet, Rank, thread_id};

pub const MAX_THREAD_HEAPS: usize = 16;
/// A server may make a stream for each request. From this many on, a new one ends the heaps that
/// have no blocks. PyTorch goes round 32 streams.
const MANY_STREAMS: usize = 40;

sync::thread_local!(
    /// The number of this thread's heap, in every pool.
    static HEAP_NUMBER: Cell<usize> = Cell::new(0)
);

#[inline(always)]
pub fn heap_number() -> usize {
    HEAP_NUMBER.with(Cell::get) % MAX_THREAD_HEAPS
}

pub struct Heaps {
    of_threads: [OnceLock<HeapRef>; MAX_THREAD_HEAPS],
    of_streams: Lock<Vec<HeapRef>>,
    /// In a pool for graphs: taken while pages are on their way from one heap to another.
    pub(super) moving: Mutex<()>,
}

impl Heaps {
    pub fn new() -> Self {
        Self {
            of_threads: Default::default(),
            of_streams: Lock::new(Rank::StreamHeaps, Vec::new()),
            moving: Mutex::new(Rank::GraphPages, ()),
        }
    }

    /// The calling thread's heap, locked. `None` if it has to be made first.
    #[inline(always)]
    pub fn lock_own(&self) -> Option<(&HeapRef, Guard<'_, HeapState>)> {
        let heap = self.of_threads[heap_number()].get()?;
        Some((heap, heap.state.try_lock().or_else(|| wait_or_move(heap))?))
    }

    /// Lends `work` the heap of `stream`, if it has one.
    pub fn with_heap_of<R>(&self, stream: &Stream, work: impl FnOnce(&HeapRef) -> R) -> Option<R> {
        let heaps = self.of_streams.lock();
        let find = |same: fn(&Stream, &Stream) -> bool| {
            heaps.iter().find(|heap| heap.stream.as_ref().is_some_and(|own| same(own, stream)))
        };
        find(Stream::is_clone_of).or_else(|| find(Stream::eq)).map(work)
    }

    /// The heap for a request on `stream`, which is made if need be.
    pub fn open(&self, pool: &Arc<PoolState>, stream: Option<&Stream>) -> Result<HeapRef> {
        let Some(stream) = stream else {
            let own = &self.of_threads[heap_number()];
            let _no_fork = own.get().is_none().then(ForkDelay::new);
            return Ok(own.get_or_init(|| HeapRef::open(pool, None)).clone());
        };
        if let Some(heap) = self.with_heap_of(stream, HeapRef::clone) {
            return Ok(heap);
        }
        if self.of_streams.lock().len() >= MANY_STREAMS {
            for heap in self.all() {
                heap.give_back(Urge::Look)?;
            }
            self.drop_empty();
        }
        // If two threads get here at once, the second heap is never found, and ends as empty.
        let heap = HeapRef::open(pool, Some(stream));
        self.of_streams.lock().push(heap.clone());
        Ok(heap)
    }

    pub fn all(&self) -> Vec<HeapRef> {
        let of_threads = self.of_threads.iter().filter_map(OnceLock::get);
        self.of_streams.lock().iter().chain(of_threads).cloned().collect()
    }

    /// Lets go of the streams whose heaps have no pages and no other user.
    pub fn drop_empty(&self) {
        let is_empty = |heap: &mut HeapRef| {
            let state = heap.state.lock();
            state.users == 1 && state.index.end() == 0
        };
        let _empty: Vec<_> = self.of_streams.lock().extract_if(.., is_empty).collect();
    }

    /// Has the lender ask every heap again, once graphs no longer keep their pages.
    pub fn list_all(&self) {
        let _quiet = Quiet::new();
        for heap in self.all() {
            heap.list(&mut heap.state.lock());
        }
    }
}

/// Waits for a heap that was found locked. The first thread to find it so becomes its *resident*,
/// and stays. The next moves on, and gets `None`. A thread that only frees here drives nobody away.
#[cold]
fn wait_or_move(heap: &Heap) -> Option<Guard<'_, HeapState>> {
    let mut state = heap.state.lock();
    let may_part = heap.pool.lender.paging.has_spare_addresses();
    if !may_part || state.resident == 0 || state.resident == thread_id() {
        state.resident = thread_id();
        return Some(state);
    }
    // The resident may have ended. If not, it takes its place again at its next wait.
    state.resident = 0;
    HEAP_NUMBER.with(|number| number.set(heap_number() + 1));
    None
}
