//! Memory that other GPUs, other processes and network cards can reach.

use cudarc::driver::CudaContext;
use cudarc::driver::result::memset_d8_async;
use device_arena::{Arena, CudaDevice, Device, ErrorKind};

use crate::conformance::{MIB, contents};
use crate::support::StandIn;

#[test]
fn only_a_peer_can_write_another_gpus_memory() {
    let driver = StandIn::start();
    let other = CudaContext::new(1).unwrap().new_stream().unwrap();
    for (peers, reaches) in [(vec![], false), (vec![0, 1, 1], true)] {
        let arena = Arena::new(CudaDevice::builder().peers(peers).build().unwrap());
        let mut block = arena.alloc(9).unwrap();
        block.copy_from_host(&[1; 9]).unwrap();
        let address = block.data().address().unwrap();
        // SAFETY: the bytes are the block's.
        let filled = unsafe { memset_d8_async(address, 7, 9, other.cu_stream()) };
        arena.device().synchronize().unwrap();
        assert_eq!((filled.is_ok(), driver.misuse().is_empty()), (reaches, reaches));
        assert_eq!(contents(block.view()), [if reaches { 7 } else { 1 }; 9]);
    }
}

#[test]
fn a_later_peer_reaches_old_pages_and_new_ones() {
    let driver = StandIn::start();
    let other = CudaContext::new(1).unwrap().new_stream().unwrap();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let old = arena.alloc(2 * MIB).unwrap();
    let sharing = arena.device();
    driver.set("sharing", 0);
    assert_eq!(sharing.allow_peer(1).unwrap_err().kind(), ErrorKind::Unavailable);
    driver.set("sharing", 1);
    sharing.allow_peer(1).unwrap();
    for block in [old, arena.alloc(2 * MIB).unwrap()] {
        // SAFETY: the bytes are the block's.
        unsafe { memset_d8_async(block.data().address().unwrap(), 7, 2 * MIB, other.cu_stream()) }
            .unwrap();
        arena.device().synchronize().unwrap();
        assert_eq!(contents(block.view()), vec![7; 2 * MIB]);
    }
}

#[test]
fn a_trim_and_a_drop_wait_for_a_peers_work() {
    let driver = StandIn::start();
    let other = CudaContext::new(1).unwrap().new_stream().unwrap();
    let mut device = CudaDevice::builder().peers([1]).build().unwrap();
    device.reserve(4 * MIB).unwrap();
    let start = device.data().address().unwrap();
    // SAFETY: the bytes are held, and nothing else uses them.
    let fill = |at: usize| unsafe { memset_d8_async(start + at as u64, 7, 9, other.cu_stream()) };
    fill(3 * MIB).unwrap();
    device.trim(2 * MIB).unwrap();
    fill(0).unwrap();
    drop(device);
    assert_eq!((driver.count("queued"), driver.count("bytes")), (0, 0));
}

#[test]
fn export_and_rdma_are_asked_of_every_allocation() {
    let driver = StandIn::start();
    for (exportable, rdma) in [(false, false), (true, false), (false, true)] {
        let mut device = CudaDevice::builder().exportable(exportable).rdma(rdma).build().unwrap();
        device.reserve(130 * MIB).unwrap();
        let counted = ["exportable bytes", "rdma bytes"].map(|what| driver.count(what));
        assert_eq!(counted, [exportable, rdma].map(|asked| usize::from(asked) * 130 * MIB));
    }
}

#[test]
fn sharing_that_cannot_be_had_is_an_error_at_once() {
    let driver = StandIn::start();
    let builder = CudaDevice::builder;
    driver.set("sharing", 0);
    for (builder, cause) in [
        (builder().peers([1]), "cuda:1 has no path"),
        (builder().peers([2]), "no such GPU"),
        (builder().exportable(true), "file descriptor"),
        (builder().rdma(true), "RDMA"),
    ] {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains(cause), "{error}");
    }
    driver.set("sharing", 1);
    driver.set("virtual memory", 0);
    assert_eq!(builder().peers([1]).build().unwrap_err().kind(), ErrorKind::Unavailable);
    let slice = CudaContext::new(0).unwrap().default_stream().alloc_zeros(8).unwrap();
    assert_eq!(builder().rdma(true).wrap_slice(slice).unwrap_err().kind(), ErrorKind::InvalidInput);
}
