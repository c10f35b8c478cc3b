//! Heaps and KV caches under one limit: nobody starves, and nobody hoards.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use device_arena::{Alignment, CpuDevice, Data, Device, DeviceId, KvCache, Pool, Result};

use crate::{MIB, cpu, cpu_pool};

/// Blocks of 64 KiB.
fn cache(pool: &Pool) -> KvCache {
    KvCache::builder(pool, 8, 512).build().unwrap()
}

/// Serves prompt `number`, of 16 blocks and a token. Gives the tokens that were found.
fn serve(cache: &KvCache, number: u32) -> Option<usize> {
    let prompt: Vec<u32> = (0..257).map(|at| number * 1000 + at).collect();
    let mut sequence = cache.lookup(&prompt);
    let found = sequence.len();
    sequence
        .grow(prompt.len() - found)
        .and_then(|()| sequence.publish(&prompt))
        .ok()
        .map(|()| found)
}

#[test]
fn room_that_is_made_for_a_request_goes_to_it_while_threads_refill_the_cache() {
    let pool = cpu_pool(128 * MIB);
    let (cache, next, done) = (cache(&pool), AtomicU32::new(0), AtomicBool::new(false));
    let wait_until_full = || {
        let from = next.load(Relaxed);
        while next.load(Relaxed) < from + 200 {
            std::thread::yield_now();
        }
    };
    std::thread::scope(|threads| {
        let _stop = scopeguard::guard((), |()| done.store(true, Relaxed));
        for _ in 0..8 {
            threads.spawn(|| {
                while !done.load(Relaxed) {
                    serve(&cache, next.fetch_add(1, Relaxed)).expect("the live blocks fit");
                }
            });
        }
        wait_until_full();
        drop(pool.alloc(64 * MIB).unwrap());
        wait_until_full();
        pool.set_limit(32 * MIB).unwrap();
        assert!(pool.stats().held_bytes() <= 32 * MIB);
    });
}

#[test]
fn a_silent_cache_gives_way_to_a_busy_one() {
    let pool = cpu_pool(64 * MIB);
    let [silent, busy] = [(); 2].map(|()| cache(&pool));
    (0..64).for_each(|number| _ = serve(&silent, number).unwrap());
    let round = || (100..132).map(|number| serve(&busy, number).unwrap()).sum::<usize>();
    assert_eq!([round(), round()], [0, 32 * 256]);
    assert!(silent.stats().idle_blocks() > 400, "it keeps what the other does not need");
}

#[test]
fn a_request_evicts_the_oldest_prefixes_whoever_has_them() {
    let pool = cpu_pool(64 * MIB);
    let [newer, older] = [(); 2].map(|()| cache(&pool));
    (0..24).for_each(|number| _ = serve(&older, number).unwrap());
    (0..24).for_each(|number| _ = serve(&newer, number).unwrap());
    let _block = pool.alloc(32 * MIB).unwrap();
    assert_eq!([&newer, &older].map(|it| it.stats().idle_blocks()), [24 * 16, 8 * 16]);
}

#[test]
fn empty_caches_leave_addresses_for_the_limit() {
    let pool = Pool::builder(CpuDevice::new().unwrap()).limit(16 << 30).build().unwrap();
    let caches: Vec<_> = (0..12).map(|_| cache(&pool)).collect();
    assert!(caches.iter().all(|cache| cache.available_blocks() >= 512 * MIB / 65_536));
    assert_eq!(pool.available(), 16 << 30);
    pool.growable(16 << 30).unwrap();

    pool.set_limit(32 << 30).unwrap();
    assert_eq!(caches[0].available_blocks(), (32 << 30) / 65_536, "the first can follow the limit");
}

#[test]
fn the_idle_thread_changes_no_answer() {
    let pool = Pool::builder(Watched { device: cpu(), _alive: Arc::default() });
    let pool = pool.limit(64 * MIB).trim_after(Duration::ZERO).build().unwrap();
    for step in 0..300 {
        pool.alloc(8 * MIB).unwrap().as_mut_slice().unwrap()[..MIB].fill(1);
        std::thread::sleep(Duration::from_micros(step % 13 * 500));
        assert_eq!(pool.available(), 64 * MIB);
        if step % 2 == 0 {
            pool.trim().unwrap();
            assert_eq!(pool.stats().held_bytes(), 0);
        }
    }
}

/// Shows when it is dropped, and is slow to release pages.
struct Watched {
    device: CpuDevice,
    _alive: Arc<()>,
}

// SAFETY: the CPU device keeps every promise.
unsafe impl Device for Watched {
    fn id(&self) -> DeviceId {
        self.device.id()
    }
    fn data(&self) -> Data {
        self.device.data()
    }
    fn size(&self) -> usize {
        self.device.size()
    }
    fn capacity(&self) -> usize {
        self.device.capacity()
    }
    fn page_size(&self) -> Option<Alignment> {
        self.device.page_size()
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.device.commit(range)
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        std::thread::sleep(Duration::from_millis(1));
        // SAFETY: the caller's promise.
        unsafe { self.device.release(range) }
    }
}

#[test]
fn the_device_is_gone_as_soon_as_a_pool_with_an_idle_thread_is() {
    for step in 0..100 {
        let alive = Arc::new(());
        let pool = Pool::builder(Watched { device: cpu(), _alive: alive.clone() });
        let pool = pool.trim_after(Duration::ZERO).build().unwrap();
        let cache = cache(&pool);
        serve(&cache, 0).unwrap();
        drop(pool.alloc(8 * MIB));
        std::thread::sleep(Duration::from_micros(step * 60));
        drop((cache, pool));
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

#[test]
fn a_limit_beyond_the_capacity_is_warned_of() {
    let log = crate::events::events(|| cpu_pool(1 << 40).set_limit(usize::MAX).unwrap());
    assert!(log.len() == 1 && log[0].contains("larger capacity"), "{log:?}");
}

#[test]
fn a_lower_tier_may_be_in_the_same_family() {
    let pool = cpu_pool(64 * MIB);
    let [near, far] = [4, 32].map(|mib| pool.child().limit(mib * MIB).build().unwrap());
    let upper = KvCache::builder(&near, 8, 512).spill_to(&cache(&far)).build().unwrap();
    serve(&upper, 0).unwrap();
    drop(near.alloc(4 * MIB).unwrap());
    assert_eq!(serve(&upper, 0), Some(256));
    pool.check();
}
