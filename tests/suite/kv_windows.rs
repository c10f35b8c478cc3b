//! The KV cache for layers that attend to a window, alone and beside full ones.

use device_arena::ErrorKind::{InvalidInput, OutOfMemory};
use device_arena::kv_cache::KvCacheBuilder;
use device_arena::{KvCache, Prompt, Sequence};

use crate::kv_cache::{grown, open, prompt, publish};
use crate::{MIB, cpu_pool, refused};

fn windowed(tokens: usize) -> KvCacheBuilder {
    KvCache::builder(&cpu_pool(64 * MIB), 2, 64).window(tokens)
}

/// Evicts every idle block.
fn flush(cache: &KvCache) {
    grown(cache, cache.block_tokens() * cache.available_blocks());
}

#[test]
fn a_chat_longer_than_the_cache_computes_each_token_once() {
    let cache = windowed(1024).max_blocks(4096 / 16).build().unwrap();
    let mut computed = 0;
    for turn in 1..=16 {
        let tokens = prompt(0, 512 * turn);
        let mut chat = cache.lookup(&tokens);
        computed += tokens.len() - chat.len();
        chat.grow(tokens.len() - chat.len()).and_then(|()| chat.publish(&tokens)).unwrap();
        chat.forget_before(tokens.len().saturating_sub(1024));
    }
    assert_eq!(computed, 16 * 512);
}

#[test]
fn a_hit_needs_its_whole_window_and_no_more() {
    let (cache, tokens) = (windowed(20).build().unwrap(), prompt(0, 100));
    let mut sequence = publish(&cache, "", &tokens);
    sequence.forget_before(48);
    flush(&cache);
    assert_eq!([100, 96, 80].map(|len| cache.peek(&tokens[..len])), [96, 80, 0]);
    let found = cache.lookup(&tokens);
    assert_eq!((found.start(), found.left_out(), found.table()), (64, 64, &sequence.table()[1..3]));
    assert_eq!(found.positions(0), 64..80);
    refused(windowed(0).build(), InvalidInput, &["window Some(0)"]);
}

#[test]
fn an_endless_sequence_keeps_its_first_tokens_and_a_short_table() {
    let cache = windowed(32).keep_first(4).max_blocks(6).null_block(true).build().unwrap();
    let mut endless = grown(&cache, 4);
    endless.token_mut(1, 3).unwrap().as_mut_slice().unwrap().fill(7);
    for len in 5..=100_000usize {
        endless.grow(1).unwrap();
        endless.forget_before(len.saturating_sub(32));
        assert!(endless.table().len() <= 4);
    }
    assert_eq!(endless.token(1, 3).unwrap().as_slice().unwrap(), [7; 64]);
    assert!(endless.token(1, 16).is_err() && endless.positions(1) == (99_968..99_984));
    let tables = cache.tables(&[(&endless, 1)]).unwrap();
    assert_eq!((tables.lengths[0], tables.slots[0]), (48, i64::from(endless.table()[2]) * 16 + 15));
}

#[test]
fn a_hit_needs_the_first_tokens_too() {
    let (cache, tokens) = (windowed(16).keep_first(4).build().unwrap(), prompt(0, 100));
    let mut sequence = publish(&cache, "", &tokens);
    sequence.forget_before(80);
    flush(&cache);
    assert_eq!(cache.lookup(&tokens).table(), &sequence.table()[..2]);
    // Its first block is no longer the one that was published.
    sequence.token_mut(0, 0).unwrap();
    flush(&cache);
    assert_eq!(cache.peek(&tokens), 0);
}

#[test]
fn mixed_layers_get_the_longest_length_that_all_can_serve() {
    let (local, tokens) = (windowed(16).build().unwrap(), prompt(0, 200));
    let full = KvCache::builder(&cpu_pool(MIB), 4, 32).block_tokens(8).build().unwrap();
    publish(&full, "", &tokens[..150]);
    let mut long = publish(&local, "", &tokens);
    let _window_at_64 = local.lookup(&tokens[..65]);
    long.forget_before(176);
    flush(&local);

    let asked = Prompt::new(&tokens);
    assert_eq!(
        [asked.peek(&full), asked.peek(&local), asked.peek_all([&full, &local])],
        [144, 192, 64]
    );
    let parts = asked.lookup_all([&full, &local]);
    assert!(parts.iter().map(|it| (it.len(), it.start())).eq([(64, 0), (64, 48)]));
    assert_eq!(full.stats().hit_tokens(), 64);
}

#[test]
fn mixed_layers_grow_together_or_not_at_all() {
    let (pool, full) = open(7);
    let local = KvCache::builder(&pool, 2, 8192).block_tokens(4).window(4).build().unwrap();
    let (mut first, mut second) = (grown(&full, 2), grown(&local, 2));
    let forks = [first.fork(), second.fork()];
    refused(Sequence::grow_all(&mut [(&mut first, 7), (&mut second, 7)]), OutOfMemory, &["limit"]);
    assert!(first.table() == forks[0].table() && second.table() == forks[1].table());
    assert_eq!((first.len(), second.len(), pool.stats().live_blocks()), (2, 2, 2));
    Sequence::grow_all(&mut [(&mut first, 7), (&mut second, 6)]).unwrap();
    assert_eq!((first.len(), second.len(), pool.stats().live_blocks()), (9, 8, 7));
}
