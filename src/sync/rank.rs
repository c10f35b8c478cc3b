//! Every lock of the crate, in the order in which a thread may take them.
//!
//! A thread that has a lock may take only those further down the list. Debug builds check that, and
//! release builds spend nothing on it.
//!
//! These locks have no rank:
//!
//! - The one under which the CUDA allocator frees the memory of destroyed graphs comes before any other.
//! - A CUDA context's gate comes before `Streams`, and before the CUDA allocator's lock against new captures.
//! - That lock, the one that keeps waits for a whole GPU apart from captures, and the one that keeps a
//!   CUDA stream from being retired have only leaves under them.
//! - One guards the flag that a waiting thread sleeps on.
//! - Two serve one-off work outside any pool: claiming addresses, and probing ONNX Runtime.

#![forbid(unsafe_code)]

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(dead_code, reason = "some belong to optional features")]
pub(crate) enum Rank {
    /// A shape cache's one writer, who may allocate from its pool.
    ShapeWriter,
    /// The entries that a shape cache may evict.
    ShapeCandidates,
    /// One of a shape cache's tables. Its writer takes them all.
    ShapeTable,
    /// One part of a family's table of blocks that are freed by address.
    RawBlocks,
    /// A pool's graphs, and the blocks that its family has parked.
    Captured,
    /// Taken while pages move between the heaps of a pool for graphs.
    GraphPages,
    /// A pool's list of its streams' heaps.
    StreamHeaps,
    /// Taken while a thread asks the driver about a heap's waiting ranges, or takes its empty pages.
    HeapVisit,
    /// How many threads are evicting from a KV cache.
    CacheVisitors,
    /// The index of a KV cache and its lower tiers. An admission takes those of all its caches.
    CacheIndex,
    /// The heaps that a pool's counters collect from.
    CounterHeaps,
    /// A heap's ranges. Reading exact figures takes those of all of a pool's heaps.
    Heap,
    /// The budget, the free pages and the vacant addresses.
    Lender,
    /// The threads that wait for the lender's turn.
    Queue,
    /// A pool's labels, backtraces and recording.
    BlockLog,
    /// A pool's watcher, which is called under it.
    Watcher,
    /// The other streams that some memory is used on. They are ordered under it.
    Streams,
    /// What a graph keeps, and the streams that its replays follow. It is launched under it.
    Graph,
    /// Taken by the one thread that waits for a CPU device's pages, so that it gets them next.
    DeviceLine,
    /// The addresses that a GPU's pages have moved from.
    OldAddresses,
    /// Which pages a device holds.
    DevicePages,
    /// The OpenCL contexts that are open.
    Contexts,
    /// A lock under which no other is taken, such as a hook's or that of a list of streams.
    Leaf,
}

#[cfg(debug_assertions)]
pub(super) use checked::Taken;
#[cfg(not(debug_assertions))]
pub(super) use unchecked::Taken;

#[cfg(debug_assertions)]
mod checked {
    use std::cell::RefCell;

    use super::Rank;
    use crate::sync::word::thread_local;

    const RANKS: usize = Rank::Leaf as usize + 1;

    thread_local!(
        /// How many locks of each rank this thread has.
        static TAKEN: RefCell<[u32; RANKS]> = RefCell::new([0; RANKS])
    );

    /// Stands for a lock that this thread has, or is about to take.
    pub struct Taken(Rank);

    impl Taken {
        #[track_caller]
        pub fn new(rank: Rank) -> Self {
            let several = matches!(rank, Rank::ShapeTable | Rank::CacheIndex | Rank::Heap);
            let first_forbidden = rank as usize + usize::from(several);
            let counts = TAKEN.with(|taken| *taken.borrow());
            if let Some(other) = (first_forbidden..RANKS).find(|&other| counts[other] > 0) {
                panic!("the lock {rank:?} (rank {}) is taken under rank {other}", rank as usize);
            }
            TAKEN.with(|taken| taken.borrow_mut()[rank as usize] += 1);
            Self(rank)
        }

        /// Panics if this thread has a lock, which it would keep through a long wait or user code.
        #[track_caller]
        pub fn assert_none() {
            let counts = TAKEN.with(|taken| *taken.borrow());
            let first = Rank::ShapeCandidates as usize;
            if let Some(rank) = (first..RANKS).find(|&rank| counts[rank] > 0) {
                panic!("a lock of rank {rank} is still taken");
            }
        }
    }

    impl Drop for Taken {
        fn drop(&mut self) {
            TAKEN.with(|taken| taken.borrow_mut()[self.0 as usize] -= 1);
        }
    }
}

#[cfg(not(debug_assertions))]
mod unchecked {
    pub struct Taken;

    impl Taken {
        #[inline(always)]
        pub fn new(_: super::Rank) -> Self {
            Self
        }

        #[inline(always)]
        pub fn assert_none() {}
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::Rank;
    use crate::sync::Lock;

    #[test]
    #[should_panic = "the lock Heap"]
    fn locks_that_are_taken_in_the_wrong_order_panic() {
        let (heap, lender) = (Lock::new(Rank::Heap, ()), Lock::new(Rank::Lender, ()));
        drop((heap.lock(), lender.lock()));
        drop((lender.lock(), heap.lock()));
    }
}
