//! What safe code can and cannot pass to cudarc's copies.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DevicePtr, DeviceSlice};
use device_arena::{Arena, CpuDevice, CudaDevice, ErrorKind, Pool, Stream};

use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

#[test]
fn host_strided_and_foreign_memory_make_no_operand() {
    let _driver = StandIn::start();
    let gpu = Arena::new(CudaDevice::new(0).unwrap());
    let stream = gpu.device().cuda_stream();
    let cpu = Arena::new(CpuDevice::new().unwrap());
    let pinned = Arena::new(crate::support::pinned(256).unwrap());
    let foreign = Arena::new(CudaDevice::new(1).unwrap());
    let x = gpu.empty::<f32>(&[2, 2]).unwrap();
    for result in [
        cpu.alloc(8).unwrap().cuda_operand(stream).map(drop),
        pinned.alloc(8).unwrap().cuda_operand_mut(stream).map(drop),
        foreign.alloc(8).unwrap().cuda_operand(stream).map(drop),
        x.view().narrow(1, 0..1).unwrap().cuda_operand(stream).map(drop),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(x.cuda_operand(stream).unwrap().len(), 4);
}

#[test]
fn an_operand_for_the_per_thread_stream_follows_its_thread() {
    let _driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let default = device.context().per_thread_stream();
    let (pool, own) = (Pool::new(device).unwrap(), Stream::from_cuda(&default).unwrap());
    let mut x = pool.request().stream(&own).empty::<u8>(&[2]).unwrap();
    let mut operand = x.cuda_operand_mut(&default).unwrap();
    default.memcpy_htod(&[1, 1], &mut operand).unwrap();
    std::thread::scope(|it| _ = it.spawn(|| default.memcpy_htod(&[2, 2], &mut operand).unwrap()));
    drop(operand);
    assert_eq!(x.to_vec().unwrap(), [2, 2]);
}

#[test]
fn an_operand_for_a_second_stream_is_ordered_without_the_host_waiting() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let second = arena.device().context().new_stream().unwrap();
    let mut x = arena.zeros::<u8>(&[2]).unwrap();
    second.memcpy_htod(&[1, 2], &mut x.cuda_operand_mut(&second).unwrap()).unwrap();
    assert_eq!(driver.count("cuStreamSynchronize"), 0);
    assert_eq!(x.to_vec().unwrap(), [1, 2]);
}

#[test]
fn an_operand_given_to_a_stream_that_it_was_not_made_for_is_still_ordered() {
    let _driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (own, second) =
        (arena.device().cuda_stream(), arena.device().context().new_stream().unwrap());
    let mut x = arena.zeros::<u8>(&[2]).unwrap();
    second.memcpy_htod(&[1, 2], &mut x.cuda_operand_mut(own).unwrap()).unwrap();
    assert_eq!(x.to_vec().unwrap(), [1, 2]);
}

#[test]
fn an_operand_given_to_another_context_is_an_error_and_is_not_touched() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let foreign = CudaContext::new(1).unwrap().default_stream();
    let mut target = foreign.alloc_zeros::<u8>(2).unwrap();
    let mut x = arena.zeros::<u8>(&[2]).unwrap();
    let mut operand = x.cuda_operand_mut(arena.device().cuda_stream()).unwrap();
    assert!(foreign.memcpy_htod(&[1, 2], &mut operand).is_err());
    assert!(foreign.context().check_err().is_err());
    assert!(foreign.memcpy_dtod(&operand, &mut target).is_err());
    assert_eq!(driver.count("cuMemcpyPeerAsync"), 0);
    assert_eq!(x.to_vec().unwrap(), [0, 0]);
    assert_eq!(driver.misuse(), "cuMemcpyHtoDAsync_v2 was refused with code 1");
    foreign.context().bind_to_thread().unwrap();
}

#[test]
fn an_operand_made_before_a_capture_serves_inside_it() {
    let _driver = StandIn::start();
    let [weights, arena] = [0, 0].map(|index| Arena::new(CudaDevice::new(index).unwrap()));
    let stream = arena.device().cuda_stream();
    let (mut weight, mut x) = (weights.alloc(2).unwrap(), arena.empty::<u8>(&[2]).unwrap());
    Kernels::load(stream.context()).fill(weights.device().cuda_stream(), &mut weight, 3);
    let weight = weight.cuda_operand(stream).unwrap();
    let copy = || stream.memcpy_dtod(&weight, &mut x.cuda_operand_mut(stream).unwrap()).unwrap();
    capture(stream, copy).0.launch().unwrap();
    assert_eq!(x.to_vec().unwrap(), [3, 3]);
}

/// cuBLAS's wrappers take the address as this does, and ask the context for no error.
#[test]
fn an_operand_refused_to_a_library_fails_the_streams_next_call() {
    let _driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let own = arena.device().cuda_stream();
    let second = arena.device().context().new_stream().unwrap();
    let foreign = CudaContext::new(1).unwrap().default_stream();
    let x = arena.zeros::<u8>(&[2]).unwrap();
    let operand = x.cuda_operand(own).unwrap();

    assert_eq!(operand.device_ptr(&foreign).0, 0);
    assert_eq!(foreign.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_INVALID_CONTEXT);

    capture(own, || {
        assert_eq!(operand.device_ptr(&second).0, 0);
        let error = second.synchronize().unwrap_err();
        assert_eq!(error.0, CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    });
}
