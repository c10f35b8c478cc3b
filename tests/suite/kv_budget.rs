//! What a KV cache says it has room for, and what it does when room or memory is short.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use device_arena::ErrorKind::OutOfMemory;
use device_arena::{
    CpuDevice, Data, Device, KvCache, Pool, Result, Sequence, Stream, WrappedDevice,
};

use crate::kv_cache::{grown, open, prompt, publish};
use crate::scale::scaled;
use crate::{MIB, cpu, cpu_pool, page, refused};

fn wrapped(len: usize) -> Box<dyn Device> {
    Box::new(WrappedDevice::from_vec(vec![0; len]))
}

/// Each block has one token of `stride` bytes.
fn cache_of(pool: &Pool, stride: usize) -> KvCache {
    KvCache::builder(pool, 1, stride).block_tokens(1).build().unwrap()
}

/// Publishes each of `0..count` as a prefix of one block, which gets that number.
fn fill(cache: &KvCache, count: u32) -> Vec<Sequence> {
    (0..count).map(|token| publish(cache, "", &[token])).collect()
}

#[test]
fn the_idle_thread_does_not_change_the_available_blocks() {
    let pool = Pool::builder(cpu()).limit(4 * MIB).trim_after(Duration::ZERO).build().unwrap();
    let cache = KvCache::builder(&pool, 2, 512).build().unwrap();
    for _ in 0..100 {
        drop(grown(&cache, 256 * 16));
        // The thread takes the spare blocks at some point of this.
        while cache.stats().spare_blocks() > 0 {
            assert_eq!(cache.available_blocks(), 256);
        }
    }
}

#[test]
fn nor_does_a_trim_on_a_device_without_pages() {
    let pool = Pool::new(wrapped(4 * MIB)).unwrap();
    let cache = KvCache::builder(&pool, 2, 512).build().unwrap();
    // Each of these spoils a block's range, so the limit alone allows more blocks than fit.
    let mut blocks: Vec<_> = (0..200).map(|_| pool.alloc(8192).unwrap()).collect();
    blocks.retain(|block| block.offset() % 16384 == 0);
    let available = cache.available_blocks();
    assert!((150..200).contains(&available), "{available}");
    for _ in 0..300 {
        drop(grown(&cache, available * 16));
        std::thread::scope(|threads| {
            let trim = threads.spawn(|| pool.trim().unwrap());
            while !trim.is_finished() {
                assert_eq!(cache.available_blocks(), available);
            }
        });
    }
}

#[test]
fn just_the_available_blocks_are_served_whatever_the_limit_is_a_multiple_of() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..400 {
        let stride = 256 * random.usize(1..50);
        let limit = stride * random.usize(1..30) + random.usize(..600) - 255;
        let device = if round % 2 == 0 { Box::new(cpu()) } else { wrapped(MIB) };
        let pool = match round % 4 {
            0 | 1 => Pool::builder(device).limit(limit).build().unwrap(),
            _ => Pool::new(device).unwrap().child().limit(limit).build().unwrap(),
        };
        let (cache, _block) = (cache_of(&pool, stride), pool.alloc(random.usize(..2) * 1000));
        let mut running = fill(&cache, random.usize(..=cache.available_blocks()) as u32);
        running.retain(|_| random.bool());

        let available = cache.available_blocks();
        refused(cache.lookup(&[]).grow(available + 1), OutOfMemory, &[]);
        let _all = grown(&cache, available);
        assert!(pool.stats().live_bytes() <= limit, "blocks of {stride} under {limit}");
        pool.check();
    }
}

#[test]
fn idle_blocks_between_live_ones_are_all_available() {
    for stride in [page() * 3 / 8, page() * 5 / 4, page() * 5 / 2] {
        let cache = cache_of(&cpu_pool(160 * stride), stride);
        let mut running = fill(&cache, 160);
        running.retain(|sequence| sequence.table()[0] % 10 == 0);
        assert_eq!(cache.available_blocks(), 144, "blocks of {stride}");
        grown(&cache, 144);
    }
}

#[test]
fn a_lookup_finds_less_where_its_idle_blocks_lie_in_reserved_room() {
    let ((pool, cache), tokens) = (open(8), prompt(0, 33));
    publish(&cache, "", &tokens[..32]);
    let request = pool.child().reserve(5 << 16).build().unwrap();
    let found = cache.lookup(&tokens);
    assert_eq!((cache.peek(&tokens), found.len()), (32, 12));
    request.alloc(5 << 16).unwrap();
    pool.check();
}

#[test]
fn a_lookup_gets_the_room_of_a_heaps_empty_pages() {
    let ((pool, cache), tokens) = (open(8), prompt(0, 17));
    publish(&cache, "", &tokens[..16]);
    let block = pool.alloc(4 << 16).unwrap();
    let _request = pool.child().reserve(4 << 16).build().unwrap();
    drop(block);
    assert_eq!(cache.lookup(&tokens).len(), 16);
}

#[test]
fn beside_a_reservation_a_sequence_grows_on_the_pages_that_are_kept_anyway() {
    let pool = cpu_pool(4 * page());
    let cache = cache_of(&pool, page() / 4);
    let _running = fill(&cache, 16).pop().unwrap();
    let request = pool.child().reserve(3 * page()).build().unwrap();
    assert_eq!(cache.available_blocks(), 3);
    // The oldest blocks are on the first page.
    let sequence = grown(&cache, 3);
    assert_eq!(sequence.table(), [12, 13, 14]);
    request.alloc(3 * page()).unwrap();
    pool.check();
}

/// A CPU device whose writes can be held up, and whose commits can fail.
struct Unreliable(CpuDevice, Arc<Faults>);

#[derive(Default)]
struct Faults {
    stalls: AtomicBool,
    writes: AtomicUsize,
    is_full: AtomicBool,
}

fn unreliable_pool(limit: usize) -> (Pool, Arc<Faults>) {
    let faults = Arc::<Faults>::default();
    (Pool::builder(Unreliable(cpu(), faults.clone())).limit(limit).build().unwrap(), faults)
}

// SAFETY: the CPU device keeps every promise.
unsafe impl Device for Unreliable {
    same_sizes_as_the_inner_device!();
    fn data(&self) -> Data {
        // Nothing then copies to it but through `write`.
        Data::Device(self.0.data().address().unwrap())
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.0.commit(if self.1.is_full.load(SeqCst) { 0..2 * self.capacity() } else { range })
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(range) }
    }
    unsafe fn read(&self, offset: usize, target: &mut [u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.read(offset, target, stream) }
    }
    unsafe fn write(&self, offset: usize, source: &[u8], stream: Option<&Stream>) -> Result<()> {
        self.1.writes.fetch_add(1, SeqCst);
        while self.1.stalls.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.write(offset, source, stream) }
    }
}

#[test]
fn a_spill_that_stalls_for_seconds_makes_no_request_fail() {
    let ((far, faults), near) = (unreliable_pool(16 << 16), cpu_pool(8 << 16));
    let builder = |pool| KvCache::builder(pool, 2, 8192).block_tokens(4);
    let lower = builder(&far).build().unwrap();
    let (cache, tokens) = (builder(&near).spill_to(&lower).build().unwrap(), prompt(0, 33));
    publish(&cache, "", &tokens[..32]);

    faults.stalls.store(true, SeqCst);
    std::thread::scope(|threads| {
        let resume = scopeguard::guard((), |()| faults.stalls.store(false, SeqCst));
        let spiller = threads.spawn(|| near.alloc(4 << 16));
        while faults.writes.load(SeqCst) == 0 {
            std::thread::yield_now();
        }
        // These need the very blocks that are being copied.
        let block = threads.spawn(|| near.alloc(2 << 16));
        let sequence = threads.spawn(|| grown(&cache, 8));
        // These do not, and are served meanwhile.
        far.alloc(8 << 16).unwrap();
        refused(near.alloc(5 << 16), OutOfMemory, &["limit"]);

        std::thread::sleep(Duration::from_secs(2));
        drop(resume);
        let blocks = [spiller, block].map(|thread| thread.join().unwrap().unwrap());
        drop((sequence.join().unwrap(), blocks));
    });
    assert_eq!(cache.lookup(&tokens).len(), 32, "and no prefix is lost");
    near.check();
    far.check();
}

#[test]
fn a_sequence_that_the_system_has_no_memory_for_leaves_no_claim() {
    for stride in [page() / 4, page() * 5 / 4, 2 * page()] {
        let (pool, faults) = unreliable_pool(64 * stride);
        let cache = cache_of(&pool, stride);
        let mut sequence = grown(&cache, 5);
        sequence.truncate(3);
        faults.is_full.store(true, SeqCst);
        refused(sequence.grow(20), OutOfMemory, &[]);
        pool.check();
        assert_eq!((cache.available_blocks(), pool.stats().live_blocks()), (61, 3));
        faults.is_full.store(false, SeqCst);
        sequence.grow(61).unwrap();
    }
}

#[test]
fn threads_that_fit_beside_reservations_are_never_refused() {
    let stride = page() * 3 / 16;
    // Each thread has at most 6 blocks, which may touch two pages each, and reserves 20 pages.
    let pool = cpu_pool(4 * (12 + 20) * page());
    let cache = cache_of(&pool, stride);
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..scaled(2000).max(500) {
            let request = pool.child().reserve(20 * page()).build().unwrap();
            let _sequence = publish(&cache, "", &prompt(10 * random.u32(..500), random.u32(1..=6)));
            if random.u8(..8) == 0 {
                request.alloc(20 * page()).unwrap();
            }
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    assert!(cache.stats().hit_tokens() > 0 && cache.stats().evictions() > 0);
    pool.check();
}
