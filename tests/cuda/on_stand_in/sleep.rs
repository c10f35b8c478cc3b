//! What a sleep asks of the driver, and each of those calls failed in turn.

use cudarc::driver::sys::CUresult::{CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN};
use device_arena::{CpuDevice, CudaDevice, Pool, Result};

use crate::conformance::{MIB, contents, pattern};
use crate::support::StandIn;

fn sleep(pool: &Pool, target: &Pool) -> Result<()> {
    // SAFETY: no test keeps an operand across a sleep.
    unsafe { pool.sleep(target) }.map(drop)
}

/// A child of a GPU's pool, and a pool to sleep in.
fn pools() -> (Pool, Pool) {
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    (pool.child().build().unwrap(), Pool::new(CpuDevice::new().unwrap()).unwrap())
}

#[test]
fn the_gpu_has_all_of_its_memory_back_and_is_waited_for_once_a_batch() {
    let driver = StandIn::start();
    let (model, host) = pools();
    let _weights = model.alloc(128 * MIB).unwrap();
    let waits = || {
        ["cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize"].map(|it| driver.count(it))
    };
    let (before, calls) = (waits().iter().sum::<usize>(), driver.count("calls"));
    sleep(&model, &host).unwrap();
    assert_eq!(driver.count("bytes"), 0);
    model.wake().unwrap();
    assert_eq!((driver.count("bytes"), driver.count("peak bytes")), (128 * MIB, 128 * MIB));
    let waits = waits().iter().sum::<usize>() - before;
    let calls = driver.count("calls") - calls;
    assert!(waits <= 3 * 16 + 2 && calls <= 1600, "{calls} calls, of which {waits} wait");
}

#[test]
fn a_gpu_that_fills_up_half_way_leaves_the_pool_asleep_and_whole() {
    let driver = StandIn::start();
    driver.set("memory", 32 * MIB);
    let ((model, host), (other, _)) = (pools(), pools());
    let (mut weights, bytes) = (model.alloc(24 * MIB).unwrap(), pattern(1, 24 * MIB));
    weights.copy_from_host(&bytes).and_then(|()| sleep(&model, &host)).unwrap();
    let taken = other.alloc(16 * MIB).unwrap();
    assert!(model.wake().unwrap_err().is_temporary() && model.is_asleep());
    assert_eq!((driver.count("bytes"), host.stats().live_bytes()), (16 * MIB, 24 * MIB));
    drop(taken);
    other.trim().and_then(|()| model.wake()).unwrap();
    assert!(contents(weights.view()) == bytes);
}

#[test]
fn no_call_that_fails_loses_a_byte() {
    let (driver, bytes) = (StandIn::start(), pattern(1, 5 * MIB));
    for nth in 1.. {
        driver.reset();
        let (model, host) = pools();
        let mut weights = model.alloc(bytes.len()).unwrap();
        weights.copy_from_host(&bytes).unwrap();
        driver.fail(None, nth, [CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY][nth as usize % 2]);
        let slept = sleep(&model, &host);
        assert_eq!(model.is_asleep(), slept.is_ok(), "call {nth}: {slept:?}");
        let woken = model.wake();
        let Some(failed) = driver.stop_failing() else {
            return assert!(nth > 20 && slept.and(woken).is_ok());
        };
        assert_eq!(model.is_asleep(), woken.is_err(), "call {nth}, {failed}");
        assert!(woken.is_ok() || model.stats().held_bytes() == 0, "call {nth}, {failed}");
        model.check();
        model.wake().unwrap();
        assert!(contents(weights.view()) == bytes, "call {nth}, {failed}");
        assert_eq!(host.stats().held_bytes(), 0);
        assert_eq!(driver.misuse() + &driver.races(), "", "call {nth}, {failed}");
    }
}
