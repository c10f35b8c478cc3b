//! The stand-in catches the mistakes that the other tests rely on it to catch.

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use device_arena::{Arena, CudaDevice, Device};

use crate::conformance::{MIB, contents};
use crate::support::StandIn;
use crate::support::kernels::Kernels;

#[test]
fn a_missing_wait_gives_stale_bytes() {
    let _driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let second = arena.device().context().new_stream().unwrap();
    let mut block = arena.alloc(2).unwrap();
    block.copy_from_host(&[1, 1]).unwrap();
    Kernels::load(second.context()).fill(&second, &mut block, 2);
    assert_eq!(contents(block.view()), [1, 1]);
    second.synchronize().unwrap();
    assert_eq!(contents(block.view()), [2, 2]);
}

#[test]
fn breaches_of_the_mapping_rules_are_refused_and_reported() {
    let driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(2 * MIB).unwrap();
    device.zero(0, 9).unwrap();
    let (address, stream) = (device.data().address().unwrap(), device.cuda_stream().cu_stream());
    // SAFETY: the stand-in refuses each call.
    unsafe {
        assert_eq!(
            sys::cuMemsetD8Async(address, 0, 1, stream),
            CUresult::CUDA_ERROR_INVALID_CONTEXT
        );
        device.context().bind_to_thread().unwrap();
        let codes = [
            sys::cuMemsetD8Async(address, 0, 2 * MIB + 1, stream),
            sys::cuMemUnmap(address, MIB),
            sys::cuMemUnmap(address, 2 * MIB),
            sys::cuMemAddressFree(address, device.capacity()),
        ];
        assert_eq!(codes, [CUresult::CUDA_ERROR_INVALID_VALUE; 4]);
    }
    assert!(driver.misuse().contains("freed under queued work"));
    assert!(driver.leaks().contains("reservations: 1, mappings: 1"));
}

#[test]
fn waiting_invalidates_a_capture() {
    let driver = StandIn::start();
    let device = CudaDevice::new(0).unwrap();
    let (stream, second) = (device.cuda_stream(), device.context().new_stream().unwrap());
    let waits: [&dyn Fn() -> Result<_, _>; 4] =
        [&|| stream.synchronize(), &|| second.synchronize(), &|| stream.join(&second), &|| {
            device.context().synchronize()
        }];
    for wait in waits {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        assert!(wait().is_err() && stream.end_capture(CUgraphInstantiate_flags(0)).is_err());
        assert_ne!(driver.misuse(), "");
    }
}
