//! A KV cache over lower tiers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use device_arena::ErrorKind::InvalidInput;
use device_arena::kv_cache::KvCacheBuilder;
use device_arena::{KvCache, Pool, Sequence};

use crate::kv_cache::{grown, open, prompt};
use crate::scale::scaled;
use crate::{cpu_pool, refused};

fn builder(pool: &Pool) -> KvCacheBuilder {
    KvCache::builder(pool, 2, 8192).block_tokens(4)
}

/// As `open`, over a lower tier.
fn over(lower: &KvCache, blocks: usize) -> (Pool, KvCache) {
    let pool = cpu_pool(blocks << 16);
    let cache = builder(&pool).spill_to(lower).build().unwrap();
    (pool, cache)
}

/// Checks the tokens that are found, computes the others, and gives how many were found.
fn serve(cache: &KvCache, tokens: &[u32]) -> usize {
    let mut sequence = cache.lookup(tokens);
    let found = sequence.len();
    sequence.grow(tokens.len() - found).unwrap();
    for (position, token) in tokens.iter().map(|token| token.to_le_bytes()).enumerate() {
        if position >= found {
            let bytes = sequence.token_mut(1, position).unwrap().into_slice().unwrap();
            *bytes.last_chunk_mut().unwrap() = token;
        }
        assert!(sequence.token(1, position).unwrap().as_slice().unwrap().ends_with(&token));
    }
    sequence.publish(tokens).unwrap();
    found
}

fn flush(pool: &Pool) {
    pool.alloc(pool.available()).unwrap();
}

#[test]
fn evicted_blocks_come_back_and_are_copied_down_only_once() {
    let ((_far, lower), tokens) = (open(16), prompt(0, 17));
    let (pool, cache) = over(&lower, 5);
    serve(&cache, &tokens);
    assert_eq!(lower.stats().idle_blocks(), 0, "nothing is copied before it has to be");
    for round in 1..=3 {
        flush(&pool);
        assert_eq!(
            (cache.peek(&tokens), serve(&cache, &tokens), serve(&cache, &tokens)),
            (16, 16, 16)
        );
        let stats = cache.stats();
        assert_eq!(
            (stats.spills(), stats.hit_tokens(), stats.lower_hit_tokens()),
            (4, 32 * round, 16 * round)
        );
    }
}

#[test]
fn a_prefix_is_put_together_from_three_tiers() {
    let ((_far, lowest), tokens) = (open(16), prompt(0, 25));
    let (_middle_pool, middle) = over(&lowest, 3);
    let (_pool, cache) = over(&middle, 7);
    serve(&cache, &tokens);
    grown(&cache, 4 * 6);
    assert_eq!(serve(&cache, &tokens), 24);
    let hits = [&cache, &middle, &lowest]
        .map(|it| it.stats().hit_tokens() - it.stats().lower_hit_tokens());
    assert_eq!(hits, [4, 12, 8]);
}

#[test]
fn a_full_lower_tier_loses_only_what_is_cached_and_asks_no_hook() {
    let ((far, lower), tokens) = (open(4), prompt(0, 17));
    let ((pool, cache), swapped) = (over(&lower, 5), grown(&lower, 8));
    let asked = Arc::new(AtomicUsize::new(0));
    for (pool, asked) in [(&far, asked.clone()), (&pool, asked.clone())] {
        pool.on_out_of_memory(move |_| asked.fetch_add(1, Relaxed) == usize::MAX);
    }
    serve(&cache, &tokens);
    flush(&pool);
    assert_eq!((cache.peek(&tokens), swapped.len()), (8, 8), "the start of the prefix is kept");

    let _running = grown(&cache, 4 * 4);
    assert_eq!(cache.lookup(&tokens).len(), 4, "there is room to restore one block");
    assert_eq!((asked.load(Relaxed), far.stats().failures(), pool.stats().failures()), (0, 0, 0));
}

#[test]
fn a_clear_reaches_every_tier() {
    let ((_far, lower), tokens) = (open(16), prompt(0, 17));
    let (pool, cache) = over(&lower, 5);
    serve(&cache, &tokens);
    flush(&pool);
    cache.clear_name_space("");
    assert_eq!((cache.peek(&tokens), lower.stats().idle_blocks()), (0, 0));
}

#[test]
fn a_window_comes_back_without_the_blocks_before_it() {
    let ((_far, lower), pool, tokens) = (open(2), cpu_pool(11 << 16), prompt(0, 41));
    let cache = builder(&pool).window(8).spill_to(&lower).build().unwrap();
    let mut sequence: Sequence = grown(&cache, 41);
    sequence.publish(&tokens).unwrap();
    sequence.forget_before(32);
    drop(sequence);
    flush(&pool);
    assert_eq!((cache.lookup(&tokens).len(), cache.stats().lower_hit_tokens()), (40, 8));
}

#[test]
fn a_lower_tier_has_the_same_planes_and_one_cache_above_it() {
    let ((far, lower), tokens) = (open(16), prompt(0, 17));
    let other = KvCache::builder(&far, 4, 4096).block_tokens(4);
    refused(other.spill_to(&lower).build(), InvalidInput, &["planes: 4", "planes: 2"]);
    let (pool, cache) = over(&lower, 5);
    refused(builder(&pool).spill_to(&lower).build(), InvalidInput, &["a lower tier for each"]);
    serve(&cache, &tokens);
    flush(&pool);
    drop(cache);
    assert_eq!(serve(&over(&lower, 5).1, &tokens), 0, "the next cache may be another model's");
}

#[test]
fn two_tiers_find_at_least_what_one_cache_of_the_lower_ones_size_does() {
    let hits = |cache: &KvCache| {
        let mut random = fastrand::Rng::with_seed(1);
        let request = |_| {
            let (user, turns) = (random.u32(..40).min(random.u32(..40)), random.u32(1..8));
            serve(cache, &prompt(1000 * user, 4 * turns + 1))
        };
        (0..2000).map(request).sum::<usize>()
    };
    let (tiered, single) = (hits(&over(&open(90).1, 10).1), hits(&open(90).1));
    assert!(tiered >= single, "{tiered} and {single}");
}

#[test]
fn threads_that_fit_together_spill_and_restore_and_are_never_refused() {
    let (_far, lowest) = open(60);
    let (_middle_pool, middle) = over(&lowest, 20);
    let (pool, cache) = over(&middle, 4 * (5 + 2));
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..scaled(1000) {
            serve(&cache, &prompt(random.u32(..40) * 20, random.u32(1..20)));
            drop(pool.alloc(random.usize(..2 << 16)).unwrap());
            if random.u8(..100) == 0 {
                cache.clear();
            }
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    assert!(lowest.stats().hit_tokens() > 0);
    cache.check();
    pool.check();
}

#[test]
fn threads_find_their_tokens_while_small_blocks_are_packed_and_spilled() {
    let page = cpu_pool(0).device().page_size().unwrap().get();
    let small = |pool: &Pool| KvCache::builder(pool, 2, page / 64).block_tokens(4);
    let pools = [80, 60].map(|pages| cpu_pool(pages * page));
    let lower = small(&pools[1]).build().unwrap();
    let cache = small(&pools[0]).spill_to(&lower).build().unwrap();
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..2000 {
            serve(&cache, &prompt(random.u32(..300) * 20, random.u32(1..20)));
            // A spill may have the lower tier's pages for the moment.
            let (pool, len) = (&pools[random.usize(..2)], random.usize(..8 * page));
            drop(pool.alloc(len).map(|mut block| block.zero()));
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    assert!(cache.stats().lower_hit_tokens() > 0);
    cache.check();
    pools.iter().for_each(Pool::check);
}

#[test]
fn caches_that_spill_into_each_others_pools_do_not_wait_for_each_other() {
    let pools = [(); 2].map(|()| cpu_pool(24 << 16));
    let caches = [0, 1].map(|at| {
        let lower = builder(&pools[1 - at]).build().unwrap();
        builder(&pools[at]).spill_to(&lower).build().unwrap()
    });
    let work = |at: usize| {
        let mut random = fastrand::Rng::with_seed(at as u64);
        for _ in 0..200 {
            serve(&caches[at], &prompt(random.u32(..20) * 20, random.u32(1..20)));
            drop(pools[at].alloc(4 << 16).unwrap());
        }
    };
    std::thread::scope(|threads| (0..2).for_each(|at| drop(threads.spawn(move || work(at)))));
    caches.iter().for_each(KvCache::check);
}
