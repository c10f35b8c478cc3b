//! The conformance suite.

use cudarc::driver::CudaContext;
use device_arena::CudaDevice;

use crate::conformance::{self, ROOM, with_checks};

macro_rules! suite {
    ($name:ident $open:tt [$($check:ident)*]) => {
        mod $name {
            use super::*;
            $(#[test]
            fn $check() {
                let _driver = crate::driver();
                conformance::$check($open.unwrap());
            })*
        }
    };
}

with_checks!(suite, cuda, { CudaDevice::new(0) });
with_checks!(suite, pinned, { crate::support::pinned(ROOM) });
with_checks!(suite, wrapped, {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    CudaDevice::builder().wrap_slice(stream.alloc_zeros(ROOM).unwrap())
});
