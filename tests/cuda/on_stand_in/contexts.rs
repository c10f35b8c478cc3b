//! Finding GPUs, and living with the application's contexts, threads and processes.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::result::ctx::get_current;
use device_arena::interop::Staging;
use device_arena::{Arena, CudaDevice, Device, DeviceKind, ErrorKind, Stream};

use crate::conformance::MIB;
use crate::support::StandIn;
use crate::support::kernels::capture;

#[test]
fn every_listed_device_opens() {
    let driver = StandIn::start();
    let mut devices = device_arena::device::available();
    devices.retain(|(id, _)| id.kind() == DeviceKind::Cuda);
    assert_eq!(driver.count("cuDevicePrimaryCtxRetain"), 0);
    assert_eq!((devices.len(), &*devices[0].1), (2, "CUDA stand-in, 16.0 GiB"));
    for (id, _) in devices {
        assert_eq!(device_arena::open(&id.to_string()).unwrap().id(), id);
    }
}

#[test]
fn a_missing_gpu_is_unavailable() {
    let driver = StandIn::start();
    for (gpus, name, cause) in [
        (2, "cuda:2", "no such GPU"),
        (2, "cuda:4294967296", "no such GPU"),
        (0, "cuda:0", "finds no GPU"),
    ] {
        driver.set("gpus", gpus);
        let error = device_arena::open(name).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn the_toolkits_stub_is_named_with_its_remedy() {
    let driver = StandIn::start();
    driver.set("stub", 1);
    let error = CudaDevice::new(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("`stubs` folder"), "{error}");
}

#[test]
fn the_threads_current_context_is_left_as_it_was() {
    let _driver = StandIn::start();
    let work = || {
        let before = get_current().unwrap();
        let check = || assert_eq!(get_current().unwrap(), before);
        let mut arena = Arena::new(CudaDevice::new(0).unwrap());
        let mut staging = Staging::new(crate::support::pinned(8).unwrap()).unwrap();
        check();
        let x = arena.zeros::<u8>(&[8]).unwrap();
        x.to_vec().unwrap();
        staging.download(0, &x.block().unwrap()).unwrap();
        arena.reset();
        arena.trim().unwrap();
        check();
        let stream = arena.device().stream().cloned();
        drop((arena, staging));
        check();
        drop(stream);
        check();
    };
    let _other = CudaContext::new(1).unwrap();
    work();
    std::thread::spawn(work).join().unwrap();
}

#[test]
fn a_device_gives_back_the_context_and_stream_that_it_was_given() {
    let _driver = StandIn::start();
    let context = CudaContext::new(1).unwrap();
    let stream = context.new_stream().unwrap();
    let device = CudaDevice::builder().context(&context).build().unwrap();
    assert!(Arc::ptr_eq(device.context(), &context) && *device.cuda_stream() != stream);
    let device = CudaDevice::builder().stream(&stream).build().unwrap();
    assert!(Arc::ptr_eq(device.stream().unwrap().as_cuda().unwrap(), &stream));
    assert_eq!(device.stream(), Some(&Stream::from_cuda(&stream).unwrap()));
    assert_eq!(device.id().to_string(), "cuda:1");
}

#[test]
fn the_per_thread_stream_is_refused_as_a_devices_own() {
    let _driver = StandIn::start();
    let stream = CudaContext::new(0).unwrap().per_thread_stream();
    let error = CudaDevice::builder().stream(&stream).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn two_gpus_keep_their_memory_and_streams_apart() {
    let _driver = StandIn::start();
    let [one, other] = [0, 1].map(|index| Arena::new(CudaDevice::new(index).unwrap()));
    let (mut x, mut y) = (one.zeros::<u8>(&[2]).unwrap(), other.zeros::<u8>(&[2]).unwrap());
    y.copy_from_host(&[1, 2]).unwrap();
    assert_eq!(x.copy_from(&y).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(x.use_on(y.stream().unwrap()).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!((x.to_vec().unwrap(), y.to_vec().unwrap()), (vec![0, 0], vec![1, 2]));
    capture(other.device().cuda_stream(), || one.device().synchronize().unwrap());
}

#[test]
fn threads_share_one_device() {
    let driver = StandIn::start();
    let device = &CudaDevice::new(0).unwrap();
    std::thread::scope(|threads| {
        for start in [0, 4 * MIB, 8 * MIB] {
            threads.spawn(move || {
                for _ in 0..20 {
                    device.commit(start..start + 4 * MIB).unwrap();
                    // SAFETY: the range is held, and this thread's alone.
                    unsafe {
                        device.write_zeros(start, 99, None).unwrap();
                        device.release(start..start + 4 * MIB).unwrap();
                    }
                }
            });
        }
    });
    assert_eq!(driver.count("bytes"), 0);
}

#[test]
fn threads_that_commit_the_same_pages_take_them_once() {
    let driver = StandIn::start();
    let device = &CudaDevice::new(0).unwrap();
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| (1..=200).for_each(|n| device.commit(0..n * 2 * MIB).unwrap()));
        }
    });
    assert_eq!((device.size(), driver.count("cuMemCreate")), (400 * MIB, 200));
}

#[test]
fn a_forked_child_is_told_why_cuda_fails() {
    let _driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(1).unwrap();
    // SAFETY: the other tests wait for the stand-in, so no lock that the child needs is held.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let results = [device.reserve(9 * MIB), device.zero(0, 1), CudaDevice::new(0).map(drop)];
        drop(device);
        let told = results.iter().all(|result| {
            result.as_ref().is_err_and(|error| {
                error.kind() == ErrorKind::Unavailable && error.to_string().contains("forked")
            })
        });
        // SAFETY: the child must not return into the test harness.
        unsafe { libc::_exit(i32::from(!told)) };
    }
    let mut status = -1;
    // SAFETY: this writes one integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    device.reserve(9 * MIB).unwrap();
}
