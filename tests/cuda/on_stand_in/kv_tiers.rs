//! What a KV cache's lower tier costs in driver calls, and what their failure loses.

use cudarc::driver::sys::CUresult;
use device_arena::{CudaDevice, Device, KvCache, Pool};

use crate::conformance::{MIB, contents};
use crate::support::{StandIn, pinned};

/// A cache of so many blocks on GPU 0, over a lower tier on `far`.
fn open(blocks: usize, far: impl Device + 'static) -> KvCache {
    let builder = |pool| KvCache::builder(&pool, 2, 64);
    let lower = builder(Pool::new(far).unwrap()).build().unwrap();
    let near = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    builder(near).max_blocks(blocks).spill_to(&lower).build().unwrap()
}

/// Publishes so many blocks whose tokens and last plane are all `mark`.
fn publish(cache: &KvCache, mark: u8, blocks: usize) {
    let mut sequence = cache.lookup(&[]);
    sequence.grow(16 * blocks).unwrap();
    for index in 0..blocks {
        sequence.block_mut(1, index).unwrap().copy_from_host(&[mark; 1024]).unwrap();
    }
    sequence.publish(&vec![mark.into(); 16 * blocks]).unwrap();
}

/// The blocks that are found of those, once they are checked.
fn found(cache: &KvCache, mark: u8) -> usize {
    let sequence = cache.lookup(&[mark.into(); 10_000]);
    let right = |&index: &usize| contents(sequence.block(1, index).unwrap()) == [mark; 1024];
    assert!((0..sequence.table().len()).all(|index| right(&index)));
    sequence.table().len()
}

#[test]
fn neighbours_take_one_copy_and_a_batch_one_wait() {
    let driver = StandIn::start();
    let cache = open(200, pinned(4 * MIB).unwrap());
    let calls = || {
        ["cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2", "cuStreamSynchronize"]
            .map(|it| driver.count(it))
    };
    publish(&cache, 1, 200);
    let [down, up, waits] = calls();

    let mut decoding = cache.lookup(&[]);
    (0..25 * 16).for_each(|_| decoding.grow(1).unwrap());
    assert_eq!((cache.stats().evictions(), calls()), (25, [down + 1, up, waits + 1]));
    drop(decoding);
    assert_eq!(cache.lookup(&[1; 10_000]).len(), 200 * 16);
    assert_eq!(calls(), [down + 1, up + 1, waits + 2]);
}

#[test]
fn a_lower_tier_may_be_on_another_gpu() {
    let _driver = StandIn::start();
    let cache = open(4, CudaDevice::new(1).unwrap());
    (1..=3).for_each(|mark| publish(&cache, mark, 4));
    assert_eq!([1, 2, 3].map(|mark| found(&cache, mark)), [4; 3]);
}

#[test]
fn a_failed_copy_loses_only_what_is_cached() {
    let driver = StandIn::start();
    for nth in 1.. {
        let cache = open(6, pinned(MIB).unwrap());
        publish(&cache, 1, 4);
        publish(&cache, 2, 2);
        publish(&cache, 3, 2);
        publish(&cache, 2, 4);
        driver.fail(None, nth, CUresult::CUDA_ERROR_UNKNOWN);
        let len = cache.lookup(&[1; 100]).len();
        let failed = driver.stop_failing();
        assert_eq!((driver.count("queued"), cache.stats().live_blocks()), (0, 0), "{failed:?}");
        let left = [1, 2, 3].map(|mark| found(&cache, mark));
        cache.check();
        if failed.is_none() {
            return assert_eq!((len, left, nth > 5), (64, [4, 4, 2], true));
        }
    }
}
