//! What a KV cache gets right with no option set.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use device_arena::ErrorKind::InvalidInput;
use device_arena::{CpuDevice, Data, Device, KvCache, Pool, Result, Sequence};

use crate::events::events;
use crate::kv_cache::{grown, open, prompt, publish};
use crate::{MIB, cpu, cpu_pool, refused};

fn small() -> device_arena::kv_cache::KvCacheBuilder {
    KvCache::builder(&cpu_pool(64 * MIB), 2, 64)
}

/// A sequence whose every byte is 0xff.
fn scribbled(cache: &KvCache, tokens: usize) -> Sequence {
    let mut sequence = grown(cache, tokens);
    for (plane, index) in (0..sequence.table().len()).flat_map(|index| [(0, index), (1, index)]) {
        sequence.block_mut(plane, index).unwrap().as_mut_slice().unwrap().fill(0xff);
    }
    sequence
}

/// The first byte of each slot of a block's second plane, as a kernel would read them.
fn slots(cache: &KvCache, block: u32) -> Vec<u8> {
    let start = cache.plane(1).unwrap().host().unwrap();
    let offset = |slot: usize| block as usize * cache.block_stride() + slot * 64;
    // SAFETY: the block is live, and nobody is writing it.
    (0..16).map(|slot| unsafe { start.add(offset(slot)).read() }).collect()
}

#[test]
fn new_blocks_and_slots_that_were_cut_off_read_as_zeros() {
    let cache = small().build().unwrap();
    let written = |count| [vec![0xff; count], vec![0; 16 - count]].concat();
    drop(scribbled(&cache, 64));
    assert_eq!(slots(&cache, grown(&cache, 1).table()[0]), written(0));

    let mut own = scribbled(&cache, 12);
    own.truncate(9);
    assert_eq!(slots(&cache, own.table()[0]), written(9));

    let [mut copier, mut writer, mut heir] = [(); 3].map(|()| own.fork());
    [&mut copier, &mut writer, &mut heir].into_iter().for_each(|it| it.truncate(5));
    copier.grow(1).and_then(|()| writer.token_mut(0, 0).map(drop)).unwrap();
    assert_eq!(slots(&cache, own.table()[0]), written(9));
    drop(own);
    heir.grow(1).unwrap();
    for sequence in [copier, writer, heir] {
        assert_eq!(slots(&cache, sequence.table()[0]), written(5));
    }
}

#[test]
fn padding_and_the_planes_have_memory_however_late_they_are_asked_for() {
    let pool = cpu_pool(64 * MIB);
    let cache = KvCache::builder(&pool, 2, 64).more_planes(1, 4096).build().unwrap();
    let (long, empty) = (scribbled(&cache, 40), cache.lookup(&[]));
    assert_eq!(cache.null_block(), None);
    let padding = cache.tables(&[(&long, 0), (&empty, 0)]).unwrap().padded[3] as u32;
    drop(long);
    pool.trim().unwrap();
    assert_eq!((cache.null_block(), slots(&cache, padding)), (Some(padding), vec![0; 16]));
    assert!(cache.stats().live_blocks() == 2 && !grown(&cache, 100).table().contains(&0));
    drop((cache, empty));
    assert_eq!(pool.stats().live_bytes(), 0);
}

#[test]
fn without_a_limit_the_idle_prefixes_of_all_caches_keep_to_a_quarter_of_the_device() {
    let pool = Pool::new(CpuDevice::builder().capacity(256 * MIB).build().unwrap()).unwrap();
    let caches = [(); 2].map(|()| KvCache::builder(&pool, 8, 512).build().unwrap());
    for (cache, id) in caches.iter().flat_map(|cache| (0..100).map(move |id| (cache, id))) {
        publish(cache, "", &prompt(1000 * id, 256));
        assert!(pool.stats().held_bytes() <= 67 * MIB);
    }
    assert_eq!(caches.each_ref().map(|cache| cache.stats().idle_blocks()), [0, 1024]);
    assert!(pool.report().to_string().contains("1024 blocks: \"kv cache, idle prefixes\""));
}

/// The CPU in a container of 64 MiB. It counts what it holds in with what others use there.
struct Contained(CpuDevice, Arc<AtomicUsize>);

// SAFETY: the CPU device keeps every promise.
unsafe impl Device for Contained {
    same_sizes_as_the_inner_device!();
    fn data(&self) -> Data {
        self.0.data()
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        assert!(self.1.fetch_add(range.len(), SeqCst) + range.len() <= 64 * MIB, "killed");
        self.0.commit(range)
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        if range.len() < self.capacity() {
            self.1.fetch_sub(range.len(), SeqCst);
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.release(range) }
    }
    fn total_memory(&self) -> Option<usize> {
        Some(64 * MIB)
    }
    fn free_memory(&self, _: usize) -> Option<usize> {
        Some(64 * MIB - self.1.load(SeqCst))
    }
}

#[test]
fn idle_prefixes_leave_room_for_whatever_else_is_in_the_container() {
    let used = Arc::new(AtomicUsize::new(30 * MIB));
    let pool = Pool::builder(Contained(cpu(), used.clone())).limit(60 * MIB).build().unwrap();
    let cache = KvCache::builder(&pool, 8, 512).build().unwrap();
    (0..100).for_each(|id| drop(publish(&cache, "", &prompt(1000 * id, 256))));
    assert!(cache.stats().idle_blocks() >= 28 * 16);
    pool.alloc(20 * MIB).unwrap();
    assert_eq!(cache.peek(&prompt(99_000, 257)), 256);
}

#[test]
fn a_sequence_is_published_only_as_the_tokens_that_it_was_looked_up_with() {
    let (cache, own, other) = (small().build().unwrap(), prompt(0, 65), prompt(100, 65));
    let mut sequence = cache.lookup(&own);
    sequence.grow(65).unwrap();
    refused(sequence.publish(&other), InvalidInput, &["token 100 at position 0"]);
    refused(sequence.fork().publish(&[&own[..60], &[9]].concat()), InvalidInput, &["position 60"]);
    assert_eq!(cache.peek(&other), 0);
    sequence.truncate(0);
    sequence.grow(65).and_then(|()| sequence.publish(&other)).unwrap();
    assert_eq!(cache.peek(&other), 64);
}

#[test]
fn a_sequence_that_moves_keeps_the_sinks_of_either_cache() {
    let (plain, sinks) =
        (small().build().unwrap(), small().window(32).keep_first(4).build().unwrap());
    let mut sequence = scribbled(&plain, 200);
    for cache in [&sinks, &plain] {
        sequence.move_to(cache).unwrap();
        sequence.forget_before(168);
        assert_eq!(sequence.token(0, 0).unwrap().as_slice().unwrap(), [0xff; 64]);
    }
    let mut without = grown(&plain, 200);
    without.forget_before(168);
    refused(without.move_to(&sinks), InvalidInput, &["keeps for good"]);
}

#[test]
fn tokens_that_are_forgotten_before_they_are_published_are_found_all_the_same() {
    for (builder, len) in [(small(), 1000), (small().window(256), 1000), (small().window(250), 992)]
    {
        let (cache, tokens) = (builder.build().unwrap(), prompt(0, len));
        let mut sequence = scribbled(&cache, tokens.len());
        sequence.forget_before(tokens.len() - 250);
        sequence.publish(&tokens).unwrap();
        drop(sequence);
        let found = cache.lookup(&tokens);
        assert_eq!(found.len(), (tokens.len() - 1) / 16 * 16);
        assert_eq!(found.token(1, found.start()).unwrap().as_slice().unwrap(), [0xff; 64]);
        cache.check();
    }
}

#[test]
fn a_forgotten_block_that_has_been_reused_is_not_published_and_the_log_says_so() {
    let log = events(|| {
        let ((_pool, cache), tokens) = (open(8), prompt(0, 17));
        let mut sequence = grown(&cache, 17);
        sequence.forget_before(8);
        grown(&cache, 8);
        sequence.publish(&tokens).unwrap();
        assert_eq!(cache.peek(&tokens), 0);
    });
    assert!(log.concat().contains("publish before forgetting"), "{log:?}");
}

#[test]
fn tokens_that_are_skipped_take_no_memory_and_are_never_published() {
    let (cache, tokens) = (small().window(32).max_blocks(5).build().unwrap(), prompt(0, 1061));
    let mut sequence = grown(&cache, 3);
    sequence.skip(997).and_then(|()| sequence.grow(61)).unwrap();
    sequence.publish(&tokens).unwrap();
    assert_eq!([1025, 1041].map(|len| cache.peek(&tokens[..len])), [0, 1040]);
    refused(
        small().keep_first(4).build().unwrap().lookup(&[]).skip(1),
        InvalidInput,
        &["first 16"],
    );
}

#[test]
fn a_window_frees_its_blocks_unasked_and_leaves_room_to_cut_drafts() {
    let (cache, tokens) = (small().window(32).max_blocks(63).build().unwrap(), prompt(0, 5001));
    let mut sequence = grown(&cache, 1000);
    for len in 1001..=5000 {
        sequence.grow(1).unwrap();
        assert!(cache.stats().live_blocks() <= 4 && sequence.start() < len - 32 - 16);
    }
    sequence.publish(&tokens[..5000]).unwrap();
    assert_eq!(cache.peek(&tokens), 4992);
}
