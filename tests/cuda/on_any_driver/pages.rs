//! Bundles of pages, and pages that go back by themselves.

use std::time::{Duration, Instant};

use device_arena::{CudaDevice, Device, Pool};

use crate::conformance::{MIB, contents, pattern};
use crate::driver;
use crate::support::kernels::Kernels;

#[test]
fn bytes_survive_a_trim_that_cuts_their_bundle() {
    let _driver = driver();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(256 * MIB).unwrap();
    assert_eq!(device.first_bundle(), Some(64 * MIB));
    device.copy_from_host(63 * MIB, &pattern(1, 6 * MIB)).unwrap();

    device.trim(70 * MIB).unwrap();
    assert_eq!((device.size(), device.first_bundle()), (70 * MIB, None));
    device.reserve(256 * MIB).unwrap();
    device.zero(69 * MIB, 128 * MIB).unwrap();
    let mut bytes = vec![0; 6 * MIB];
    device.copy_to_host(63 * MIB, &mut bytes).unwrap();
    assert!(bytes == pattern(1, 6 * MIB));
}

#[test]
fn idle_pages_go_back_behind_their_kernels_and_live_ones_stay() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    let (kernels, stream) = (Kernels::load(device.context()), device.cuda_stream().clone());
    let pool = Pool::builder(device).trim_after(Duration::from_millis(10)).build().unwrap();
    let [mut kept, mut scratch] = [2 * MIB, 8 * MIB].map(|len| pool.alloc(len).unwrap());
    kernels.fill(&stream, &mut kept, 1);
    kernels.fill(&stream, &mut scratch, 2);
    drop(scratch);

    let deadline = Instant::now() + Duration::from_secs(20);
    while pool.stats().held_bytes() > 2 * MIB {
        assert!(Instant::now() < deadline, "{:?}", pool.stats());
        std::thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(contents(kept.view()), vec![1; 2 * MIB]);
}
