//! Every interleaving of a few threads on a real pool: `DEVICE_ARENA_LOOM=1 cargo test --lib loom`.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use loom::thread::spawn;

use crate::{Alignment, Data, Device, DeviceId, Pool, Result};

const PAGE: usize = 4096;

/// A device on paper that fails the test if it is asked to hold more than `limit` pages, or to
/// commit or release a page twice.
struct Paper {
    held: Arc<Mutex<u64>>,
    limit: u32,
}

impl Paper {
    fn flip(&self, range: Range<usize>, were_held: bool) {
        let pages = (range.start / PAGE..range.end / PAGE).map(|page| 1 << page).sum::<u64>();
        let mut held = self.held.lock().unwrap();
        assert_eq!(*held & pages, if were_held { pages } else { 0 });
        *held ^= pages;
        assert!(held.count_ones() <= self.limit);
    }
}

// SAFETY: nothing can follow its addresses.
unsafe impl Device for Paper {
    fn id(&self) -> DeviceId {
        "other:0".parse().unwrap()
    }
    fn data(&self) -> Data {
        Data::Device(1 << 40)
    }
    fn size(&self) -> usize {
        0
    }
    fn capacity(&self) -> usize {
        32 * PAGE
    }
    fn page_size(&self) -> Option<Alignment> {
        Alignment::new(PAGE).ok()
    }
    fn trim(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.flip(range, false);
        Ok(())
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        self.flip(range, true);
        Ok(())
    }
}

/// Runs `test` on a pool with a limit of so many pages, which must be gone afterwards.
fn model(limit: u32, test: fn(Pool)) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(2), 100_000);
    builder.check(move || {
        let held = Arc::default();
        let device = Paper { held: Arc::clone(&held), limit };
        // Loom's own first thread has a small stack.
        let builder = loom::thread::Builder::new().stack_size(1 << 16);
        let pool = move || Pool::builder(device).limit(limit as usize * PAGE).build().unwrap();
        builder.spawn(move || test(pool())).unwrap().join().unwrap();
        assert_eq!(Arc::strong_count(&held), 1);
    });
}

/// Runs `other` beside `own`.
fn beside<A, B: Send + 'static>(
    pool: &Pool,
    own: impl FnOnce() -> A,
    other: impl FnOnce(&Pool) -> B + Send + 'static,
) -> (A, B) {
    let clone = pool.clone();
    let builder = loom::thread::Builder::new().stack_size(1 << 16);
    let thread = builder.spawn(move || other(&clone)).unwrap();
    let results = (own(), thread.join().unwrap());
    pool.check();
    results
}

#[test]
fn loom_two_requests_that_fit_are_both_served() {
    model(4, |pool| {
        let mut blocks: Vec<_> = (0..4).map(|_| pool.alloc(PAGE).unwrap()).collect();
        let _kept = blocks.swap_remove(1);
        drop(blocks);
        let (a, b) = beside(&pool, || pool.alloc(PAGE), |pool| pool.alloc(2 * PAGE));
        let (a, b) = (a.unwrap().offset(), b.unwrap().offset());
        assert!(a + PAGE <= b || b + 2 * PAGE <= a);
        assert_eq!(pool.stats().live_peak(), 4 * PAGE);
    });
}

#[test]
fn loom_of_two_requests_for_the_last_room_exactly_one_is_served() {
    model(3, |pool| {
        let (a, b) = beside(&pool, || pool.alloc(2 * PAGE), |pool| pool.alloc(2 * PAGE));
        assert_ne!(a.is_ok(), b.is_ok());
    });
}

#[test]
fn loom_a_request_is_served_beside_a_trim() {
    model(2, |pool| {
        drop(pool.alloc(2 * PAGE));
        let (block, trimmed) = beside(&pool, || pool.alloc(2 * PAGE), Pool::trim);
        assert!(block.is_ok() && trimmed.is_ok());
    });
}

#[test]
fn loom_a_block_regrows_while_its_tail_is_trimmed() {
    model(2, |pool| {
        let mut block = pool.growable(4 * PAGE).unwrap();
        block.resize(2 * PAGE).and_then(|()| block.resize(1)).unwrap();
        assert_eq!(beside(&pool, || block.resize(2 * PAGE), Pool::trim), (Ok(()), Ok(())));
        assert_eq!(pool.stats().held_bytes(), 2 * PAGE);
    });
}

#[test]
fn loom_a_request_or_a_lower_limit_wins_but_not_both() {
    model(4, |pool| {
        drop(pool.alloc(PAGE));
        let (block, lowered) = beside(&pool, || pool.alloc(3 * PAGE), |pool| pool.set_limit(PAGE));
        assert_ne!(block.is_ok(), lowered.is_ok());
        assert!(Some(pool.stats().held_bytes()) <= pool.limit());
    });
}

#[test]
fn loom_the_last_of_the_pool_and_its_blocks_frees_the_device() {
    model(1, |pool| {
        let [a, b] = [(); 2].map(|()| pool.alloc(8).unwrap());
        let thread = spawn(move || drop(a));
        drop((pool, b));
        thread.join().unwrap();
    });
}

#[test]
fn loom_threads_that_part_keep_the_figures_exact() {
    model(2, |pool| {
        drop(pool.alloc(2 * PAGE));
        pool.core.heaps.all()[0].state.lock().resident = 1;
        let twice = |pool: &Pool| pool.alloc(PAGE).map(drop).and_then(|()| pool.alloc(PAGE));
        let (a, b) = beside(&pool, || twice(&pool), twice);
        assert_ne!(a.as_ref().unwrap().offset(), b.as_ref().unwrap().offset());
        let stats = pool.stats();
        assert_eq!([stats.live_bytes(), stats.live_peak()], [2 * PAGE; 2]);
        assert_eq!((stats.allocations(), stats.live_blocks()), (5, 2));
    });
}

#[test]
fn loom_a_reservation_or_a_request_gets_the_last_room_but_not_both() {
    model(3, |pool| {
        drop(pool.alloc(2 * PAGE));
        let reserve = |pool: &Pool| pool.child().reserve(2 * PAGE).build();
        let (block, child) = beside(&pool, || pool.alloc(2 * PAGE), reserve);
        assert_ne!(block.is_ok(), child.is_ok());
        assert!(child.iter().all(|child| child.alloc(2 * PAGE).is_ok()));
    });
}

#[test]
fn loom_a_request_gets_the_pages_of_a_child_that_is_being_dropped() {
    model(2, |pool| {
        let child = pool.child().build().unwrap();
        drop(child.alloc(2 * PAGE));
        let (block, ()) = beside(&pool, || pool.alloc(2 * PAGE), |_| drop(child));
        assert!(block.is_ok());
    });
}
