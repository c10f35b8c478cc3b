//! Taking, returning and wrapping GPU memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::CudaContext;
use cudarc::driver::result::{free_sync, malloc_sync};
use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use device_arena::{Alignment, Arena, CudaDevice, Data, Device, ErrorKind, Pool};

use crate::conformance::{MIB, contents, pattern};
use crate::support::StandIn;
use crate::support::kernels::capture;

#[test]
fn growth_copies_nothing_and_takes_only_the_new_size() {
    let driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    assert_eq!(driver.count("bytes"), 0);
    for size in [2 * MIB, 10 * MIB, 64 * MIB] {
        device.reserve(size).unwrap();
        assert_eq!(driver.count("peak bytes"), size);
    }
    assert_eq!(driver.count("cuMemcpyDtoDAsync_v2"), 0);
}

#[test]
fn any_page_can_be_taken_and_returned() {
    let driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    device.commit(101 * MIB..106 * MIB + 1).unwrap();
    assert_eq!((driver.count("bytes"), device.size()), (8 * MIB, 0));
    // SAFETY: nothing uses the device.
    unsafe { device.release(101 * MIB..105 * MIB) }.unwrap();
    assert_eq!(driver.count("bytes"), 6 * MIB);
    device.commit(100 * MIB..110 * MIB).unwrap();
    assert_eq!(driver.count("bytes"), 10 * MIB);
}

#[test]
fn a_warmed_up_arena_makes_no_driver_call() {
    let driver = StandIn::start();
    let mut arena = Arena::new(CudaDevice::new(0).unwrap());
    let mut request = || {
        arena.empty::<f32>(&[1000, 1000]).unwrap();
        arena.scope(|scope| scope.alloc(9 * MIB).map(drop)).unwrap();
        arena.reset();
        arena.trim_to(arena.held_bytes()).unwrap();
        let device = arena.device();
        let _ =
            (device.size(), device.data(), device.capacity(), device.page_size(), device.stream());
        driver.count("calls")
    };
    assert_eq!(request(), request());
}

#[test]
fn fills_and_copies_on_the_gpu_do_not_wait() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let source = arena.zeros::<u8>(&[9]).unwrap();
    arena.empty::<u8>(&[9]).unwrap().copy_from(&source).unwrap();
    assert_eq!(driver.count("queued"), 2);
}

#[test]
fn running_out_half_way_through_growth_changes_nothing() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let mut block = arena.alloc(99).unwrap();
    block.copy_from_host(&pattern(1, 99)).unwrap();

    // Another process takes the memory after it was seen to be free.
    driver.fail(Some("cuMemCreate"), 4, CUDA_ERROR_OUT_OF_MEMORY);
    let error = arena.device().commit(0..16 * MIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("CUDA_ERROR_OUT_OF_MEMORY"), "{error}");
    assert_eq!((driver.count("bytes"), arena.held_bytes()), (2 * MIB, 2 * MIB));
    arena.alloc(11 * MIB).unwrap();
    assert_eq!(contents(block.view()), pattern(1, 99));
}

#[test]
fn more_than_the_gpu_has_is_refused_before_any_is_taken() {
    let driver = StandIn::start();
    let error = CudaDevice::new(0).unwrap().reserve(17 << 30).unwrap_err();
    assert_eq!((error.kind(), driver.count("peak bytes")), (ErrorKind::OutOfMemory, 0));
}

#[test]
fn more_than_is_free_is_refused_before_any_is_taken() {
    let driver = StandIn::start();
    driver.set("memory", 32 * MIB);
    let mut rival = CudaDevice::new(0).unwrap();
    rival.reserve(20 * MIB).unwrap();
    let created = driver.count("cuMemCreate");
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    for error in [arena.alloc(13 * MIB).unwrap_err(), pool.alloc(13 * MIB).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains("12.0 MiB (12582912 bytes) free"), "{error}");
    }
    assert_eq!(driver.count("cuMemCreate"), created);
    pool.alloc(12 * MIB).unwrap();
}

#[test]
fn an_integrated_gpu_may_have_more_than_it_reports_as_free() {
    let driver = StandIn::start();
    driver.set("integrated", 1);
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(4 * MIB).unwrap();
    assert_eq!(device.reserve(17 << 30).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(driver.count("peak bytes"), 4 * MIB);
}

#[test]
fn an_arenas_device_cannot_be_grown_past_its_limit() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap()).with_limit(4 * MIB);
    assert_eq!(arena.device().commit(0..6 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    arena.device().commit(0..4 * MIB).unwrap();
    assert_eq!(driver.count("peak bytes"), 4 * MIB);
}

#[test]
fn the_default_capacity_opens_where_addresses_are_short() {
    let driver = StandIn::start();
    driver.set("addresses", 1 << 30);
    let capacity = CudaDevice::new(0).unwrap().capacity();
    assert!((256 * MIB..=512 * MIB).contains(&capacity), "{capacity}");
    let error = CudaDevice::builder().capacity(2 << 30).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("smaller capacity"), "{error}");
}

#[test]
fn without_virtual_memory_the_capacity_is_one_fixed_allocation() {
    let driver = StandIn::start();
    driver.set("virtual memory", 0);
    driver.set("memory", 64 * MIB);
    let device = CudaDevice::new(0).unwrap();
    assert_eq!((device.size(), device.capacity(), device.page_size()), (16 * MIB, 16 * MIB, None));
}

#[test]
fn extreme_capacities_are_values() {
    let driver = StandIn::start();
    for virtual_memory in [0, 1] {
        driver.set("virtual memory", virtual_memory);
        assert_eq!(CudaDevice::builder().capacity(0).build().unwrap().size(), 0);
        for capacity in [1 << 62, usize::MAX] {
            assert!(CudaDevice::builder().capacity(capacity).build().is_err());
            assert!(crate::support::pinned(capacity).is_err());
        }
        let widest = Alignment::new(1 << 63).unwrap();
        assert!(CudaDevice::builder().alignment(widest).build().is_err());
    }
    assert_eq!(crate::support::pinned(0).unwrap().size(), 0);
}

#[test]
fn borrowed_memory_is_never_freed_and_starts_aligned() {
    let driver = StandIn::start();
    let context = CudaContext::new(0).unwrap();
    // SAFETY: the allocation outlives the device, and is freed once.
    unsafe {
        let address = malloc_sync(1000).unwrap();
        let builder = CudaDevice::builder().context(&context);
        assert_eq!(builder.clone().wrap_raw(address + 1, 9).unwrap().size(), 0);
        let mut device = builder.wrap_raw(address + 1, 999).unwrap();
        assert_eq!((device.data(), device.size()), (Data::Device(address + 256), 744));
        device.zero(0, 744).unwrap();
        drop(device);
        assert_eq!((driver.count("bytes"), driver.count("queued")), (1000, 0));
        free_sync(address).unwrap();
    }
}

#[test]
fn owned_memory_is_freed_once_after_its_work_and_on_errors() {
    let _driver = StandIn::start();
    let (_context, freed) = (CudaContext::new(0).unwrap(), Arc::new(AtomicUsize::new(0)));
    // SAFETY: the deleter alone frees each allocation.
    let wrap = |index, len| unsafe {
        let (address, freed) = (malloc_sync(1000).unwrap(), freed.clone());
        CudaDevice::builder().index(index).wrap_raw_with_deleter(address, len, move || {
            free_sync(address).unwrap();
            freed.fetch_add(1, Ordering::Relaxed);
        })
    };
    let mut device = wrap(0, 1000).unwrap();
    device.zero(0, 1000).unwrap();
    assert_eq!(freed.load(Ordering::Relaxed), 0);
    std::thread::spawn(|| drop(device)).join().unwrap();
    assert_eq!(wrap(0, usize::MAX).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(wrap(7, 1000).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(freed.load(Ordering::Relaxed), 3);
}

#[test]
fn a_slice_of_another_context_is_refused_and_freed() {
    let _driver = StandIn::start();
    let slice = CudaContext::new(0).unwrap().default_stream().alloc_zeros(8).unwrap();
    let other = CudaContext::new(1).unwrap();
    let error = CudaDevice::builder().context(&other).wrap_slice(slice).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_device_dropped_during_a_capture_is_freed_at_the_next_wait() {
    let driver = StandIn::start();
    let (device, mut dropped) = (CudaDevice::new(0).unwrap(), CudaDevice::new(0).unwrap());
    let pinned = crate::support::pinned(8).unwrap();
    dropped.reserve(2 * MIB).unwrap();
    capture(device.cuda_stream(), || drop((dropped, pinned)));
    assert_eq!(driver.count("bytes"), 2 * MIB);
    device.synchronize().unwrap();
    assert_eq!((driver.count("bytes"), driver.count("cuMemFreeHost")), (0, 1));
}
