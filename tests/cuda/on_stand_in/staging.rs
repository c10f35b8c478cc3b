//! Host memory under a copy in flight.

use std::sync::atomic::{AtomicPtr, Ordering};

use device_arena::interop::Staging;
use device_arena::{Arena, CpuDevice, CudaDevice, Device, ErrorKind, PinnedDevice, Pool};

use crate::conformance::contents;
use crate::support::StandIn;

fn staging(bytes: &[u8]) -> Staging<PinnedDevice> {
    let mut device = crate::support::pinned(bytes.len()).unwrap();
    device.copy_from_host(0, bytes).unwrap();
    Staging::new(device).unwrap()
}

#[test]
fn the_host_waits_only_when_it_asks_for_the_bytes() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (mut staging, mut block) = (staging(b"ab.."), arena.alloc(2).unwrap());
    assert!(staging.is_done().unwrap());
    staging.upload(0, &mut block).unwrap();
    staging.download(2, &block).unwrap();
    assert_eq!((staging.is_done().unwrap(), driver.count("queued")), (false, 2));
    assert_eq!(staging.wait().unwrap(), b"abab");
    assert!(staging.is_done().unwrap());
}

#[test]
fn one_buffer_carries_bytes_from_one_gpu_to_another() {
    let _driver = StandIn::start();
    let [one, other] = [0, 1].map(|index| Arena::new(CudaDevice::new(index).unwrap()));
    let (mut source, mut target) = (one.alloc(2).unwrap(), other.alloc(2).unwrap());
    source.copy_from_host(b"ab").unwrap();
    let mut staging = staging(b"..");
    staging.download(0, &source).unwrap();
    staging.upload(0, &mut target).unwrap();
    assert_eq!(contents(target.view()), b"ab");
}

#[test]
fn a_pool_block_is_not_reused_under_a_dropped_copy() {
    let _driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let pool = Pool::new(crate::support::pinned(256).unwrap()).unwrap();
    let (mut staging, mut block) =
        (Staging::new(pool.alloc(2).unwrap()).unwrap(), arena.alloc(2).unwrap());
    staging.wait().unwrap().copy_from_slice(b"ab");
    staging.upload(0, &mut block).unwrap();
    drop(staging);
    pool.zeros::<u8>(&[2]).unwrap();
    assert_eq!(contents(block.view()), b"ab");
}

#[test]
fn a_forgotten_copy_keeps_its_buffer() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (mut staging, mut block) = (staging(b"ab"), arena.alloc(2).unwrap());
    staging.upload(0, &mut block).unwrap();
    // Never dropped, as with `mem::forget`, but the leak sanitizer can still reach it.
    static FORGOTTEN: AtomicPtr<Staging<PinnedDevice>> = AtomicPtr::new(std::ptr::null_mut());
    std::hint::black_box(&FORGOTTEN).store(Box::into_raw(Box::new(staging)), Ordering::Relaxed);
    assert_eq!(contents(block.view()), b"ab");
    drop(arena);
    assert!(driver.leaks().contains("pinned allocations: 1") && driver.misuse().is_empty());
    driver.reset();
}

#[test]
fn wrong_memory_and_short_buffers_are_refused() {
    let _driver = StandIn::start();
    let (gpu, cpu) = (Pool::new(CudaDevice::new(0).unwrap()), Pool::new(CpuDevice::new().unwrap()));
    let (mut gpu, mut cpu) = (gpu.unwrap().alloc(2).unwrap(), cpu.unwrap().alloc(2).unwrap());
    let mut staging = staging(b"ab");
    for result in [
        staging.upload(1, &mut gpu),
        staging.download(usize::MAX, &gpu),
        staging.upload(0, &mut cpu),
        Staging::new(cpu).map(drop),
        Staging::new(gpu).map(drop),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(staging.wait().unwrap(), b"ab");
}
