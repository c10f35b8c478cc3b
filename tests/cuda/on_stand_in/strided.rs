//! What strided copies ask of the driver. `on_any_driver` checks the bytes that they move.

use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use device_arena::{Arena, CudaDevice, Device, Pool};

use crate::conformance::MIB;
use crate::layouts::transpose_every_way;
use crate::support::StandIn;

fn calls_do_not_grow(driver: &StandIn, arena: &Arena<impl Device>) {
    let calls = [100, 4, 100].map(|side| {
        let before = driver.count("calls");
        transpose_every_way(arena, side).unwrap();
        driver.count("calls") - before
    });
    println!("driver calls for 16 elements: {}, and for 10,000: {}", calls[1], calls[2]);
    assert_eq!(calls[1], calls[2]);
}

#[test]
fn the_driver_calls_do_not_grow_with_the_elements() {
    let driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(2 * MIB).unwrap();
    calls_do_not_grow(&driver, &Arena::new(device));
    assert_eq!(driver.count("peak bytes"), 2 * MIB, "a copy takes none of the GPU's memory");

    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    calls_do_not_grow(&driver, &Arena::new(pool.alloc(MIB).unwrap().into_device().unwrap()));
}

#[test]
fn a_copy_that_cannot_have_its_kernel_or_its_buffer_goes_run_by_run() {
    let driver = StandIn::start();
    for function in ["cuModuleLoadData", "cuMemHostAlloc"] {
        let arena = Arena::new(CudaDevice::new(0).unwrap());
        driver.fail(Some(function), 1, CUDA_ERROR_OUT_OF_MEMORY);
        transpose_every_way(&arena, 4).unwrap();
        assert_eq!(driver.stop_failing().as_deref(), Some(function));
    }
}
