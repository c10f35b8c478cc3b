//! At the limit, free pages move: which driver calls that makes, and which it never does.

use cudarc::driver::CudaContext;
use cudarc::driver::result::memset_d8_async;
use cudarc::driver::sys::CUresult::{CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN};
use device_arena::trace::Step;
use device_arena::{CudaDevice, Device, ErrorKind, KvCache, Pool, PoolBlock, Trace};

use crate::conformance::{MIB, contents};
use crate::pool::new_stream;
use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

const WAITS: [&str; 3] = ["cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize"];

fn waits(driver: &StandIn) -> usize {
    WAITS.iter().map(|function| driver.count(function)).sum()
}

/// Fills a pool of four pages, and frees the first and the third behind a queued fill. Two pages in
/// one piece can then be had only by moving those.
fn with_two_holes(pool: &Pool) -> Vec<PoolBlock> {
    let mut blocks: Vec<_> = (0..4).map(|_| pool.alloc(2 * MIB).unwrap()).collect();
    for block in &mut blocks {
        block.zero().unwrap();
    }
    blocks.retain(|block| block.offset() % (4 * MIB) != 0);
    blocks
}

fn pool_on(device: CudaDevice) -> Pool {
    Pool::builder(device).limit(8 * MIB).build().unwrap()
}

#[test]
fn a_move_creates_no_page_and_waits_for_nothing_and_its_user_follows_the_last() {
    for is_limited in [true, false] {
        let driver = StandIn::start();
        driver.set("memory", 8 * MIB);
        let device = CudaDevice::new(0).unwrap();
        let kernels = Kernels::load(device.context());
        let pool = if is_limited { pool_on(device) } else { Pool::new(device).unwrap() };
        let (_kept, other) = (with_two_holes(&pool), new_stream(&pool));
        let before = (waits(&driver), driver.count("cuMemCreate"));

        let mut block = pool.request().stream(&other).alloc(4 * MIB).unwrap();
        kernels.fill(other.as_cuda().unwrap(), &mut block, 7);
        assert_eq!((waits(&driver), driver.count("cuMemCreate")), before);
        assert_eq!(driver.count("cuMemUnmap"), 0, "queued work still uses the old addresses");

        // Had the streams no order, the earlier zeros would now come last.
        other.synchronize().unwrap();
        pool.device().synchronize().unwrap();
        assert_eq!(contents(block.view()), vec![7; 4 * MIB]);
        assert_eq!((pool.stats().held_bytes(), driver.count("bytes")), (8 * MIB, 8 * MIB));
        drop(block);
        pool.trim().unwrap();
        assert_eq!(driver.count("bytes"), 4 * MIB, "no old address keeps a page");
    }
}

#[test]
fn an_old_address_and_the_new_one_are_one_memory_and_moving_back_makes_no_call() {
    let driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let (first, second) = (0..2 * MIB, 4 * MIB..6 * MIB);
    let (from, to) = (std::slice::from_ref(&first), std::slice::from_ref(&second));
    let mut bytes = [0; 9];
    device.commit(first.clone()).unwrap();
    // SAFETY: all work is on one stream, and the copy has waited for it before the second move.
    unsafe {
        device.write(0, &[5; 9], None).unwrap();
        device.write_zeros(0, 4, None).unwrap();
        assert!(device.move_pages(from, to).unwrap());
        device.read(second.start, &mut bytes, None).unwrap();
        let calls = driver.count("calls");
        assert!(device.move_pages(to, from).unwrap());
        assert_eq!(driver.count("calls"), calls);
    }
    assert_eq!((bytes, device.size()), ([0, 0, 0, 0, 5, 5, 5, 5, 5], 2 * MIB));
}

#[test]
fn a_block_that_grows_back_where_work_is_queued_waits_for_that_work_alone() {
    let driver = StandIn::start();
    let pool = pool_on(CudaDevice::new(0).unwrap());
    let mut block = pool.growable(8 * MIB).unwrap();
    for _ in 0..3 {
        block.resize(8 * MIB).and_then(|()| block.zero()).and_then(|()| block.resize(0)).unwrap();
        pool.alloc(8 * MIB).unwrap().zero().unwrap();
    }
    assert_eq!((driver.count("cuCtxSynchronize"), driver.count("cuMemCreate")), (0, 4));
}

#[test]
fn a_request_that_fits_the_limit_is_served_during_a_capture() {
    let _driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let kernels = Kernels::load(device.context());
    let pool = pool_on(device);
    let (_kept, stream) = (with_two_holes(&pool), new_stream(&pool));
    let raw = stream.as_cuda().unwrap();
    let (graph, block) = capture(raw, || {
        let mut block = pool.request().stream(&stream).alloc(4 * MIB).unwrap();
        kernels.fill(raw, &mut block, 7);
        block
    });
    graph.launch().unwrap();
    pool.device().synchronize().unwrap();
    assert_eq!(contents(block.view()), vec![7; 4 * MIB]);
}

#[test]
fn peers_reach_pages_that_have_moved_and_moved_back() {
    let _driver = StandIn::start();
    let other = CudaContext::new(1).unwrap().new_stream().unwrap();
    let pool = pool_on(CudaDevice::new(0).unwrap());
    let _kept = with_two_holes(&pool);
    let mut growable = pool.growable(4 * MIB).unwrap();
    growable.resize(4 * MIB).and_then(|()| growable.resize(0)).unwrap();
    let block = pool.alloc(4 * MIB).unwrap();
    pool.allow_peer(1).unwrap();
    let fill = |block: device_arena::BlockView<'_>, value| {
        pool.device().synchronize().unwrap();
        let address = block.data().address().unwrap();
        // SAFETY: the bytes are the block's.
        unsafe { memset_d8_async(address, value, 4 * MIB, other.cu_stream()) }.unwrap();
        pool.device().synchronize().unwrap();
        assert_eq!(contents(block), vec![value; 4 * MIB]);
    };
    fill(block.view(), 7);
    drop(block);
    growable.resize(4 * MIB).unwrap();
    fill(growable.view(), 8);
}

#[test]
fn memory_that_may_have_been_exported_is_returned_and_not_moved() {
    for builder in [CudaDevice::builder().exportable(true), CudaDevice::builder().rdma(true)] {
        let driver = StandIn::start();
        let pool = pool_on(builder.build().unwrap());
        let _blocks = (with_two_holes(&pool), pool.alloc(4 * MIB).unwrap());
        assert_eq!((driver.count("cuMemCreate"), driver.count("peak bytes")), (6, 8 * MIB));
    }
}

#[test]
fn each_call_of_a_move_can_fail_and_leaves_every_page_counted() {
    let driver = StandIn::start();
    for code in [CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY] {
        for nth in 1.. {
            driver.reset();
            let pool = pool_on(CudaDevice::new(0).unwrap());
            let (kept, other) = (with_two_holes(&pool), new_stream(&pool));
            // The second request has to unmap addresses that the first has left.
            drop(pool.alloc(4 * MIB).unwrap());
            let mut growable = pool.request().stream(&other).growable(2 * MIB).unwrap();
            pool.device().synchronize().unwrap();
            driver.fail(None, nth, code);
            let outcome = growable.resize(2 * MIB);
            let failed = driver.stop_failing();

            assert_eq!(pool.stats().held_bytes(), driver.count("bytes"), "{failed:?}");
            assert!(driver.count("peak bytes") <= 8 * MIB, "{failed:?}");
            pool.check();
            growable.resize(2 * MIB).and_then(|()| growable.zero()).unwrap();
            pool.alloc(2 * MIB).unwrap().zero().unwrap();
            assert!(kept.iter().all(|block| contents(block.view()) == vec![0; 2 * MIB]));
            drop((kept, growable));
            pool.trim().unwrap();
            assert_eq!((driver.count("bytes"), driver.misuse()), (0, String::new()), "{failed:?}");
            if failed.is_none() {
                assert!(outcome.is_ok() && driver.count("cuMemMap") > 6);
                break;
            }
        }
    }
}

#[test]
fn steady_serving_at_a_tight_limit_creates_no_page_and_never_waits() {
    for name in ["pass-bert-base", "pass-resnet50", "pass-distilbert-train"] {
        let path = format!("{}/benches/traces/{name}.csv", env!("CARGO_MANIFEST_DIR"));
        let (driver, trace) = (StandIn::start(), Trace::load(path).unwrap());
        let limit = trace.live_peak() * 8 * 105 / 100;
        let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(limit).build().unwrap();
        let pass = || {
            let mut live: Vec<_> = trace.blocks().iter().map(|_| None).collect();
            for step in trace.steps() {
                match step {
                    Step::Alloc(at) => {
                        live[at] = Some(pool.alloc(trace.blocks()[at].size() * 8).unwrap());
                    }
                    Step::Free(at) => live[at] = None,
                }
            }
            (waits(&driver), driver.count("cuMemCreate"))
        };
        let first = pass();
        assert_eq!([pass(), pass()], [first; 2], "{name}");
        assert!(driver.count("cuMemMap") > first.1 && driver.count("peak bytes") <= limit);
    }
}

#[test]
fn a_guest_in_a_page_that_a_cache_gave_up_follows_the_caches_work() {
    let _driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let kernels = Kernels::load(device.context());
    let pool = Pool::builder(device).limit(2 * MIB).build().unwrap();
    let cache = KvCache::builder(&pool, 1, 2 * MIB / 16).build().unwrap();
    let mut sequence = cache.lookup(&[1; 16]);
    sequence.grow(16).unwrap();
    sequence.block_mut(0, 0).unwrap().zero().unwrap();
    sequence.publish(&[1; 16]).unwrap();
    drop(sequence);

    let [first, second] = [(); 2].map(|()| new_stream(&pool));
    let _host = pool.request().stream(&first).alloc(256).unwrap();
    let mut guest = pool.request().stream(&second).alloc(256).unwrap();
    kernels.fill(second.as_cuda().unwrap(), &mut guest, 7);
    second.synchronize().unwrap();
    pool.device().synchronize().unwrap();
    assert_eq!(contents(guest.view()), [7; 256]);
}

#[test]
fn a_full_gpu_refuses_scattered_blocks_of_which_it_has_room_for_some() {
    let driver = StandIn::start();
    driver.set("memory", 16 * MIB);
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let cache = KvCache::builder(&pool, 1, 2 * MIB / 16).build().unwrap();
    let one_block = |_| {
        let mut sequence = cache.lookup(&[]);
        sequence.grow(16).map(|()| sequence).unwrap()
    };
    let mut sequences: Vec<_> = (0..6).map(one_block).collect();
    sequences.retain(|sequence| sequence.table()[0] % 2 == 0);
    pool.trim().unwrap();
    let _rest = pool.alloc(14 * MIB - pool.stats().held_bytes()).unwrap();
    assert_eq!(cache.lookup(&[]).grow(32).unwrap_err().kind(), ErrorKind::OutOfMemory);
    cache.lookup(&[]).grow(16).unwrap();
}
