//! How a pool's freed memory gets from one stream to another.

use cudarc::driver::result::memset_d8_async;
use device_arena::{CudaDevice, ErrorKind, Pool, Stream};

use crate::conformance::{MIB, contents};
use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

/// A pool with a limit of 4 MiB, its own stream and another.
fn open() -> (Pool, Kernels, Stream, Stream) {
    let device = CudaDevice::new(0).unwrap();
    let kernels = Kernels::load(device.context());
    let second = Stream::from_cuda(&device.context().new_stream().unwrap()).unwrap();
    let pool = Pool::builder(device).limit(4 * MIB).build().unwrap();
    let own = pool.device().stream().unwrap().clone();
    (pool, kernels, own, second)
}

#[test]
fn at_the_limit_the_gpu_waits_for_another_stream_and_the_host_does_not() {
    let driver = StandIn::start();
    let (pool, kernels, own, second) = open();
    let waits = || {
        ["cuEventSynchronize", "cuStreamSynchronize", "cuCtxSynchronize"].map(|f| driver.count(f))
    };
    let mut first = pool.request().stream(&second).alloc(4 * MIB).unwrap();
    kernels.fill(second.as_cuda().unwrap(), &mut first, 7);
    drop(first);

    let before = waits();
    let mut next = pool.alloc(4 * MIB).unwrap();
    assert_eq!(waits(), before);
    next.zero().unwrap();
    own.synchronize().unwrap();
    second.synchronize().unwrap();
    assert!(contents(next.view()) == vec![0; 4 * MIB]);
}

#[test]
fn a_warm_idle_pool_serves_requests_during_a_capture() {
    let _driver = StandIn::start();
    // Which stream warms the pool, which is captured, and which asks.
    for roles in 0..8 {
        let (pool, _, own, second) = open();
        let [warming, captured, asking] = [1, 2, 4].map(|bit| [&own, &second][roles / bit % 2]);
        let mut in_graph = pool.request().stream(captured).alloc(8).unwrap();
        drop(pool.request().stream(warming).alloc(3 * MIB).unwrap());
        pool.device().synchronize().unwrap();
        let (_, block) = capture(captured.as_cuda().unwrap(), || {
            in_graph.zero().and_then(|()| pool.request().stream(asking).alloc(3 * MIB))
        });
        // The driver will not say how far a stream has come while it is being captured, so what
        // was freed on that stream serves only that one until the capture ends.
        let is_out_of_reach = warming == captured && asking != captured;
        assert_eq!(block.is_err(), is_out_of_reach, "{roles:03b}: {block:?}");
        drop(block);
        assert!(!is_out_of_reach || pool.request().stream(asking).alloc(3 * MIB).is_ok());
    }
}

#[test]
fn a_free_on_one_stream_takes_one_driver_call() {
    let driver = StandIn::start();
    let (pool, ..) = open();
    drop(pool.alloc(MIB).unwrap());
    let before = driver.count("calls");
    (0..10).for_each(|_| drop(pool.alloc(999).unwrap()));
    assert_eq!(driver.count("calls") - before, 10);
}

#[test]
fn a_fault_in_a_kernel_is_reported_as_what_it_is() {
    let driver = StandIn::start();
    let (pool, kernels, own, second) = open();
    let block = pool.alloc(MIB).unwrap();
    // The memory of a fill goes away under it, which is a fault when the fill runs.
    let stream = own.as_cuda().unwrap();
    stream.context().bind_to_thread().unwrap();
    let gone = stream.alloc_zeros::<u8>(8).unwrap().leak();
    // SAFETY: the stand-in only notes the fault.
    unsafe {
        cudarc::driver::result::free_async(gone, stream.cu_stream()).unwrap();
        memset_d8_async(gone, 0, 8, stream.cu_stream()).unwrap();
    }
    let waited = own.synchronize();
    drop(block);
    assert_eq!(pool.stats().live_blocks(), 0, "the block is not kept for a graph");
    for error in [waited, pool.alloc(4 * MIB).map(drop), pool.trim()].map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::System, "{error}");
        let text = error.to_string();
        assert!(text.contains("ILLEGAL_ADDRESS") && text.contains("restarts"), "{text}");
    }
    // Nothing can be freed in a context that is lost.
    drop((pool, kernels, own, second));
    assert!(driver.misuse().contains("faulted"));
    driver.reset();
    // Nor does the end of a capture elsewhere ask the lost context again.
    let memory = open().0.child().for_graphs().build().unwrap();
    drop(memory.begin_capture().unwrap());
}
