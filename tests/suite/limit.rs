//! A limit that nothing goes round, and that an engine can steer.

use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use device_arena::ErrorKind::OutOfMemory;
use device_arena::{Arena, CpuDevice, Data, Device, Pool, Result, WrappedDevice};

use crate::scale::scaled;
use crate::{MIB, cpu, cpu_pool, refused};

#[test]
fn a_lent_device_cannot_be_grown_past_its_allocators_limit() {
    let (pool, mut device) = (cpu_pool(4 * MIB), cpu());
    refused(pool.device().commit(0..64 * MIB), OutOfMemory, &["limit", "4.0 MiB"]);
    pool.device().commit(0..3 * MIB).unwrap();
    refused(pool.device().commit(9 * MIB..11 * MIB), OutOfMemory, &["limit"]);
    assert_eq!((pool.stats().held_bytes(), pool.device().size()), (3 * MIB, 3 * MIB));

    let arena = Arena::new(&mut device).with_limit(4 * MIB);
    refused(arena.device().commit(0..64 * MIB), OutOfMemory, &["limit", "4.0 MiB"]);
    arena.scope(|scope| Ok(scope.device().commit(0..64 * MIB).unwrap_err())).unwrap();
    refused(arena.device().commit(0..64 * MIB), OutOfMemory, &["limit"]);
    drop(arena);
    device.reserve(64 * MIB).unwrap();
}

#[test]
fn a_lowered_limit_returns_memory_or_says_what_is_live() {
    let pool = cpu_pool(64 * MIB);
    let kept = pool.alloc(8 * MIB).unwrap();
    drop(pool.alloc(48 * MIB).unwrap());
    refused(pool.set_limit(4 * MIB), OutOfMemory, &["8.0 MiB", "1 block"]);
    assert_eq!((pool.limit(), pool.stats().held_bytes()), (Some(64 * MIB), 56 * MIB));
    pool.set_limit(16 * MIB).unwrap();
    assert_eq!((pool.stats().held_bytes(), pool.available()), (16 * MIB, 8 * MIB));
    let error = pool.alloc(9 * MIB).unwrap_err();
    let sizes = [error.requested(), error.live(), error.limit()];
    assert_eq!(sizes, [9, 8, 16].map(|mib| Some(mib * MIB)));
    pool.set_limit(usize::MAX).unwrap();
    assert_eq!((pool.limit(), pool.alloc(99 * MIB).unwrap().offset()), (None, kept.len()));

    let mut arena = Arena::new(cpu());
    arena.alloc(90 * MIB).unwrap();
    arena.reset();
    assert_eq!(arena.with_limit(16 * MIB).held_bytes(), 16 * MIB);
}

#[test]
fn an_arena_that_uses_more_than_its_new_limit_serves_nothing_until_that_is_freed() {
    for rewinds in [false, true] {
        let mut arena = Arena::new(cpu());
        let start = arena.mark();
        arena.alloc(90 * MIB).unwrap();
        let mut arena = arena.with_limit(16 * MIB);
        refused(arena.alloc(0), OutOfMemory, &["16.0 MiB", "uses 90.0 MiB", "reset"]);
        refused(arena.scope(|_| Ok(())), OutOfMemory, &["16.0 MiB", "uses 90.0 MiB"]);
        if rewinds {
            arena.rewind(start).unwrap();
        } else {
            arena.reset();
        }
        assert_eq!(arena.held_bytes(), 16 * MIB);
        arena.alloc(16 * MIB).unwrap();
    }
}

#[test]
fn the_error_says_whether_addresses_or_the_limit_ran_out() {
    let device = CpuDevice::builder().capacity(8 * MIB).build().unwrap();
    let pool = Pool::builder(device).limit(8 * MIB).build().unwrap();
    let mut blocks: Vec<_> = (0..8).map(|_| pool.alloc(MIB).unwrap()).collect();
    blocks.retain(|block| block.offset() % (2 * MIB) == 0);
    refused(pool.alloc(2 * MIB), OutOfMemory, &["addresses ran out", "larger capacity"]);
    assert_eq!((pool.alloc(2 * MIB).unwrap_err().limit(), pool.available()), (None, MIB));
    assert_eq!(pool.alloc(5 * MIB).unwrap_err().limit(), Some(8 * MIB));
}

#[test]
fn the_hook_frees_what_it_must_and_may_use_the_pool() {
    let wrapped = Pool::builder(WrappedDevice::from_vec(vec![0; 9 * MIB])).limit(8 * MIB);
    for pool in [cpu_pool(8 * MIB), wrapped.build().unwrap()] {
        let cache: Vec<_> = (0..8).map(|_| pool.alloc(MIB).unwrap()).collect();
        let (cache, shared) = (Mutex::new(cache), Arc::new(pool));
        let weak = Arc::downgrade(&shared);
        shared.on_out_of_memory(move |error| {
            assert!(error.requested() >= Some(3 * MIB));
            assert!(weak.upgrade().unwrap().alloc(9 * MIB).is_err(), "and does not recurse");
            cache.lock().unwrap().pop().is_some()
        });
        let _served = shared.alloc(3 * MIB).unwrap();
        assert_eq!(shared.stats().live_blocks(), 6);
        refused(shared.alloc(6 * MIB), OutOfMemory, &["1 block"]);
    }
}

#[test]
fn idle_pages_go_back_beside_busy_ones_and_not_before_their_time() {
    let idle = Duration::from_millis(60);
    let pool = Pool::builder(cpu()).limit(1 << 30).trim_after(idle).build().unwrap();
    let mut shrunk = pool.growable(64 * MIB).unwrap();
    shrunk.resize(64 * MIB).unwrap();
    let (outlier, started) = (pool.alloc(64 * MIB).unwrap(), Instant::now());
    drop(outlier);
    shrunk.resize(0).unwrap();
    loop {
        let _busy = pool.alloc(MIB).unwrap();
        let held = pool.stats().held_bytes();
        assert!(held == 128 * MIB || started.elapsed() >= idle);
        assert!(started.elapsed().as_secs() < 60, "{held} bytes stay held");
        if held <= 4 * MIB {
            break;
        }
    }
}

#[test]
fn growable_blocks_find_the_pages_of_those_that_were_dropped() {
    let pool = cpu_pool(1 << 30);
    for _ in 0..50 {
        let mut blocks: Vec<_> = (0..20).map(|_| pool.growable(16 * MIB).unwrap()).collect();
        blocks.iter_mut().for_each(|block| block.resize(MIB).unwrap());
    }
    assert_eq!(pool.stats().held_peak(), 20 * MIB);
}

/// Stops in each call for 4 MiB or more, until it is told to go on.
struct Stalling(CpuDevice, Mutex<(Sender<()>, Receiver<()>)>);

impl Stalling {
    fn stall(&self, range: &Range<usize>) {
        if range.len() >= 4 * MIB {
            let (arrived, go_on) = &*self.1.lock().unwrap();
            arrived.send(()).unwrap();
            go_on.recv().unwrap();
        }
    }
}

// SAFETY: the CPU device keeps every promise.
unsafe impl Device for Stalling {
    same_sizes_as_the_inner_device!();
    fn data(&self) -> Data {
        self.0.data()
    }
    fn trim(&mut self, keep: usize) -> Result<()> {
        self.0.trim(keep)
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.stall(&range);
        self.0.commit(range)
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        self.stall(&range);
        // SAFETY: the caller's promise.
        unsafe { self.0.release(range) }
    }
}

#[test]
fn requests_that_find_memory_go_on_while_another_thread_is_in_the_device() {
    let ((arrived, has_arrived), (go_on, told)) = (channel(), channel());
    let device = Stalling(cpu(), Mutex::new((arrived, told)));
    let pool = Pool::builder(device).limit(16 * MIB).build().unwrap();
    let in_child = pool.child().build().unwrap().alloc(2 * MIB).unwrap();
    let [_before, freed, _after] = [MIB / 2, MIB, MIB / 2].map(|len| pool.alloc(len).unwrap());
    drop((in_child, freed));
    std::thread::scope(|threads| {
        threads.spawn(|| pool.alloc(6 * MIB).unwrap());
        has_arrived.recv().unwrap();
        assert!(pool.stats().held_bytes() >= 10 * MIB, "pages on their way in count as held");
        let child = pool.child().reserve(2 * MIB).build().unwrap();
        drop((pool.alloc(MIB).unwrap(), child.alloc(2 * MIB).unwrap()));
        go_on.send(()).unwrap();
    });
}

#[test]
fn a_small_request_is_lent_new_pages_while_another_thread_commits_or_trims_many() {
    let ((arrived, has_arrived), (go_on, told)) = (channel(), channel());
    let device = Stalling(cpu(), Mutex::new((arrived, told)));
    let pool = Pool::builder(device).limit(64 * MIB).build().unwrap();
    let mut kept = vec![pool.alloc(256).unwrap()];
    let large: [&(dyn Fn() + Sync); 3] =
        [&|| drop(pool.alloc(16 * MIB).unwrap()), &|| pool.trim().unwrap(), &|| {
            pool.device().commit(40 * MIB..48 * MIB).unwrap();
        }];
    for work in large {
        std::thread::scope(|threads| {
            threads.spawn(work);
            has_arrived.recv_timeout(Duration::from_secs(60)).unwrap();
            let small = [256, MIB].map(|len| pool.alloc(len));
            let available = pool.available();
            go_on.send(()).unwrap();
            kept.extend(small.map(Result::unwrap));
            assert!(available > 32 * MIB);
        });
    }
    pool.check();
}

#[test]
fn asking_what_is_available_changes_no_placement() {
    let offsets = |asks: bool| {
        let (pool, mut random) = (cpu_pool(1 << 30), fastrand::Rng::with_seed(1));
        let (mut live, mut offsets) = (Vec::new(), Vec::new());
        for _ in 0..300 {
            live.push(pool.alloc(random.usize(1..MIB)).unwrap());
            offsets.extend(live.last().map(|block| block.offset()));
            if live.len() > 20 {
                live.swap_remove(random.usize(..20));
            }
            assert!(!asks || pool.available() > 512 * MIB);
        }
        offsets
    };
    assert_eq!(offsets(true), offsets(false));
}

#[test]
fn what_is_available_is_served_whatever_the_limits_are_multiples_of() {
    let mut random = fastrand::Rng::with_seed(29);
    for round in 0..400 {
        let limit = random.usize(1..MIB);
        let pool = if round % 2 == 0 {
            Pool::builder(cpu())
        } else {
            Pool::builder(WrappedDevice::from_vec(vec![0; random.usize(1..2 * MIB)]))
        };
        let pool = pool.limit(limit).build().unwrap();
        let child = pool.child().limit(random.usize(1..MIB)).build().unwrap();
        let _reserved = pool.child().reserve(random.usize(..limit.div_ceil(4))).build();
        let mut blocks = Vec::new();
        for _ in 0..12 {
            let asked = if random.bool() { &pool } else { &child };
            let len = asked.available();
            let context = format!("round {round}: {len} bytes of {asked:?}");
            drop(asked.alloc(len).expect(&context));
            blocks.push(asked.alloc(random.usize(..=len / 2)).expect(&context));
            if random.u8(..3) == 0 {
                blocks.swap_remove(random.usize(..blocks.len()));
            }
        }
        pool.check();
    }
}

#[test]
fn threads_that_fit_together_are_never_refused_and_the_peak_is_exact() {
    let (pool, turn) = (cpu_pool(4 * (MIB + (128 << 10))), Barrier::new(4));
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for step in 0..30_000 {
            let block = pool.alloc(random.usize(..MIB) >> random.u32(..10));
            if block.is_ok() && step % 3000 == 0 {
                pool.trim().unwrap();
            }
        }
        let _at_once = (pool.alloc(MIB), turn.wait());
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    let stats = pool.stats();
    assert_eq!((stats.failures(), stats.allocations()), (0, 4 * 30_001));
    assert_eq!((stats.live_bytes(), stats.live_peak()), (0, 4 * MIB));
    pool.check();
}

#[test]
fn idle_pages_go_back_beside_growable_blocks_that_are_busy() {
    let pool = Pool::builder(cpu()).trim_after(Duration::from_millis(20)).build().unwrap();
    let mut reused = pool.growable(64 * MIB).unwrap();
    reused.resize(64 * MIB).unwrap();
    drop(pool.alloc(64 * MIB).unwrap());
    let started = Instant::now();
    while pool.stats().held_bytes() > 8 * MIB {
        assert!(started.elapsed().as_secs() < 60, "{:?}", pool.stats());
        reused.resize(0).and_then(|()| reused.resize(MIB)).unwrap();
        pool.growable(MIB).unwrap().resize(1).unwrap();
    }
}

#[test]
fn threads_may_move_the_limit_at_once() {
    let pool = cpu_pool(64 * MIB);
    let _live = pool.alloc(8 * MIB).unwrap();
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| {
                for _ in 0..scaled(1000) {
                    pool.set_limit(64 * MIB).unwrap();
                    // Another thread may have lowered it again.
                    let _ = pool.device().commit(0..32 * MIB);
                    pool.set_limit(12 * MIB).unwrap();
                }
            });
        }
    });
    assert!(pool.stats().held_bytes() <= 12 * MIB);
}
