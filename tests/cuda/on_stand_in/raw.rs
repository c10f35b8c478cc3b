//! Blocks and streams that an engine keeps as raw pointers and handles.

use cudarc::driver::result::stream::{self, StreamKind};
use device_arena::{CudaDevice, ErrorKind, Pool, Stream};

use crate::conformance::{MIB, contents};
use crate::pool::new_stream;
use crate::support::StandIn;
use crate::support::kernels::Kernels;

#[test]
fn a_raw_block_of_either_kind_waits_for_a_recorded_stream() {
    for growable in [false, true] {
        let _driver = StandIn::start();
        let device = CudaDevice::new(0).unwrap();
        let kernels = Kernels::load(device.context());
        let pool = Pool::builder(device).limit(2 * MIB).build().unwrap();
        let second = new_stream(&pool);
        let pointer = if growable {
            let mut block = pool.growable(2 * MIB).unwrap();
            block.resize(4).unwrap();
            kernels.fill(second.as_cuda().unwrap(), &mut block.view_mut(), 7);
            pool.block_into_raw(block).unwrap()
        } else {
            let mut block = pool.alloc(2 * MIB).unwrap();
            kernels.fill(second.as_cuda().unwrap(), &mut block.view_mut(), 7);
            pool.block_into_raw(block).unwrap()
        };
        // SAFETY: only the queued kernel uses the bytes.
        unsafe {
            let address = pool.with_raw(pointer, |block| block.data().address()).unwrap();
            assert_eq!(address, Some(pointer.addr().get() as u64));
            pool.with_raw(pointer, |block| block.record_stream(&second)).unwrap().unwrap();
            pool.free_raw(pointer).unwrap();
        }
        let next = pool.request().zeroed(true).alloc(4).unwrap();
        next.stream().unwrap().synchronize().unwrap();
        second.synchronize().unwrap();
        assert_eq!(contents(next.view()), [0; 4]);
    }
}

#[cfg(feature = "allocator-api2")]
#[test]
fn a_collection_gets_no_gpu_memory() {
    let _driver = StandIn::start();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    assert!(allocator_api2::vec::Vec::<u8, _>::new_in(pool).try_reserve(1).is_err());
}

#[test]
fn each_handle_names_one_stream() {
    let _driver = StandIn::start();
    let legacy = Stream::legacy_cuda(0).unwrap();
    let context = legacy.as_cuda().unwrap().context();
    let own = Stream::per_thread_cuda(context);
    let others = std::thread::scope(|it| it.spawn(|| Stream::per_thread_cuda(context)).join());
    assert!(own == Stream::per_thread_cuda(context) && own != others.unwrap() && own != legacy);
    let per_thread = context.per_thread_stream().cu_stream().cast();
    // SAFETY: the default streams are never destroyed.
    unsafe {
        assert_eq!(Stream::from_raw_cuda(context, std::ptr::null_mut()).unwrap(), legacy);
        assert_eq!(Stream::from_raw_cuda(context, per_thread).unwrap(), own);
        assert_eq!(Stream::transient_cuda(context, per_thread).unwrap(), own);
    }
    assert_eq!(Stream::legacy_cuda(99).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn a_transient_stream_can_be_destroyed_once_its_blocks_are_freed() {
    let _driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let (context, kernels) = (device.context().clone(), Kernels::load(device.context()));
    let pool = Pool::builder(device).limit(2 * MIB).build().unwrap();
    context.bind_to_thread().unwrap();
    let handle = stream::create(StreamKind::NonBlocking).unwrap();
    // SAFETY: the stream is of this context, and outlives its block.
    unsafe {
        let transient = Stream::transient_cuda(&context, handle.cast()).unwrap();
        let mut block = pool.request().stream(&transient).alloc(2 * MIB).unwrap();
        kernels.fill(transient.as_cuda().unwrap(), &mut block.view_mut(), 7);
        drop(block);
        stream::destroy(handle).unwrap();
    }
    let next = pool.request().zeroed(true).alloc(4).unwrap();
    pool.device().synchronize().unwrap();
    assert_eq!(contents(next.view()), [0; 4]);
}

#[test]
fn nothing_waits_for_the_gpu_until_a_capture_is_dropped() {
    let _driver = StandIn::start();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    drop(pool.alloc(MIB).unwrap());
    assert_eq!(pool.begin_capture().unwrap_err().kind(), ErrorKind::InvalidInput);
    let capture = pool.child().for_graphs().build().unwrap().begin_capture().unwrap();
    assert_eq!(pool.trim().unwrap_err().kind(), ErrorKind::Capturing);
    drop(capture);
    pool.trim().unwrap();
}
