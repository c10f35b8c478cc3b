//! A pool's reuse of memory between streams, and around graphs.

use device_arena::{Arena, CudaDevice, Pool, Stream};

use crate::conformance::{MIB, contents};
use crate::support::kernels::{Kernels, capture};
use crate::{driver, second_stream};

/// A pool, its own stream and another.
fn open(limit: usize) -> (Pool, Kernels, Stream, Stream) {
    let device = CudaDevice::new(0).unwrap();
    let (kernels, second) = (Kernels::load(device.context()), second_stream(&device));
    let pool = Pool::builder(device).limit(limit).build().unwrap();
    let own = pool.device().stream().unwrap().clone();
    (pool, kernels, own, second)
}

#[test]
fn freed_memory_serves_its_own_stream_at_once_and_another_only_later() {
    let _driver = driver();
    let (pool, kernels, own, second) = open(64 * MIB);
    let mut block = pool.alloc(2 * MIB).unwrap();
    let offset = block.offset();
    kernels.fill(own.as_cuda().unwrap(), &mut block, 7);
    drop(block);
    assert_eq!(pool.alloc(2 * MIB).unwrap().offset(), offset);

    let other = pool.request().stream(&second).zeros::<u8>(&[2 * MIB]).unwrap();
    second.synchronize().unwrap();
    own.synchronize().unwrap();
    assert!(other.to_vec().unwrap() == vec![0; 2 * MIB]);
    // Now that the device has passed the free, the memory is reused rather than the pool grown.
    let _later = pool.request().stream(&second).alloc(2 * MIB).unwrap();
    assert_eq!(pool.stats().held_bytes(), 4 * MIB);
}

#[test]
fn a_block_that_another_stream_still_reads_is_not_reused() {
    let _driver = driver();
    let (pool, kernels, own, second) = open(64 * MIB);
    let (mut source, mut target) =
        (pool.alloc(999).unwrap(), pool.request().stream(&second).alloc(999).unwrap());
    source.copy_from_host(&[5; 999]).unwrap();
    source.use_on(&second).unwrap();
    kernels.copy(second.as_cuda().unwrap(), &mut target, &source);
    drop(source);
    let _next = pool.zeros::<u8>(&[999]).unwrap();
    own.synchronize().unwrap();
    assert_eq!(contents(target.view()), [5; 999]);
}

#[test]
fn at_the_limit_the_pool_waits_for_another_stream_and_then_succeeds() {
    let _driver = driver();
    let (pool, kernels, own, second) = open(4 * MIB);
    for shared in [false, true] {
        let mut block =
            pool.request().stream(if shared { &own } else { &second }).alloc(4 * MIB).unwrap();
        block.use_on(&second).unwrap();
        kernels.fill(second.as_cuda().unwrap(), &mut block, 7);
        drop(block);
        let next = pool.zeros::<u8>(&[4 * MIB]).unwrap();
        own.synchronize().unwrap();
        second.synchronize().unwrap();
        assert!(next.to_vec().unwrap() == vec![0; 4 * MIB]);
    }
}

#[test]
fn an_arena_over_a_block_comes_after_its_work_and_leaves_its_own_pending() {
    let _driver = driver();
    let (pool, kernels, own, second) = open(2 * MIB);
    let mut block = pool.alloc(2 * MIB).unwrap();
    block.use_on(&second).unwrap();
    kernels.fill(second.as_cuda().unwrap(), &mut block, 7);
    let arena = Arena::new(block.into_device().unwrap());
    let zeros = arena.zeros::<u8>(&[999]).unwrap();
    own.synchronize().unwrap();
    second.synchronize().unwrap();
    assert_eq!(zeros.to_vec().unwrap(), [0; 999]);

    let third = Stream::from_cuda(&own.as_cuda().unwrap().context().new_stream().unwrap()).unwrap();
    let mut scratch = arena.alloc(999).unwrap();
    scratch.use_on(&third).unwrap();
    kernels.fill(third.as_cuda().unwrap(), &mut scratch, 8);
    drop(arena);
    let next = pool.zeros::<u8>(&[4096]).unwrap();
    own.synchronize().unwrap();
    third.synchronize().unwrap();
    assert_eq!(next.to_vec().unwrap(), [0; 4096]);
}

#[test]
fn a_block_freed_during_capture_is_kept_as_long_as_the_graphs_pool() {
    let _driver = driver();
    let (pool, kernels, own, _) = open(64 * MIB);
    let (stream, mut result) = (own.as_cuda().unwrap(), pool.alloc(999).unwrap());
    drop(pool.alloc(MIB).unwrap());
    let kept = pool.child().for_graphs().build().unwrap();
    let guard = kept.begin_capture().unwrap();
    let (graph, ()) = capture(stream, || {
        let mut scratch = pool.alloc(999).unwrap();
        kernels.fill(stream, &mut scratch, 7);
        result.copy_from(&scratch).unwrap();
    });

    drop(guard);
    pool.trim().unwrap();
    let bystander = pool.zeros::<u8>(&[999]).unwrap();
    graph.launch().unwrap();
    assert_eq!(
        (contents(result.view()), bystander.to_vec().unwrap()),
        (vec![7; 999], vec![0; 999])
    );
    assert_eq!(pool.stats().live_blocks(), 3);
    drop(kept);
    assert_eq!(pool.stats().live_blocks(), 2);
}

#[test]
fn a_growable_block_maps_pages_as_it_grows_and_keeps_its_bytes() {
    let _driver = driver();
    let (pool, kernels, own, _) = open(64 * MIB);
    let page = pool.device().page_size().unwrap().get();
    let mut cache = pool.growable(1 << 30).unwrap();
    cache.resize(999).unwrap();
    kernels.fill(own.as_cuda().unwrap(), &mut cache, 3);
    cache.resize(2 * page + 1).unwrap();
    cache.view_mut().narrow(999..2 * page + 1).unwrap().zero().unwrap();
    assert_eq!(pool.stats().held_bytes(), 3 * page);
    cache.resize(999).unwrap();
    pool.trim().unwrap();
    assert_eq!((pool.stats().held_bytes(), contents(cache.view())), (page, vec![3; 999]));
}
