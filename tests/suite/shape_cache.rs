use device_arena::ErrorKind::InvalidInput;
use device_arena::{CachedShape, DType, Shape, ShapeCache};

use crate::scale::scaled;
use crate::{MIB, cpu_pool, refused};

fn intern(cache: &ShapeCache, n: usize) -> CachedShape {
    cache.intern(&Shape::new(DType::F32, &[n, 3]).unwrap()).unwrap()
}

#[test]
fn any_number_of_shapes_pass_through_within_the_bound() {
    let count = scaled(1_000_000);
    let pool = cpu_pool(MIB);
    let cache = ShapeCache::builder(&pool).bound(100).build();
    let in_use = intern(&cache, 0);
    for n in 1..count {
        intern(&cache, n);
    }
    let stats = cache.stats();
    assert!((76..=101).contains(&stats.entries()) && pool.stats().live_peak() <= 101 * 64);
    assert_eq!([stats.misses(), stats.evictions() + stats.entries() as u64], [count as u64; 2]);
    assert_eq!(intern(&cache, 0).data(), in_use.data());
}

#[test]
fn the_entries_unused_longest_go_first() {
    let cache = ShapeCache::builder(&cpu_pool(MIB)).bound(8).build();
    for n in 1..100 {
        intern(&cache, n);
        intern(&cache, 0);
    }
    assert_eq!((cache.stats().misses(), cache.stats().hits()), (100, 98));
}

#[test]
fn entries_in_use_do_not_count_against_the_bound_until_they_are_let_go() {
    let cache = ShapeCache::builder(&cpu_pool(MIB)).bound(4).build();
    let in_use: Vec<_> = (0..50).map(|n| intern(&cache, n)).collect();
    [50, 51, 50, 51].into_iter().for_each(|n| drop(intern(&cache, n)));
    assert_eq!((cache.stats().entries(), cache.stats().evictions()), (52, 0));
    drop(in_use);
    intern(&cache, 52);
    assert_eq!(cache.stats().entries(), 4);
}

#[test]
fn a_full_pool_evicts_before_it_fails() {
    let cache = ShapeCache::builder(&cpu_pool(65536)).build();
    (0..1000).for_each(|n| drop(intern(&cache, n)));
    assert!(cache.stats().evictions() > 0);
}

#[test]
fn raw_descriptors_share_entries_and_malformed_ones_add_none() {
    let cache = ShapeCache::new(crate::cpu()).unwrap();
    let unknown_stride = cache.intern_descriptor(&[2, 2, 3, 3, 1, 8192, -1, 99]).unwrap();
    assert_eq!(unknown_stride.data(), intern(&cache, 2).data());
    refused(cache.intern_descriptor(&[2, 2, 3, 3, 1, 8192, 1, 98]), InvalidInput, &["order"]);
    assert_eq!(cache.stats().entries(), 1);
}

#[test]
fn threads_that_evict_each_others_entries_always_get_their_own_shape() {
    let cache = ShapeCache::builder(&cpu_pool(MIB)).bound(16).build();
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..scaled(20_000) {
            let n = random.usize(1..64);
            let (first, second) = (intern(&cache, n), intern(&cache, n));
            assert_eq!((first.host()[1], first.data()), (n as i64, second.data()));
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    assert_eq!(cache.stats().hits() + cache.stats().misses(), scaled(160_000) as u64);
    cache.clear().unwrap();
    assert_eq!(cache.stats().entries(), 0);
}

#[test]
fn a_tiny_bound_holds_beside_many_entries_in_use() {
    let count = scaled(20_000);
    for bound in [0, 1, 4] {
        let cache = ShapeCache::builder(&cpu_pool(16 * MIB)).bound(bound).build();
        let mut in_use = Vec::new();
        for n in 0..count {
            in_use.push(intern(&cache, 2 * n));
            // A second handle that comes and goes leaves the entry in use.
            drop(intern(&cache, n / 2 * 2));
            drop(intern(&cache, 2 * n + 1));
            assert!(cache.stats().entries() <= in_use.len() + bound.max(1));
        }
        assert_eq!(cache.stats().misses(), 2 * count as u64);
        drop(in_use);
        intern(&cache, 2 * count);
        assert!(cache.stats().entries() <= bound.max(1));
    }
}

#[test]
#[cfg(unix)]
fn a_child_forked_beside_hits_and_misses_can_use_the_cache() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    let cache = ShapeCache::builder(&cpu_pool(MIB)).bound(8).build();
    let done = AtomicBool::new(false);
    // SAFETY: the child uses only the cache, and ends without running the parent's destructors.
    let child_status = |_| unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(10);
            let cached = cache.intern(&Shape::new(DType::U8, &[1]).unwrap());
            libc::_exit(i32::from(cached.and(cache.clear()).is_err()));
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    let failure = std::thread::scope(|threads| {
        threads.spawn(|| {
            (0..).take_while(|_| !done.load(Relaxed)).for_each(|n| drop(intern(&cache, n / 8)))
        });
        let failure = (0..50).map(child_status).find(|&status| status != 0);
        done.store(true, Relaxed);
        failure
    });
    assert_eq!(failure, None);
}
