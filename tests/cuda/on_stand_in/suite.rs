//! The conformance suite on the kinds of CUDA device that `on_any_driver` leaves out.

use cudarc::driver::CudaContext;
use device_arena::{Alignment, CudaDevice};

use crate::conformance::{self, ROOM, with_checks};
use crate::support::StandIn;

/// A module of tests, each with a driver of its own that `$open` may set up.
macro_rules! suite {
    ($name:ident $open:tt [$($check:ident)*]) => {
        mod $name {
            use super::*;
            $(#[test]
            fn $check() {
                let driver = StandIn::start();
                conformance::$check($open(&driver));
            })*
        }
    };
}

with_checks!(suite, by_name, (|_| device_arena::open("cuda:1").unwrap()));
with_checks!(suite, on_the_null_stream, on_the_null_stream);
with_checks!(suite, without_virtual_memory, without_virtual_memory);

fn on_the_null_stream(driver: &StandIn) -> CudaDevice {
    driver.set("granularity", 64 << 10);
    let stream = CudaContext::new(0).unwrap().default_stream();
    CudaDevice::builder().stream(&stream).capacity(2 * ROOM).build().unwrap()
}

fn without_virtual_memory(driver: &StandIn) -> CudaDevice {
    driver.set("virtual memory", 0);
    CudaDevice::builder().capacity(ROOM).alignment(Alignment::new(1024).unwrap()).build().unwrap()
}
