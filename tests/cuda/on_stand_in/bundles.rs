//! Large growth, which takes its pages in bundles.

use cudarc::driver::sys::CUresult;
use device_arena::{Arena, CudaDevice, Device, Pool};

use crate::conformance::{MIB, pattern};
use crate::support::StandIn;

#[test]
fn eight_gibibytes_take_few_driver_calls() {
    let driver = StandIn::start();
    for size in [8 << 30, (8 << 30) - 2 * MIB] {
        let mut device = CudaDevice::new(0).unwrap();
        let before = driver.count("calls");
        device.reserve(size).unwrap();
        let calls = driver.count("calls") - before;
        println!("{size} bytes took {calls} driver calls");
        assert!(calls <= 500, "{calls}");
        assert_eq!((device.size(), driver.count("bytes")), (size, size));
    }
}

#[test]
fn a_trim_into_a_bundle_returns_every_later_page_and_keeps_the_bytes() {
    let driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(256 * MIB).unwrap();
    assert_eq!(device.first_bundle(), Some(64 * MIB));
    device.copy_from_host(63 * MIB, &pattern(1, 6 * MIB)).unwrap();
    device.zero(200 * MIB, 9).unwrap();

    device.trim(69 * MIB).unwrap();
    assert_eq!((device.size(), driver.count("bytes")), (70 * MIB, 70 * MIB));
    let mut bytes = vec![0; 6 * MIB];
    device.copy_to_host(63 * MIB, &mut bytes).unwrap();
    assert!(bytes == pattern(1, 6 * MIB));
    assert_eq!(driver.count("peak bytes"), 256 * MIB);
}

#[test]
fn a_release_never_moves_the_rest_of_a_bundle() {
    let driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(256 * MIB).unwrap();
    // SAFETY: nothing uses the device.
    unsafe { device.release(70 * MIB..200 * MIB) }.unwrap();
    assert_eq!((device.size(), driver.count("bytes")), (128 * MIB, 192 * MIB));
    assert_eq!(driver.count("cuMemUnmap"), 1);
}

#[test]
fn a_limit_is_exact_over_memory_that_was_reserved_in_bundles() {
    let driver = StandIn::start();
    let reserved = || {
        let mut device = CudaDevice::new(0).unwrap();
        device.reserve(256 * MIB).map(|()| device).unwrap()
    };
    let arena = Arena::new(reserved()).with_limit(100 * MIB);
    assert_eq!((arena.held_bytes(), driver.count("bytes")), (100 * MIB, 100 * MIB));
    drop(arena);

    let pool = Pool::builder(reserved()).limit(200 * MIB).build().unwrap();
    assert_eq!((pool.stats().held_bytes(), driver.count("bytes")), (200 * MIB, 200 * MIB));
    let (large, _small) = (pool.alloc(100 * MIB).unwrap(), pool.alloc(1).unwrap());
    drop(large);
    let _rest = pool.alloc(198 * MIB).unwrap();
    assert_eq!((pool.stats().held_bytes(), driver.count("bytes")), (200 * MIB, 200 * MIB));
}

#[test]
fn an_arena_serves_nothing_while_it_holds_pages_beyond_its_limit() {
    let driver = StandIn::start();
    // Without the first call no page goes back. Without the second, the bundle is not cut.
    for call in ["cuMemUnmap", "cuMemCreate"] {
        let mut device = CudaDevice::new(0).unwrap();
        device.reserve(256 * MIB).unwrap();
        driver.fail(Some(call), 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        let mut arena = Arena::new(device).with_limit(100 * MIB);
        assert_eq!(driver.stop_failing().as_deref(), Some(call));

        let error = arena.alloc(1).unwrap_err().to_string();
        assert!(error.contains("100.0 MiB") && error.contains("holds 128.0 MiB"), "{error}");
        assert!(arena.scope(|_| Ok(())).is_err());
        arena.set_limit(100 * MIB).unwrap();
        arena.alloc(100 * MIB).unwrap().zero().unwrap();
        assert_eq!((arena.held_bytes(), driver.count("bytes")), (100 * MIB, 100 * MIB));
    }
}

#[test]
fn the_next_request_returns_the_pages_that_a_new_limit_could_not() {
    let driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    device.commit(0..8 * MIB).unwrap();
    driver.fail(Some("cuMemUnmap"), 1, CUresult::CUDA_ERROR_UNKNOWN);
    let arena = Arena::new(device).with_limit(4 * MIB);
    assert!(driver.stop_failing().is_some() && arena.held_bytes() > 4 * MIB);
    arena.alloc(1).unwrap();
    assert_eq!((arena.held_bytes(), driver.count("bytes")), (4 * MIB, 4 * MIB));
}
