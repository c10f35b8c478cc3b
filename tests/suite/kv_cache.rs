use std::sync::{Arc, Mutex};

use device_arena::ErrorKind::{InvalidInput, OutOfMemory, Overflow};
use device_arena::{CpuDevice, KvCache, Pool, Prompt, Sequence, WrappedDevice};

use crate::events::events;
use crate::{MIB, cpu_arena, cpu_pool, refused};

/// A cache with memory for so many blocks, each of four tokens and 64 KiB.
pub fn open(blocks: usize) -> (Pool, KvCache) {
    let pool = cpu_pool(blocks << 16);
    let cache = KvCache::builder(&pool, 2, 8192).block_tokens(4).build().unwrap();
    (pool, cache)
}

pub fn prompt(first: u32, len: u32) -> Vec<u32> {
    (first..first + len).collect()
}

pub fn publish(cache: &KvCache, name_space: &str, prompt: &[u32]) -> Sequence {
    let mut sequence = Prompt::new(prompt).name_space(name_space).lookup(cache);
    sequence.grow(prompt.len() - sequence.len()).unwrap();
    sequence.publish(prompt).unwrap();
    sequence
}

#[test]
fn name_spaces_share_nothing_and_one_can_be_cleared() {
    let ((_pool, cache), tokens) = (open(16), prompt(0, 9));
    let found =
        || ["a", "b", ""].map(|name| Prompt::new(&tokens).name_space(name).lookup(&cache).len());
    let mut old = publish(&cache, "a", &tokens);
    assert_eq!(found(), [8, 0, 0]);
    publish(&cache, "b", &tokens);
    cache.clear_name_space("a");
    // It was computed with the adapter as it was before.
    old.publish(&tokens).unwrap();
    assert_eq!(found(), [0, 8, 0]);
}

#[test]
fn a_sequence_that_was_away_while_its_name_space_was_cleared_publishes_nothing() {
    let ((_pool, cache), (_other, host), tokens) = (open(8), open(8), prompt(0, 9));
    let mut sequence = publish(&cache, "a", &tokens);
    sequence.move_to(&host).unwrap();
    cache.clear_name_space("a");
    sequence.move_to(&cache).and_then(|()| sequence.publish(&tokens)).unwrap();
    assert_eq!(
        (Prompt::new(&tokens).name_space("a").lookup(&cache).len(), host.stats().live_blocks()),
        (0, 0)
    );
}

#[test]
fn evicting_the_middle_of_a_prefix_takes_all_that_follows_it() {
    let ((_pool, cache), tokens) = (open(5), prompt(0, 17));
    let mut sliding = publish(&cache, "", &tokens);
    let _head = cache.lookup(&tokens[..5]);
    sliding.forget_before(8);
    cache.lookup(&[]).grow(1).unwrap();
    assert_eq!(cache.lookup(&tokens).len(), 4);
    drop(sliding);
    assert_eq!((cache.stats().idle_blocks(), cache.stats().evictions()), (0, 1));
}

#[test]
fn blocks_hold_left_overs_only_if_zeros_are_turned_off() {
    for (zeroed, expected) in [(false, 0xff), (true, 0)] {
        let cache = KvCache::builder(&cpu_pool(MIB), 2, 64).zeroed(zeroed).build().unwrap();
        for round in 0..2 {
            let mut sequence = cache.lookup(&[]);
            sequence.grow(16).unwrap();
            let plane = sequence.block_mut(1, 0).unwrap().into_slice().unwrap();
            assert!(round == 0 || plane == [expected; 1024]);
            plane.fill(0xff);
        }
    }
}

#[test]
fn cached_prefixes_survive_a_long_sliding_window() {
    let ((_pool, cache), tokens) = (open(8), prompt(0, 17));
    publish(&cache, "", &tokens);
    let mut sliding = cache.lookup(&[]);
    for len in 1..=1000usize {
        sliding.grow(1).unwrap();
        sliding.forget_before(len.saturating_sub(8));
    }
    assert_eq!((cache.lookup(&tokens).len(), sliding.table().len()), (16, 2));
}

#[test]
fn the_room_counts_partly_filled_and_shared_blocks() {
    let (pool, cache) = open(6);
    let mut first = cache.lookup(&[]);
    first.grow(5).unwrap();
    assert_eq!(first.room(), 19);
    let (mut second, _activations) = (first.fork(), pool.alloc(1).unwrap());
    assert_eq!((first.room(), cache.available_blocks()), (11, 3));
    assert_eq!(cache.blocks_needed(&[(&first, 1), (&second, 1)]), Ok(1));
    refused(cache.grow(&mut [(&mut first, 8), (&mut second, 4)]), OutOfMemory, &["limit"]);
    assert!(first.len() == 5 && first.table() == second.table());
    cache.grow(&mut [(&mut first, 7), (&mut second, 4)]).unwrap();
    assert_eq!((first.room(), second.room()), (0, 3));
}

#[test]
fn a_sequence_that_is_cut_and_grows_again_has_no_stale_block() {
    let ((_pool, cache), tokens) = (open(8), prompt(0, 13));
    let mut sequence = publish(&cache, "", &tokens);
    sequence.truncate(6);
    sequence.grow(7).unwrap();
    let cached = cache.lookup(&tokens);
    let shared = sequence.table().iter().filter(|block| cached.table().contains(block));
    assert_eq!((shared.count(), sequence.table().len(), cached.len()), (1, 4, 12));
}

#[test]
fn prefixes_give_way_to_the_pool_but_not_to_a_trim_or_a_hopeless_request() {
    let log = events(|| {
        let ((pool, cache), tokens) = (open(8), prompt(0, 17));
        let live = publish(&cache, "", &tokens);
        assert!(pool.report().to_string().contains("in 5 blocks: \"kv cache\""));
        drop(live);
        pool.trim().unwrap();
        assert_eq!((pool.stats().live_blocks(), pool.stats().held_bytes()), (0, 4 << 16));
        assert!(pool.alloc(9 << 16).is_err() && pool.available() == 8 << 16);
        pool.set_limit(3 << 16).unwrap();
        assert_eq!(cache.lookup(&tokens).len(), 12);
        drop(pool.alloc(1 << 16).unwrap());
        assert_eq!(cache.lookup(&tokens).len(), 8);
    });
    assert!(!log.concat().contains("live blocks"), "{log:?}");
}

#[test]
fn a_conversation_that_has_returned_outlasts_a_newer_one_that_has_not() {
    let (_pool, cache) = open(6);
    let pass_time = || (0..10).for_each(|_| drop(cache.lookup(&[7])));
    publish(&cache, "", &prompt(0, 4));
    pass_time();
    publish(&cache, "", &prompt(0, 8));
    publish(&cache, "", &prompt(100, 8));
    pass_time();
    cache.lookup(&[]).grow(16).unwrap();
    assert_eq!([0, 100].map(|first| cache.lookup(&prompt(first, 9)).len()), [8, 0]);
}

#[test]
fn a_kernel_finds_every_token_from_the_plane_the_stride_and_the_tables() {
    let ((_pool, cache), step) = (open(16), cpu_arena());
    let [mut long, mut short] = [(); 2].map(|()| cache.lookup(&[]));
    cache.grow(&mut [(&mut short, 3), (&mut long, 14)]).unwrap();
    long.forget_before(5);
    let batch = cache.batch(&step, &[(&long, 9), (&short, 1)]).unwrap();
    let (tables, base) =
        (batch.tables.to_vec().unwrap(), cache.plane(1).unwrap().address().unwrap());
    let address =
        |block: usize, slot: usize| base + (block * cache.block_stride() + slot * 8192) as u64;
    let tokens = (5..14).map(|position| (0, &long, position)).chain([(1, &short, 2)]);
    for ((row, sequence, position), slot) in tokens.zip(batch.slots.to_vec().unwrap()) {
        let expected = sequence.token(1, position).unwrap().data().address().unwrap();
        assert_eq!(
            address(tables[row * 3 + (position - sequence.left_out()) / 4] as usize, position % 4),
            expected
        );
        assert_eq!(address(slot as usize / 4, slot as usize % 4), expected);
    }
    assert_eq!(tables[4..], [cache.null_block().unwrap() as i32; 2]);
    let _twin = short.fork();
    refused(cache.batch(&step, &[(&short, 1)]), InvalidInput, &["not its alone"]);
}

#[test]
fn tables_come_padded_and_compressed_and_at_a_captured_size() {
    let cache = KvCache::builder(&cpu_pool(MIB), 2, 64).block_tokens(4).null_block(true);
    let cache = cache.build().unwrap();
    let (mut long, short) = (grown(&cache, 12), grown(&cache, 2));
    long.forget_before(4);
    let tables = cache.tables(&[(&long, 1), (&short, 2)]).unwrap();
    assert_eq!((&tables.padded[..], tables.width), (&[2, 3, 4, 0][..], 2));
    assert_eq!((&tables.indices[..], &tables.indptr[..]), (&[2, 3, 4][..], &[0, 2, 3][..]));
    refused(tables.clone().pad_to(1, 4, 4), InvalidInput, &["`sequences` is 1", "needs 2"]);
    refused(tables.clone().pad_to(3, 4, 2), InvalidInput, &["`tokens` is 2", "needs 3"]);
    refused(tables.clone().pad_to(3, usize::MAX, 4), Overflow, &["i32"]);

    let tables = tables.pad_to(3, 4, 4).unwrap();
    assert_eq!(tables.padded, [2, 3, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!((tables.lengths, tables.last_page_len), (vec![8, 2, 0], vec![4, 2, 0]));
    assert_eq!((tables.indptr, tables.query_indptr), (vec![0, 2, 3, 3], vec![0, 1, 3, 3]));
    assert_eq!((tables.slots, tables.indices.len()), (vec![15, 16, 17, -1], 12));
}

#[test]
fn the_null_block_is_zeros_whatever_the_pool_held_and_stays_until_the_cache_goes() {
    for pool in [Pool::new(WrappedDevice::from_vec(vec![0xff; MIB])).unwrap(), cpu_pool(MIB)] {
        let whole = pool.available();
        let cache = KvCache::builder(&pool, 2, 1024).null_block(true).build().unwrap();
        pool.trim().unwrap();
        pool.alloc(pool.available()).unwrap().as_mut_slice().unwrap().fill(0xff);
        let (null, stride) = (cache.null_block().unwrap() as usize, cache.block_stride());
        assert!(null == 0 && !grown(&cache, 100).table().contains(&0));
        let start = cache.plane(0).unwrap().host().unwrap();
        // SAFETY: the null block is backed, and nobody writes it.
        assert_eq!(unsafe { std::slice::from_raw_parts(start.as_ptr(), stride) }, vec![0; stride]);
        drop(cache);
        assert_eq!((pool.stats().live_bytes(), pool.available()), (0, whole));
    }
}

#[test]
fn planes_may_differ_in_size() {
    let builder = || KvCache::builder(&cpu_pool(MIB), 2, 192);
    let cache = builder().more_planes(2, 128).build().unwrap();
    let base = |plane| cache.plane(plane).unwrap().address().unwrap();
    assert_eq!([1, 2, 3].map(|plane| (base(plane) - base(0)) / 16), [192, 384, 512]);
    let sequence = grown(&cache, 3);
    assert_eq!([1, 2].map(|plane| sequence.block(plane, 0).unwrap().len()), [3 * 192, 3 * 128]);
    assert_eq!(cache.block_stride(), 16 * 640);
    refused(builder().more_planes(0, 192).build(), InvalidInput, &["planes: 0"]);
    refused(builder().more_planes(usize::MAX, 192).build(), Overflow, &["overflows"]);
}

#[test]
fn freeing_pages_costs_their_share_of_the_prefixes_where_blocks_are_small() {
    let page = cpu_pool(MIB).device().page_size().unwrap().get();
    // Where a hole is smaller than a block, it cannot be filled.
    for (stride, most) in [(page / 16, 420), (page * 3 / 16, 420), (page * 5 / 4, 480)] {
        let pool = cpu_pool(4096 * stride);
        let cache = KvCache::builder(&pool, 1, stride).block_tokens(1).build().unwrap();
        for token in 0..4096u32 {
            let mut sequence = grown(&cache, 1);
            sequence.token_mut(0, 0).unwrap().into_slice().unwrap().fill(token as u8);
            sequence.publish(&[token]).unwrap();
        }
        // Now the order of their last uses has nothing to do with their places.
        let mut by_age = prompt(0, 4096);
        fastrand::Rng::with_seed(1).shuffle(&mut by_age);
        by_age.iter().for_each(|&token| drop(cache.lookup(&[token, 0])));
        let running = cache.lookup(&[4095, 0]);

        let _tenth = pool.alloc(400 * stride).unwrap();
        let lost = cache.stats().evictions() as usize;
        assert!((400..=most).contains(&lost), "{lost} blocks of {stride} bytes");
        by_age.retain(|&token| token != 4095);
        for (age, &token) in by_age.iter().enumerate() {
            let found = cache.lookup(&[token, 0]);
            assert_eq!(found.is_empty(), age < lost, "the oldest went");
            assert!(
                age < lost
                    || found.token(0, 0).unwrap().as_slice().unwrap() == vec![token as u8; stride]
            );
        }
        assert_eq!(running.table(), [4095]);
        cache.check();
        pool.check();
    }
}

#[test]
fn bad_input_is_an_error() {
    let ((pool, cache), (_other, foreign)) = (open(4), open(4));
    refused(KvCache::builder(&pool, 0, 8).build(), InvalidInput, &["planes: 0"]);
    refused(KvCache::builder(&pool, 1 << 40, 1 << 40).build(), Overflow, &["overflows"]);
    let vast = KvCache::builder(&pool, 1, MIB).max_blocks(1 << 20);
    refused(vast.build(), OutOfMemory, &["addresses ran out"]);
    let small = KvCache::builder(&pool, 1, 8).max_blocks(2).build().unwrap();
    refused(small.lookup(&[]).grow(33), OutOfMemory, &["its 2 blocks"]);
    let mut sequence = cache.lookup(&[]);
    sequence.grow(3).unwrap();
    refused(sequence.grow(usize::MAX), OutOfMemory, &[]);
    refused(sequence.token(2, 0), InvalidInput, &["2 planes"]);
    refused(sequence.block(0, usize::MAX), InvalidInput, &["block"]);
    refused(sequence.publish(&[0; 4]), InvalidInput, &["4 tokens"]);
    refused(sequence.move_to(&small), InvalidInput, &["token_bytes: 8"]);
    refused(foreign.grow(&mut [(&mut sequence, 1)]), InvalidInput, &["another"]);
}

#[test]
fn threads_that_fit_together_share_prefixes_and_are_never_refused() {
    let pool = cpu_pool(4 * (8 + 2) * (64 << 10));
    let cache = KvCache::builder(&pool, 1, 10_000).block_tokens(4).build().unwrap();
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..1500 {
            let tokens = prompt(random.u32(..40) * 20, random.u32(1..20));
            let mut sequence = cache.lookup(&tokens);
            let found = sequence.len();
            sequence.grow(tokens.len() - found).unwrap();
            for (position, &token) in tokens.iter().enumerate() {
                if position >= found {
                    sequence.token_mut(0, position).unwrap().as_mut_slice().unwrap()[9] =
                        token as u8;
                }
                assert_eq!(
                    sequence.token(0, position).unwrap().as_slice().unwrap()[9],
                    token as u8
                );
            }
            sequence.publish(&tokens).unwrap();
            drop(pool.alloc(random.usize(..200_000)).unwrap());
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    assert!(cache.stats().hit_tokens() > 0 && cache.stats().evictions() > 0);
    cache.check();
    pool.check();
}

pub fn grown(cache: &KvCache, tokens: usize) -> Sequence {
    let mut sequence = cache.lookup(&[]);
    sequence.grow(tokens).unwrap();
    sequence
}

#[test]
fn a_sequence_can_be_cut_again_and_again_among_forgotten_blocks() {
    let ((_pool, cache), step) = (open(8), cpu_arena());
    cache.plane(0).unwrap();
    let mut sequence = grown(&cache, 16);
    sequence.forget_before(12);
    for len in [7, 6, 5] {
        sequence.truncate(len);
        assert_eq!(cache.batch(&step, &[(&sequence, 0)]).unwrap().tables.dims(), [1, 1]);
    }
    sequence.grow(1).unwrap();
    assert_eq!((sequence.start(), sequence.len(), cache.stats().live_blocks()), (5, 6, 2));
}

#[test]
fn the_pages_of_one_large_request_go_to_prefixes() {
    let (pool, cache) = open(64);
    drop(pool.alloc(63 << 16).unwrap());
    (0..10).for_each(|first| drop(publish(&cache, "", &prompt(100 * first, 16))));
    assert_eq!((cache.stats().idle_blocks(), cache.stats().evictions()), (40, 0));
}

#[test]
fn pages_that_each_step_needs_are_seldom_taken_for_prefixes() {
    let (pool, cache) = open(64);
    let serve = |requests: std::ops::Range<u32>| {
        for first in requests {
            drop((publish(&cache, "", &prompt(100 * first, 4)), pool.alloc(16 << 16).unwrap()));
        }
    };
    serve(0..100);
    let grew = events(|| serve(100..300)).iter().filter(|it| it.contains("pool grew")).count();
    assert!(grew <= 12, "{grew} times in 200 steps");
}

#[test]
fn a_request_that_cannot_fit_makes_no_other_fail() {
    let (pool, cache) = open(64);
    drop(grown(&cache, 4 * 64));
    std::thread::scope(|threads| {
        let others = threads.spawn(|| {
            for _ in 0..2000 {
                drop((grown(&cache, 1), pool.alloc(1 << 16).unwrap()));
            }
        });
        while !others.is_finished() {
            cache.lookup(&[]).grow(4 * 65).unwrap_err();
        }
    });
}

#[test]
fn no_prefix_gives_way_to_a_request_that_it_cannot_help() {
    let wrapped = Pool::new(WrappedDevice::from_vec(vec![0; 4 * MIB])).unwrap();
    for pool in [wrapped, cpu_pool(4 * MIB)] {
        let builder = || KvCache::builder(&pool, 2, 8192).block_tokens(4);
        let (cache, small) = (builder().build().unwrap(), builder().max_blocks(2).build().unwrap());
        publish(&cache, "", &prompt(0, 40));
        refused(small.lookup(&[]).grow(12), OutOfMemory, &["2 blocks", "max_blocks"]);
        builder().build().unwrap().lookup(&[]).grow(4 * 65).unwrap_err();
        pool.alloc(5 * MIB).unwrap_err();
        assert_eq!(cache.stats().idle_blocks(), 10);
    }
}

#[test]
fn the_hook_may_drop_forks_that_free_no_block() {
    let (pool, cache) = open(2);
    let (mut kept, other) = (grown(&cache, 2), grown(&cache, 2));
    let victims = Arc::new(Mutex::new(vec![other, kept.fork(), kept.fork()]));
    let queue = Arc::downgrade(&victims);
    pool.on_out_of_memory(move |_| queue.upgrade().unwrap().lock().unwrap().pop().is_some());
    // Once its forks are gone it needs no copy, so the other sequence stays.
    kept.grow(1).unwrap();
    assert_eq!((victims.lock().unwrap().len(), pool.stats().failures()), (1, 0));
}

#[test]
fn a_cache_gets_the_addresses_of_free_pages() {
    let device = CpuDevice::builder().capacity(16 * MIB).build().unwrap();
    let pool = Pool::builder(device).limit(16 * MIB).build().unwrap();
    drop(pool.alloc(16 * MIB).unwrap());
    let cache = KvCache::builder(&pool, 2, 8192).block_tokens(4).build().unwrap();
    assert_eq!(cache.available_blocks(), 128);
}

#[test]
fn a_sequence_does_not_keep_a_cache_that_it_has_left() {
    let ((_pool, cache), (host_pool, host)) = (open(8), open(8));
    let mut sequence = grown(&cache, 8);
    sequence.move_to(&host).and_then(|()| sequence.publish(&prompt(0, 8))).unwrap();
    sequence.move_to(&cache).unwrap();
    drop(host);
    host_pool.trim().unwrap();
    assert_eq!((host_pool.stats().held_bytes(), sequence.fork().len()), (0, 8));
}

#[test]
fn of_two_caches_that_cannot_both_grow_one_does() {
    let device = CpuDevice::builder().prefault(true).build().unwrap();
    let pool = Pool::builder(device).limit(64 * MIB).build().unwrap();
    let builder = || KvCache::builder(&pool, 2, 8192).block_tokens(4);
    let caches = [(); 2].map(|()| builder().build().unwrap());
    for _ in 0..10 {
        let mut sequences = caches.each_ref().map(|cache| cache.lookup(&[]));
        let grew = std::thread::scope(|threads| {
            let growths = sequences.each_mut().map(|it| threads.spawn(|| it.grow(4 * 600).is_ok()));
            growths.map(|growth| growth.join().unwrap())
        });
        assert_ne!(grew[0], grew[1]);
        drop(sequences);
        pool.trim().unwrap();
    }
}
