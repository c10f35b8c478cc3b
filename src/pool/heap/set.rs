//! Which of a pool's heaps a request goes to.
//!
//! With streams, each has its own. Without, every thread starts at the first heap, and when two
//! keep meeting at one heap's lock, one of them moves on to the next.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use super::shell::Heap;
use crate::device::Stream;
use crate::error::Result;
use crate::pool::account::Account;
use crate::pool::heap_state::HeapState;
use crate::pool::lender::{Borrower, Urge};
use crate::sync::{self, ForkDelay, Guard, Lock, thread_id};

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

#[derive(Default)]
pub struct Heaps {
    of_threads: [OnceLock<Arc<Heap>>; MAX_THREAD_HEAPS],
    of_streams: Lock<Vec<Arc<Heap>>>,
}

impl Heaps {
    /// The calling thread's heap, locked. `None` if it has to be made first.
    #[inline(always)]
    pub fn lock_own(&self) -> Option<(&Arc<Heap>, Guard<'_, HeapState>)> {
        let heap = self.of_threads[heap_number()].get()?;
        Some((heap, heap.state.try_lock().or_else(|| wait_or_move(heap))?))
    }

    pub fn of_stream(&self, stream: &Stream) -> Option<Arc<Heap>> {
        let heaps = self.of_streams.lock();
        let find = |same: fn(&Stream, &Stream) -> bool| {
            heaps.iter().find(|heap| heap.stream.as_ref().is_some_and(|own| same(own, stream)))
        };
        find(Stream::is_clone_of).or_else(|| find(Stream::eq)).cloned()
    }

    /// The heap for a request on `stream`, which is made if need be.
    pub fn open(&self, account: &Arc<Account>, stream: Option<&Stream>) -> Result<Arc<Heap>> {
        let Some(stream) = stream else {
            let own = &self.of_threads[heap_number()];
            let _no_fork = own.get().is_none().then(ForkDelay::new);
            return Ok(own.get_or_init(|| Heap::new(account, None)).clone());
        };
        if let Some(heap) = self.of_stream(stream) {
            return Ok(heap);
        }
        if self.of_streams.lock().len() >= MANY_STREAMS {
            let _turn = account.lender.turn()?;
            self.all().iter().try_for_each(|heap| heap.give_back(Urge::Watch))?;
            self.drop_empty();
        }
        // If two threads get here at once, the second heap is never found, and ends as empty.
        let heap = Heap::new(account, Some(stream));
        self.of_streams.lock().push(heap.clone());
        Ok(heap)
    }

    pub fn all(&self) -> Vec<Arc<Heap>> {
        let of_threads = self.of_threads.iter().filter_map(OnceLock::get);
        self.of_streams.lock().iter().chain(of_threads).cloned().collect()
    }

    /// Lets go of the streams whose heaps have no pages. A graph's heap has to keep those that a
    /// growable block, or a request that is under way, may yet bring it.
    pub fn drop_empty(&self) {
        let is_empty = |heap: &mut Arc<Heap>| {
            let may_go = !heap.account.for_graphs || Arc::strong_count(heap) == 1;
            may_go && heap.state.lock().index.end() == 0
        };
        let _empty: Vec<_> = self.of_streams.lock().extract_if(.., is_empty).collect();
    }
}

/// Waits for a heap that was found locked. The first thread to find it so becomes its *resident*,
/// and stays. The next moves on, and gets `None`. A thread that only frees here drives nobody away.
#[cold]
fn wait_or_move(heap: &Heap) -> Option<Guard<'_, HeapState>> {
    let mut state = heap.state.lock();
    // Without pages, two heaps would cut the memory up where one would not.
    if !heap.account.lender.paged || state.resident == 0 || state.resident == thread_id() {
        state.resident = thread_id();
        return Some(state);
    }
    // The resident may have ended. If not, it takes its place again at its next wait.
    state.resident = 0;
    HEAP_NUMBER.with(|number| number.set(heap_number() + 1));
    None
}
