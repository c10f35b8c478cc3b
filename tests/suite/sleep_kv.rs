//! KV caches in pools that sleep.

use device_arena::kv_cache::KvCacheBuilder;
use device_arena::{ErrorKind, KvCache, Pool, Sequence};

use crate::sleep::{discard, is_refused_asleep, sleep};
use crate::{MIB, cpu_pool, refused};

/// A prompt has 16 whole blocks, which are 1 MiB, and one more token.
const TOKENS: usize = 257;

fn builder(pool: &Pool) -> KvCacheBuilder {
    KvCache::builder(pool, 8, 512)
}

fn compute(mut sequence: Sequence, mark: u8) -> Sequence {
    let found = sequence.len();
    sequence.grow(TOKENS - found).unwrap();
    for at in found..TOKENS {
        sequence.token_mut(7, at).unwrap().as_mut_slice().unwrap().fill(mark);
    }
    sequence.publish(&[mark.into(); TOKENS]).unwrap();
    sequence
}

fn serve(cache: &KvCache, mark: u8) -> Sequence {
    compute(cache.lookup(&[mark.into(); TOKENS]), mark)
}

#[track_caller]
fn has_mark(sequence: &Sequence, mark: u8) {
    for at in 0..sequence.len() {
        assert_eq!(sequence.token(7, at).unwrap().as_slice().unwrap(), [mark; 512]);
    }
}

/// The length of the hit, whose bytes are checked.
#[track_caller]
fn found(cache: &KvCache, mark: u8) -> usize {
    let sequence = cache.lookup(&[mark.into(); TOKENS]);
    has_mark(&sequence, mark);
    sequence.len()
}

fn pools() -> (Pool, Pool, Pool) {
    let pool = cpu_pool(16 * MIB);
    let model = pool.child().build().unwrap();
    (pool, model, cpu_pool(64 * MIB))
}

#[test]
fn live_sequences_are_saved_and_idle_prefixes_go_to_the_lower_tier() {
    for has_tier in [false, true] {
        let (pool, model, host) = pools();
        let lower = builder(&host).build().unwrap();
        let cache = if has_tier { builder(&model).spill_to(&lower) } else { builder(&model) };
        let cache = cache.build().unwrap();
        let mut live = serve(&cache, 1);
        (2..9).for_each(|mark| drop(serve(&cache, mark)));
        assert!(sleep(&model, &cpu_pool(MIB)).is_err() && found(&cache, 5) == 256);
        assert_eq!(sleep(&model, &host).unwrap().saved_bytes(), 17 << 16);
        assert_eq!((pool.stats().held_bytes(), cache.stats().idle_blocks()), (0, 0));
        pool.check();

        assert_eq!((cache.peek(&[1; TOKENS]), found(&cache, 1), found(&cache, 2)), (0, 0, 0));
        assert_eq!((cache.available_blocks(), live.room()), (0, 0));
        is_refused_asleep(live.grow(1));
        is_refused_asleep(live.token(0, 0));
        is_refused_asleep(live.move_to(&lower));
        is_refused_asleep(cache.lookup(&[]).grow(1));
        is_refused_asleep(cache.plane(0));
        is_refused_asleep(cache.admit(&[1], 10).build());
        is_refused_asleep(builder(&model).build());
        drop(pool.alloc(16 * MIB).unwrap());

        model.wake().unwrap();
        has_mark(&live, 1);
        assert_eq!((found(&cache, 1), found(&cache, 5)), (256, if has_tier { 256 } else { 0 }));
        pool.check();
    }
}

#[test]
fn saved_prefixes_wake_if_there_is_room_and_give_way_if_not() {
    let (pool, model, host) = pools();
    let cache = builder(&model).save_prefixes(true).build().unwrap();
    let live = serve(&cache, 1);
    (2..9).for_each(|mark| drop(serve(&cache, mark)));
    sleep(&model, &host).unwrap();
    let all = pool.alloc(16 * MIB).unwrap();
    assert!(model.wake().is_err());
    drop(all);
    model.wake().unwrap();
    assert!((1..9).all(|mark| found(&cache, mark) == 256));

    sleep(&model, &host).unwrap();
    let some = pool.alloc(10 * MIB).unwrap();
    model.wake().unwrap();
    assert_eq!((found(&cache, 2), found(&cache, 7), found(&cache, 8)), (0, 256, 256));
    drop(some);

    sleep(&model, &host).unwrap();
    let _most = pool.alloc(pool.available() - (17 << 16)).unwrap();
    model.wake().unwrap();
    has_mark(&live, 1);
    assert_eq!((found(&cache, 8), host.stats().held_bytes()), (0, 0));
    pool.check();
}

#[test]
fn nothing_that_was_discarded_is_ever_found_as_a_prefix() {
    let (pool, model, host) = pools();
    let cache = builder(&model).save_prefixes(true).build().unwrap();
    let elsewhere = builder(&host).build().unwrap();
    let mut live = serve(&cache, 1);
    let mut beam = live.fork();
    beam.move_to(&elsewhere).unwrap();
    drop(serve(&cache, 2));
    discard(&model).and_then(|_| model.wake()).unwrap();
    has_mark(&live, 0);
    live.publish(&[1; TOKENS]).unwrap();
    assert_eq!((found(&cache, 1), found(&cache, 2)), (0, 0));

    beam.move_to(&cache).unwrap();
    has_mark(&beam, 1);
    live.move_to(&elsewhere).and_then(|()| live.publish(&[1; TOKENS])).unwrap();
    assert_eq!(found(&elsewhere, 1), 0);
    drop(serve(&cache, 2));
    assert_eq!(found(&cache, 2), 256);
    pool.check();
}

#[test]
fn an_admitted_request_gives_up_its_room_and_has_it_again() {
    let (pool, model, host) = pools();
    let cache = builder(&model).build().unwrap();
    let admit = |mark: u8| cache.admit(&[mark.into(); TOKENS], 1024).reserve(MIB).build().unwrap();
    let ((request, sequence), (gone, other)) = (admit(1), admit(2));
    let (mut sequence, other) = (compute(sequence, 1), compute(other, 2));
    refused(sleep(&request, &host), ErrorKind::InvalidInput, &["KV cache of a pool above"]);
    sleep(&model, &host).unwrap();
    assert_eq!(pool.available(), 16 * MIB);
    assert_eq!(request.stats().held_bytes(), 0);
    refused(request.wake(), ErrorKind::InvalidInput, &["KV cache of a pool above"]);
    drop((gone, other));
    assert_eq!(pool.stats().sleeping_bytes(), 17 << 16);

    model.wake().unwrap();
    let _rest = pool.alloc(pool.available()).unwrap();
    has_mark(&sequence, 1);
    sequence.grow(1024 - TOKENS).and_then(|()| request.alloc(MIB)).unwrap();

    sequence.move_to(&builder(&host).build().unwrap()).unwrap();
    sleep(&request, &host).unwrap();
    is_refused_asleep(sequence.move_to(&cache));
    pool.check();
}

#[test]
fn a_cache_goes_on_without_a_lower_tier_that_sleeps() {
    let (far, near, host) = (cpu_pool(64 * MIB), cpu_pool(4 * MIB), cpu_pool(64 * MIB));
    let lower = builder(&far).save_prefixes(true).build().unwrap();
    let cache = builder(&near).spill_to(&lower).build().unwrap();
    (1..9).for_each(|mark| drop(serve(&cache, mark)));
    sleep(&far, &host).unwrap();
    assert_eq!((cache.peek(&[1; TOKENS]), found(&cache, 1), found(&cache, 8)), (0, 0, 256));
    (9..20).for_each(|mark| drop(serve(&cache, mark)));
    assert_eq!(far.stats().held_bytes(), 0);
    far.wake().unwrap();
    assert_eq!((found(&cache, 1), found(&cache, 9)), (256, 0));
    discard(&near).and_then(|_| near.wake()).unwrap();
    assert!((1..20).all(|mark| found(&cache, mark) == 0));
    far.check();
}

#[test]
fn waking_evicts_others_prefixes_and_a_cache_can_end_asleep() {
    let (pool, model, host) = pools();
    let (own, others) = (builder(&model).build().unwrap(), builder(&pool).build().unwrap());
    let sequences: Vec<_> = (1..12).map(|mark| serve(&own, mark)).collect();
    sleep(&model, &host).unwrap();
    (1..30).for_each(|mark| drop(serve(&others, mark)));
    model.wake().unwrap();
    has_mark(&sequences[10], 11);
    assert_eq!((found(&others, 29), found(&others, 20)), (256, 0));

    own.plane(0).and_then(|_| sleep(&model, &host)).unwrap();
    drop((own, sequences, model));
    assert_eq!((host.stats().held_bytes(), pool.available()), (0, 16 * MIB));
    pool.check();
}
