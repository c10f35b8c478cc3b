//! The stand-in catches the mistakes that the other tests rely on it to catch.

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use device_arena::{Arena, CudaDevice, Device};

use crate::conformance::{MIB, contents};
use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

#[test]
fn a_missing_wait_gives_stale_bytes() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let second = arena.device().context().new_stream().unwrap();
    let mut block = arena.alloc(2).unwrap();
    block.copy_from_host(&[1, 1]).unwrap();
    Kernels::load(second.context()).fill(&second, &mut block, 2);
    assert_eq!(contents(block.view()), [1, 1]);
    second.synchronize().unwrap();
    assert_eq!(contents(block.view()), [2, 2]);
    assert!(driver.races().contains("a write of 2 bytes"));
}

#[test]
fn a_race_is_reported_unless_something_orders_the_two() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (own, context) = (arena.device().cuda_stream(), arena.device().context());
    let (second, third) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let (kernels, mut block) = (Kernels::load(context), arena.alloc(2).unwrap());
    let orders: [(&dyn Fn() -> Result<(), _>, bool); 7] = [
        (&|| Ok(()), true),
        (&|| second.join(&third), true),
        (&|| third.join(own), true),
        (&|| second.join(own), false),
        (&|| third.join(own).and_then(|()| second.join(&third)), false),
        (&|| own.synchronize(), false),
        (&|| own.record_event(None)?.synchronize(), false),
    ];
    for (number, (order, races)) in orders.into_iter().enumerate() {
        kernels.fill(own, &mut block, 1);
        order().unwrap();
        kernels.fill(&second, &mut block, 2);
        context.synchronize().unwrap();
        assert_eq!(!driver.races().is_empty(), races, "{number}");
    }
}

#[test]
fn the_branches_of_a_graph_race_if_one_writes_what_the_other_uses() {
    let driver = StandIn::start();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (own, context) = (arena.device().cuda_stream(), arena.device().context());
    let (second, kernels) = (context.new_stream().unwrap(), Kernels::load(context));
    let [mut source, mut left, mut right] = [(); 3].map(|()| arena.alloc(2).unwrap());
    for races in [false, true] {
        let (graph, ()) = capture(own, || {
            kernels.fill(own, &mut source, 1);
            second.join(own).unwrap();
            kernels.copy(own, &mut left, &source);
            kernels.copy(&second, &mut right, if races { &left } else { &source });
            own.join(&second).unwrap();
        });
        graph.launch().unwrap();
        assert_eq!(driver.races().contains("in a graph"), races);
    }
}

#[test]
fn two_addresses_of_one_page_race() {
    let driver = StandIn::start();
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(2 * MIB).unwrap();
    device.zero(0, 9).unwrap();
    let (first, second) =
        (device.data().address().unwrap(), device.context().new_stream().unwrap());
    let (alias, mut page) = (first + 2 * MIB as u64, 0);
    // SAFETY: the alias is within the device's addresses, and is gone before the device is.
    unsafe {
        sys::cuMemRetainAllocationHandle(&mut page, first as *mut _).result().unwrap();
        sys::cuMemMap(alias, 2 * MIB, 0, page, 0).result().unwrap();
        // The device's memory, GPU 0, and both reading and writing.
        sys::cuMemSetAccess(alias, 2 * MIB, [1, 0, 3].as_ptr().cast(), 1).result().unwrap();
        sys::cuMemsetD8Async(alias + 9, 0, 1, second.cu_stream()).result().unwrap();
        assert_eq!(driver.races(), "");
        sys::cuMemsetD8Async(alias + 8, 0, 1, second.cu_stream()).result().unwrap();
        assert_ne!(driver.races(), "");
        second.synchronize().unwrap();
        sys::cuMemUnmap(alias, 2 * MIB).result().unwrap();
        sys::cuMemRelease(page).result().unwrap();
    }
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
