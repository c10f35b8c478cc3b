//! What a scheduler asks of the KV cache: questions, and sharing that outlasts batches and swaps.

use device_arena::ErrorKind::InvalidInput;
use device_arena::{KvCache, Prompt, Sequence};

use crate::kv_cache::{grown, open, prompt, publish};
use crate::{MIB, cpu_pool, refused};

fn small() -> KvCache {
    KvCache::builder(&cpu_pool(64 * MIB), 2, 64).build().unwrap()
}

fn used(cache: &KvCache) -> usize {
    cache.stats().live_blocks() + cache.stats().idle_blocks()
}

/// Eight requests that each computed `tokens`, since all were looked up before any was published.
fn computed_at_once(cache: &KvCache, tokens: &[u32]) -> Vec<Sequence> {
    let mut batch: Vec<_> = (0..8).map(|_| grown(cache, tokens.len())).collect();
    batch.iter_mut().for_each(|sequence| sequence.publish(tokens).unwrap());
    batch
}

#[test]
fn a_peek_changes_no_figure_and_no_order() {
    let ((_pool, cache), old, new) = (open(5), prompt(0, 9), prompt(100, 9));
    publish(&cache, "", &old);
    publish(&cache, "", &new);
    let before = cache.stats();
    assert!(cache.peek(&old) == 8 && cache.peek(&old[..8]) == 4 && cache.stats() == before);
    assert_eq!(Prompt::new(&old).name_space("other").peek(&cache), 0);
    grown(&cache, 12);
    assert_eq!([cache.peek(&old), cache.peek(&new)], [0, 8]);
}

#[test]
fn requests_that_computed_one_prefix_at_once_share_it_when_they_ask() {
    let (cache, tokens) = (small(), prompt(0, 1025));
    let mut batch = computed_at_once(&cache, &tokens);
    assert_eq!(used(&cache), 520, "no table changes unasked");
    assert_eq!(batch.iter_mut().map(Sequence::deduplicate).sum::<usize>(), 7 * 64);
    assert_eq!(used(&cache), 72);
}

#[test]
fn a_prefix_is_found_while_any_sequence_has_it() {
    let (cache, tokens) = (small(), prompt(0, 1025));
    let mut batch = computed_at_once(&cache, &tokens);
    while batch.len() > 1 {
        batch.remove(0);
        grown(&cache, 16 * cache.available_blocks());
        assert_eq!(cache.lookup(&tokens).table(), &batch[0].table()[..64]);
    }
    drop(batch);
    assert_eq!(used(&cache), 64);
}

#[test]
fn beams_that_are_swapped_out_and_back_share_what_they_did() {
    for (published, tiered) in [(false, false), (true, false), (false, true), (true, true)] {
        let (host, builder) = (small(), KvCache::builder(&cpu_pool(64 * MIB), 2, 64));
        let cache = if tiered { builder.spill_to(&host) } else { builder }.build().unwrap();
        let (tokens, mut first) = (prompt(0, 1025), grown(&cache, 1025));
        first.publish(&tokens[..if published { 1025 } else { 0 }]).unwrap();
        let mut beams: Vec<_> = (0..8).map(|_| first.fork()).collect();
        drop(first);
        for (beam, mark) in beams.iter_mut().zip(0..) {
            beam.token_mut(0, 1024).unwrap().as_mut_slice().unwrap().fill(mark);
        }
        beams.iter_mut().for_each(|beam| beam.move_to(&host).unwrap());
        assert_eq!((cache.stats().live_blocks(), used(&host)), (0, 72));
        grown(&cache, 16 * cache.available_blocks());

        beams.iter_mut().for_each(|beam| beam.move_to(&cache).unwrap());
        assert_eq!((used(&cache), cache.peek(&tokens)), (72, if published { 1024 } else { 0 }));
        let marks = beams.iter().map(|beam| beam.token(0, 1024).unwrap().as_slice().unwrap()[0]);
        assert!(marks.eq(0..8));
    }
}

#[test]
fn a_beam_that_returns_shares_with_one_that_stayed_only_what_that_has_not_written() {
    let (cache, host) = (small(), small());
    let mut stays = grown(&cache, 32);
    stays.token_mut(0, 31).unwrap().as_mut_slice().unwrap().fill(1);
    let mut leaves = stays.fork();
    leaves.move_to(&host).unwrap();
    stays.token_mut(0, 31).unwrap().as_mut_slice().unwrap().fill(2);
    leaves.move_to(&cache).unwrap();
    assert_eq!((used(&cache), leaves.token(0, 31).unwrap().as_slice().unwrap()[0]), (3, 1));
}

#[test]
fn a_hit_ends_where_another_image_starts() {
    let (cache, tokens) = (small(), [0; 200]);
    let with =
        |images: [&[u8]; 2]| Prompt::new(&tokens).key(96..150, images[1]).key(40..80, images[0]);
    let mut first = Prompt::new(&tokens[..90]).key(40..80, b"cat").lookup(&cache);
    first.grow(90).and_then(|()| first.publish(&tokens[..90])).unwrap();
    refused(first.add_key(79..85, b"late"), InvalidInput, &["first 80 tokens"]);
    first.add_key(96..150, b"dog").unwrap();
    let mut fork = first.fork();
    fork.grow(110).and_then(|()| fork.publish(&tokens)).unwrap();

    let found = [[&b"cat"[..], b"dog"], [b"cat", b"dog\0"], [b"dog", b"dog"]].map(with);
    assert_eq!(found.map(|prompt| prompt.lookup(&cache).len()), [192, 96, 32]);
    assert_eq!(
        (cache.peek(&tokens), Prompt::new(&tokens).key(41..80, b"cat").peek(&cache)),
        (32, 32)
    );
}

#[test]
fn a_sequence_that_is_cut_publishes_its_new_tokens_and_not_its_old() {
    let (cache, old) = (small(), prompt(0, 65));
    let new = [&old[..20], &prompt(500, 45)].concat();
    let mut sequence = publish(&cache, "", &old);
    sequence.truncate(20);
    sequence.grow(45).and_then(|()| sequence.publish(&new)).unwrap();
    assert_eq!(cache.lookup(&new).table(), &sequence.table()[..4]);
    assert_eq!((cache.peek(&old), used(&cache)), (64, 8));
}
