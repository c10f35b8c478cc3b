//! Every interleaving of two threads on a cache and its tiers:
//! `DEVICE_ARENA_LOOM=1 cargo test --lib loom`.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::{Alignment, Data, Device, DeviceId, KvCache, Pool, Result, Sequence, Stream};

const PAGE: usize = 1024;
const PAGES: usize = 32;

/// A device that fails the test if it holds more than `limit` pages, or if a page is used while it is
/// not held. Other threads run in the middle of each call.
struct Strict {
    pages: Arc<Mutex<[Option<Vec<u8>>; PAGES]>>,
    limit: usize,
}

impl Strict {
    fn with_byte<R>(&self, offset: usize, work: impl FnOnce(&mut u8) -> R) -> R {
        let mut pages = self.pages.lock().unwrap();
        work(&mut pages[offset / PAGE].as_mut().expect("the page is held")[offset % PAGE])
    }
}

// SAFETY: nothing can follow its addresses, and its reads and writes are checked.
unsafe impl Device for Strict {
    fn id(&self) -> DeviceId {
        "other:0".parse().unwrap()
    }
    fn data(&self) -> Data {
        Data::Device(1 << 40)
    }
    fn size(&self) -> usize {
        0
    }
    fn capacity(&self) -> usize {
        PAGES * PAGE
    }
    fn page_size(&self) -> Option<Alignment> {
        Alignment::new(PAGE).ok()
    }
    fn trim(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        loom::thread::yield_now();
        let mut pages = self.pages.lock().unwrap();
        for page in &mut pages[range.start / PAGE..range.end / PAGE] {
            assert!(page.replace(vec![0; PAGE]).is_none());
        }
        assert!(pages.iter().flatten().count() <= self.limit);
        Ok(())
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        for page in &mut self.pages.lock().unwrap()[range.start / PAGE..range.end / PAGE] {
            assert!(page.take().is_some());
        }
        Ok(())
    }
    unsafe fn read(&self, offset: usize, target: &mut [u8], _: Option<&Stream>) -> Result<()> {
        loom::thread::yield_now();
        for (at, byte) in target.iter_mut().enumerate().step_by(256) {
            *byte = self.with_byte(offset + at, |byte| *byte);
        }
        Ok(())
    }
    unsafe fn write(&self, offset: usize, source: &[u8], _: Option<&Stream>) -> Result<()> {
        loom::thread::yield_now();
        for (at, &new) in source.iter().enumerate().step_by(256) {
            self.with_byte(offset + at, |byte| *byte = new);
        }
        Ok(())
    }
}

fn pool(limit: usize) -> Pool {
    let device = Strict { pages: Arc::default(), limit };
    Pool::builder(device).limit(limit * PAGE).build().unwrap()
}

/// Each block has one token of `stride` bytes.
fn cache(pool: &Pool, stride: usize, lower: Option<&KvCache>) -> KvCache {
    let builder = KvCache::builder(pool, 1, stride).block_tokens(1).max_blocks(8).zeroed(false);
    lower.into_iter().fold(builder, |it, lower| it.spill_to(lower)).build().unwrap()
}

/// A new sequence of one token, which is written and published.
fn publish(cache: &KvCache, token: u8) -> Sequence {
    let mut sequence = cache.lookup(&[]);
    sequence.grow(1).unwrap();
    let bytes = vec![token; cache.block_stride()];
    sequence.token_mut(0, 0).unwrap().copy_from_host(&bytes).unwrap();
    sequence.publish(&[token.into()]).unwrap();
    sequence
}

/// Whether a lookup finds `token`. If so, it has the right contents.
fn finds(cache: &KvCache, token: u8) -> bool {
    let (sequence, mut bytes) = (cache.lookup(&[token.into(), 0]), vec![0; cache.block_stride()]);
    if let Ok(block) = sequence.token(0, 0) {
        block.copy_to_host(&mut bytes).unwrap();
        assert_eq!(bytes[0], token);
    }
    !sequence.is_empty()
}

fn spawn<R: Send + 'static>(
    work: impl FnOnce() -> R + Send + 'static,
) -> loom::thread::JoinHandle<R> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.max_branches = 100_000;
    // Loom's own first thread has a small stack.
    builder.check(move || spawn(test).join().unwrap());
}

/// Runs `other` on a clone of `shared`, beside `own`.
fn beside<S: Clone + Send + 'static, A, B: Send + 'static>(
    shared: &S,
    own: impl FnOnce() -> A,
    other: impl FnOnce(&S) -> B + Send + 'static,
) -> (A, B) {
    let shared = shared.clone();
    let thread = spawn(move || other(&shared));
    (own(), thread.join().unwrap())
}

#[test]
fn loom_two_sequences_share_the_one_page_that_fits() {
    model(|| {
        let pool = pool(1);
        let cache = cache(&pool, PAGE / 2, None);
        let (a, b) = beside(&cache, || publish(&cache, 1), |cache| publish(cache, 2));
        assert!(a.table() != b.table() && finds(&cache, 1) && finds(&cache, 2));
        pool.check();
    });
}

#[test]
fn loom_a_sequence_or_a_request_gets_the_last_room_but_not_both() {
    model(|| {
        let pool = pool(2);
        let cache = cache(&pool, PAGE, None);
        publish(&cache, 1);
        let mut sequence = cache.lookup(&[]);
        let (grown, block) = beside(&pool, || sequence.grow(2), |pool| pool.alloc(PAGE));
        assert_ne!(grown.is_ok(), block.is_ok());
        pool.check();
    });
}

#[test]
fn loom_a_hit_or_a_request_gets_an_idle_block_but_not_both() {
    model(|| {
        let pool = pool(1);
        let cache = cache(&pool, PAGE, None);
        publish(&cache, 1);
        let (hit, block) = beside(&pool, || cache.lookup(&[1, 0]), |pool| pool.alloc(PAGE));
        assert_eq!(hit.is_empty(), block.is_ok());
        pool.check();
    });
}

#[test]
fn loom_a_request_gets_the_pages_of_a_cache_that_is_being_dropped() {
    model(|| {
        let pool = pool(1);
        let cache = cache(&pool, PAGE, None);
        publish(&cache, 1);
        let ((), block) = beside(&pool, || drop(cache), |pool| pool.alloc(PAGE));
        assert!(block.is_ok());
        pool.check();
    });
}

#[test]
fn loom_a_block_that_is_being_packed_can_be_found() {
    model(|| {
        let pool = pool(2);
        let cache = cache(&pool, PAGE / 2, None);
        let [first, _, third, _] = [1, 2, 3, 4].map(|token| publish(&cache, token));
        drop((first, third));
        let (_, block) = beside(&pool, || finds(&cache, 3), |pool| pool.alloc(PAGE));
        assert!(block.is_ok() && finds(&cache, 3));
        pool.check();
    });
}

#[test]
fn loom_a_sequence_and_a_request_both_get_blocks_that_have_to_be_spilled() {
    model(|| {
        let (near, far) = (pool(2), pool(2));
        let lower = cache(&far, PAGE, None);
        let upper = cache(&near, PAGE, Some(&lower));
        drop([1, 2].map(|token| publish(&upper, token)));
        let (sequence, block) = beside(&near, || publish(&upper, 3), |near| near.alloc(PAGE));
        drop((sequence, block.unwrap()));
        assert!(finds(&lower, 1) && finds(&lower, 2));
        near.check();
        far.check();
    });
}

#[test]
fn loom_a_request_in_the_lower_pool_is_served_beside_a_restore() {
    model(|| {
        let (near, far) = (pool(1), pool(1));
        let lower = cache(&far, PAGE, None);
        let upper = cache(&near, PAGE, Some(&lower));
        publish(&lower, 1);
        let (_, block) = beside(&far, || finds(&upper, 1), |far| far.alloc(PAGE));
        assert!(block.is_ok());
        near.check();
        far.check();
    });
}

#[test]
fn loom_caches_that_spill_into_each_others_pools_both_give_way() {
    model(|| {
        let pools = [pool(1), pool(1)];
        let caches = [0, 1].map(|at| {
            let upper = cache(&pools[at], PAGE, Some(&cache(&pools[1 - at], PAGE, None)));
            publish(&upper, 1);
            upper
        });
        let (a, b) = beside(&pools[1], || pools[0].alloc(PAGE), |pool| pool.alloc(PAGE));
        assert!(a.is_ok() && b.is_ok());
        caches.iter().for_each(KvCache::check);
        pools.iter().for_each(Pool::check);
    });
}

#[test]
fn loom_a_name_space_is_cleared_during_a_spill() {
    model(|| {
        let (near, far) = (pool(1), pool(1));
        let lower = cache(&far, PAGE, None);
        let upper = cache(&near, PAGE, Some(&lower));
        publish(&upper, 1);
        let ((), block) = beside(&near, || upper.clear(), |near| near.alloc(PAGE));
        assert!(block.is_ok() && upper.peek(&[1, 0]) == 0);
        near.check();
        far.check();
    });
}
