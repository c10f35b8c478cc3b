//! The CUDA allocator, through cudarc alone. `run` builds this with the stand-in linked.
//!
//! A pool is installed for good, so each test has a process of its own.

#![cfg(all(feature = "cuda", target_os = "linux"))]

#[path = "../support/mod.rs"]
mod support;

use std::mem::ManuallyDrop;
use std::process::Command;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError};
use device_arena::{CudaDevice, ErrorKind, Pool};

use support::StandIn;

/// Defines tests that each get a fresh driver, and fail on a race or a broken rule.
macro_rules! linked {
    ($(fn $name:ident($driver:pat) $body:block)*) => {$(
        #[test]
        #[ignore = "needs cudarc to link the driver: tests/cuda/linked/run"]
        fn $name() {
            crate::alone(|$driver| $body);
        }
    )*};
}

mod captures;
mod loans;
mod pools;
mod sleep;
mod streams;

const MIB: usize = 1 << 20;
const OUT_OF_MEMORY: DriverError = DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY);

fn alone(test: fn(&StandIn)) {
    if std::env::var_os("IS_ALONE").is_some() {
        // The installed pool would count as a leak.
        let driver = ManuallyDrop::new(StandIn::start());
        test(&driver);
        let _runs_all_work = driver.leaks();
        return assert_eq!((driver.misuse(), driver.races()), (String::new(), String::new()));
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", std::thread::current().name().unwrap()])
        .env("IS_ALONE", "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

fn install(pool: &Pool) -> device_arena::Result<()> {
    device_arena::install_cuda_allocator!(pool)
}

/// A pool that serves GPU `index`, and the stream that candle's `Device::new_cuda` would use there.
fn serve(index: usize, limit: usize) -> (Pool, Arc<CudaStream>) {
    let pool = Pool::builder(CudaDevice::new(index).unwrap()).limit(limit).build().unwrap();
    install(&pool).unwrap();
    (pool, CudaContext::new(index).unwrap().per_thread_stream())
}

/// Queues a copy of `len` times `value` into a new slice.
fn filled(stream: &Arc<CudaStream>, len: usize, value: u8) -> CudaSlice<u8> {
    stream.clone_htod(&vec![value; len]).unwrap()
}

fn holds(slice: &CudaSlice<u8>, value: u8) -> bool {
    slice.stream().clone_dtoh(slice).unwrap() == vec![value; slice.len()]
}

fn address<T>(slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

fn on_another_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Plain `cargo test` builds cudarc that way.
#[test]
fn a_driver_that_is_loaded_at_run_time_is_an_error() {
    let _driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let (stream, pool) = (device.cuda_stream().clone(), Pool::new(device).unwrap());
    let error = install(&pool).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("dynamic-linking"), "{error}");

    use device_arena::interop::cuda_allocator::{lend, with_pool};
    assert_eq!(with_pool(&pool, || ()).unwrap_err().kind(), ErrorKind::InvalidInput);
    let tensor = Arc::new(pool.zeros::<u8>(&[1]).unwrap());
    assert_eq!(lend(&tensor, &stream).unwrap_err().kind(), ErrorKind::Unavailable);
}
