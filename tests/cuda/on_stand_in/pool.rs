//! What a pool and a shape cache ask of the driver, and how they bear its failures.

use std::collections::BTreeSet;
use std::sync::Arc;

use cudarc::driver::sys::CUresult::{CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN};
use device_arena::{
    Arena, CudaDevice, DType, Device, ErrorKind, Pool, PoolBlock, Shape, ShapeCache, Stream,
};

use crate::conformance::{MIB, contents};
use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

pub fn new_stream(pool: &Pool) -> Stream {
    let context = pool.device().stream().unwrap().as_cuda().unwrap().context();
    Stream::from_cuda(&context.new_stream().unwrap()).unwrap()
}

#[test]
fn reuse_on_one_stream_and_a_cache_hit_make_no_driver_call() {
    let driver = StandIn::start();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let (cache, shape) =
        (ShapeCache::builder(&pool).build(), Shape::new(DType::F32, &[2]).unwrap());
    cache.intern(&shape).unwrap();
    let events = driver.count("cuEventRecord");
    drop(pool.alloc(8 * MIB).unwrap());
    let calls = driver.count("calls");
    let _live =
        (pool.alloc(5 * MIB).unwrap(), pool.alloc(3 * MIB).unwrap(), cache.intern(&shape).unwrap());
    assert_eq!((driver.count("calls"), driver.count("cuEventRecord")), (calls, events));
}

#[test]
fn a_full_gpu_gets_the_pools_free_pages_back_before_a_request_fails() {
    let driver = StandIn::start();
    driver.set("memory", 8 * MIB);
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let mut blocks: Vec<_> = (0..4).map(|_| pool.alloc(2 * MIB).unwrap()).collect();
    blocks.retain(|block| block.offset() % (4 * MIB) != 0);
    let _large = pool.alloc(4 * MIB).unwrap();
    assert_eq!(pool.alloc(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((pool.stats().held_bytes(), driver.count("bytes")), (8 * MIB, 8 * MIB));
}

#[test]
fn a_stream_lives_as_long_as_the_pool_needs_it_and_no_longer() {
    let _driver = StandIn::start();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let stream = new_stream(&pool);
    let (block, alive) = (
        pool.request().stream(&stream).zeros::<u8>(&[8]).unwrap(),
        Arc::downgrade(stream.as_cuda().unwrap()),
    );
    drop(stream);
    assert_eq!(block.to_vec().unwrap(), [0; 8]);
    drop(block);
    pool.trim().unwrap();
    assert_eq!(alive.strong_count(), 0);
}

#[test]
fn another_gpus_stream_is_refused() {
    let _driver = StandIn::start();
    let [pool, other] = [0, 1].map(|gpu| Pool::new(CudaDevice::new(gpu).unwrap()).unwrap());
    assert_eq!(
        pool.request().stream(&new_stream(&other)).alloc(8).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

/// Three streams fill, share and free blocks under a limit. Work that ran out of order would leave
/// a block with another's mark. With `faults`, a driver call fails in one operation of three.
fn churn(seed: u64, faults: bool) {
    const PAGE: usize = 64 << 10;
    let driver = StandIn::start();
    driver.set("granularity", PAGE);
    let device = CudaDevice::new(0).unwrap();
    let kernels = Kernels::load(device.context());
    let pool = Pool::builder(device).limit(MIB).build().unwrap();
    let (streams, mut random) =
        ([(); 3].map(|()| new_stream(&pool)), fastrand::Rng::with_seed(seed));
    let mut live: Vec<(u8, PoolBlock)> = Vec::new();
    for _ in 0..300 {
        let [own, user] = [(); 2].map(|()| &streams[random.usize(..3)]);
        if faults && random.u8(..3) == 0 {
            let function = [
                "cuEventRecord",
                "cuEventQuery",
                "cuEventSynchronize",
                "cuCtxSynchronize",
                "cuMemCreate",
                "cuMemMap",
                "cuMemUnmap",
            ];
            driver.fail(
                random.choice(function),
                random.u64(1..3),
                [CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY][random.usize(..2)],
            );
        }
        let (choice, len) = (random.u8(..20), random.usize(1..200_000));
        let outcome = match choice {
            0 => pool.trim_to(random.usize(..MIB)).map(|()| None),
            1..10 if !live.is_empty() => {
                live.swap_remove(random.usize(..live.len()));
                Ok(None)
            }
            _ => pool.request().stream(own).alloc(len).map(Some),
        };
        let failed = driver.stop_failing();
        let new = outcome.unwrap_or_else(|error| {
            // Only a failed call excuses an error, or a limit that leaves no room.
            let pages = |block: &PoolBlock| {
                block.offset() / PAGE..(block.offset() + block.len()).div_ceil(PAGE)
            };
            let touched: BTreeSet<_> = live.iter().flat_map(|(_, block)| pages(block)).collect();
            let is_full = choice != 0 && touched.len() + len.div_ceil(PAGE) > MIB / PAGE;
            let is_refusal = is_full && error.kind() == ErrorKind::OutOfMemory;
            assert!(failed.is_some() || is_refusal, "seed {seed}: {error}");
            None
        });
        if let Some(mut block) = new {
            let (mark, user) = (random.u8(..), if random.bool() { own } else { user });
            block.use_on(user).unwrap();
            kernels.fill(user.as_cuda().unwrap(), &mut block, mark);
            live.push((mark, block));
        }
        if choice == 19 {
            [own, user]
                .into_iter()
                .chain(&streams)
                .for_each(|stream| stream.synchronize().unwrap());
            assert!(
                live.iter().all(|(mark, block)| contents(block.view()) == vec![*mark; block.len()]),
                "seed {seed}"
            );
        }
        assert!(driver.count("bytes") <= MIB, "seed {seed}");
    }
    drop(live);
    pool.trim().unwrap();
    assert_eq!((pool.stats().held_bytes(), driver.count("bytes")), (0, 0), "seed {seed}");
}

#[test]
fn random_work_on_three_streams_never_runs_out_of_order() {
    (0..30).for_each(|seed| churn(seed, false));
}

#[test]
fn failed_driver_calls_lose_no_block_and_no_page() {
    (0..30).for_each(|seed| churn(seed, true));
}

#[test]
fn a_growable_block_gets_memory_that_waits_on_a_stream() {
    let driver = StandIn::start();
    driver.set("memory", 16 * MIB);
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let mut cache = pool.growable(12 * MIB).unwrap();
    drop(pool.alloc(12 * MIB).unwrap());
    cache.resize(8 * MIB).unwrap();
    assert_eq!(pool.stats().held_bytes(), 8 * MIB);
}

#[test]
fn a_stream_for_each_request_does_not_pile_up() {
    let _driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(64 * MIB).unwrap();
    let pool = Pool::new(device).unwrap();
    let request = |n| {
        let stream = new_stream(&pool);
        match n % 2 {
            0 => drop(pool.request().stream(&stream).alloc(8).unwrap()),
            _ => pool.alloc(8).unwrap().use_on(&stream).unwrap(),
        }
        pool.device().synchronize().unwrap();
        Arc::downgrade(stream.as_cuda().unwrap())
    };
    let streams: Vec<_> = (0..1000).map(request).collect();
    assert!(streams.iter().filter(|stream| stream.strong_count() > 0).count() < 100);
}

#[test]
fn an_allocator_dropped_during_a_capture_does_not_free_its_block_under_queued_work() {
    let _driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let kernels = Kernels::load(device.context());
    let pool = Pool::new(device).unwrap();
    let inside = || pool.alloc(4096).unwrap().into_device().unwrap();
    let (arena, nested, stream) =
        (Arena::new(inside()), Pool::new(inside()).unwrap(), new_stream(&pool));
    let raw = stream.as_cuda().unwrap();
    let mut block = arena.alloc(4096).unwrap();
    block.use_on(&stream).unwrap();
    kernels.fill(raw, &mut block, 7);
    kernels.fill(raw, &mut nested.request().stream(&stream).alloc(4096).unwrap(), 8);
    let mut in_graph = pool.request().stream(&stream).alloc(8).unwrap();
    capture(raw, || (in_graph.zero().unwrap(), drop((arena, nested))));

    let next = [(); 2].map(|()| pool.zeros::<u8>(&[4096]).unwrap());
    pool.device().stream().unwrap().synchronize().unwrap();
    stream.synchronize().unwrap();
    assert!(next.iter().all(|tensor| tensor.to_vec().unwrap() == [0; 4096]));
}

#[test]
fn a_shape_whose_readers_cannot_be_waited_for_is_parked() {
    let driver = StandIn::start();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let cached = ShapeCache::builder(&pool).build().intern(&Shape::new(DType::F32, &[2]).unwrap());
    driver.fail(Some("cuCtxSynchronize"), 1, CUDA_ERROR_UNKNOWN);
    drop(cached);
    assert_eq!(pool.stats().live_blocks(), 1);
    pool.trim().unwrap();
    assert_eq!(pool.stats().live_blocks(), 0);
}

#[test]
fn a_miss_during_capture_evicts_nothing() {
    let _driver = StandIn::start();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let cache = ShapeCache::builder(&pool).bound(1).build();
    let intern = |n| {
        cache.intern(&Shape::new(DType::F32, &[n]).unwrap()).map(drop).map_err(|error| error.kind())
    };
    intern(1).unwrap();
    let mut in_graph = pool.alloc(8).unwrap();
    let (_, results) = capture(pool.device().stream().unwrap().as_cuda().unwrap(), || {
        in_graph.zero().map(|()| [2, 1].map(intern))
    });
    assert_eq!(results, Ok([Err(ErrorKind::Capturing), Ok(())]));
}

#[test]
fn a_trim_runs_no_deleter_under_the_pools_lock() {
    let _driver = StandIn::start();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let (block, mut in_graph) = (pool.alloc(4096).unwrap(), pool.alloc(8).unwrap());
    let (address, stream) =
        (block.data().address().unwrap(), pool.device().stream().unwrap().as_cuda().unwrap());
    drop(pool.alloc(8 * MIB).unwrap());
    // SAFETY: the deleter keeps the block.
    let wrapped = unsafe {
        CudaDevice::builder()
            .stream(stream)
            .wrap_raw_with_deleter(address, 4096, move || drop(block))
    };
    capture(stream, || (in_graph.zero().unwrap(), drop(wrapped)));
    pool.trim().unwrap();
    pool.device().synchronize().unwrap();
    assert_eq!(pool.stats().live_blocks(), 1);
}

#[test]
fn a_steady_decode_makes_no_driver_call() {
    let driver = StandIn::start();
    let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(8 * MIB).build().unwrap();
    let cache = device_arena::KvCache::builder(&pool, 60, 384).zeroed(false).build().unwrap();
    let request = |first: u32| {
        let mut sequence = cache.lookup(&[]);
        (0..100).for_each(|_| sequence.grow(1).unwrap());
        sequence.publish(&Vec::from_iter(first..first + 100)).unwrap();
    };
    (0..10).for_each(request);
    let (calls, evictions) = (driver.count("calls"), cache.stats().evictions());
    request(10);
    assert!(driver.count("calls") == calls && cache.stats().evictions() > evictions);
}
