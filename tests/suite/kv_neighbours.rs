//! KV caches beside other caches and other threads' requests.

use std::sync::Barrier;

use device_arena::{CpuDevice, KvCache, Pool};

use crate::kv_cache::{prompt, publish};
use crate::scale::scaled;
use crate::{MIB, cpu_pool};

fn pool_of(capacity: usize, limit: usize) -> Pool {
    let device = CpuDevice::builder().capacity(capacity).build().unwrap();
    Pool::builder(device).limit(limit).build().unwrap()
}

/// Its blocks have four tokens and 64 KiB.
fn cache(pool: &Pool) -> KvCache {
    KvCache::builder(pool, 2, 8192).block_tokens(4).build().unwrap()
}

#[test]
fn the_pages_of_a_cache_that_is_being_dropped_can_be_had() {
    let (pool, start) = (cpu_pool(64 * MIB), Barrier::new(2));
    for _ in 0..scaled(20) {
        let cache = KvCache::builder(&pool, 1, 1024).block_tokens(1).build().unwrap();
        publish(&cache, "", &prompt(0, 48 << 10));
        std::thread::scope(|threads| {
            threads.spawn(|| {
                start.wait();
                drop(cache);
            });
            start.wait();
            std::thread::sleep(std::time::Duration::from_micros(100));
            pool.alloc(48 * MIB).unwrap();
        });
    }
}

#[test]
fn room_that_is_made_for_a_sequence_goes_to_it_and_not_to_a_later_request() {
    let device = CpuDevice::builder().prefault(true).build().unwrap();
    let pool = Pool::builder(device).limit(32 * MIB).build().unwrap();
    let cache = cache(&pool);
    for _ in 0..50 {
        let mut sequence = cache.lookup(&[]);
        std::thread::scope(|threads| {
            let later = threads.spawn(|| {
                while pool.stats().held_bytes() == 0 {
                    std::thread::yield_now();
                }
                pool.alloc(20 * MIB)
            });
            sequence.grow(4 * 320).unwrap();
            assert!(later.join().unwrap().is_err());
        });
        drop(sequence);
        pool.trim().unwrap();
    }
}

#[test]
fn hundreds_of_caches_leave_the_heaps_their_addresses() {
    let pool = pool_of(16 << 30, 1 << 30);
    let children: Vec<_> = (0..300).map(|_| pool.child().build().unwrap()).collect();
    let caches: Vec<_> = children.iter().map(cache).collect();
    assert!(caches[99].available_blocks() >= 16, "{}", caches[99].available_blocks());
    pool.growable(1 << 30).unwrap();
    drop(caches);
    assert_eq!(cache(&pool).available_blocks(), (1 << 30) >> 16);
}

#[test]
fn where_addresses_are_short_the_first_two_caches_each_get_half_of_the_vacant_ones() {
    let pool = pool_of(128 * MIB, 64 * MIB);
    let caches = [cache(&pool), cache(&pool)];
    assert_eq!(caches.each_ref().map(KvCache::available_blocks), [1024, 512]);
}
