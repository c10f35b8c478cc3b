//! Memory for other GPUs, other processes and network cards.

use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as RDMA;
use cudarc::driver::sys::{self, CUmemAllocationHandleType};
use cudarc::driver::{CudaContext, result};
use device_arena::{CudaDevice, ErrorKind, Pool};

use crate::conformance::contents;
use crate::driver;

#[test]
fn every_gpu_that_is_allowed_writes_a_block() {
    let _driver = driver();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let (block, count) = (pool.alloc(9).unwrap(), CudaContext::device_count().unwrap() as usize);
    for gpu in 0..count {
        pool.allow_peer(gpu).unwrap();
        let stream = CudaContext::new(gpu).unwrap().new_stream().unwrap();
        let address = block.data().address().unwrap();
        // SAFETY: the bytes are the block's, and nothing else uses them.
        unsafe { result::memset_d8_async(address, gpu as u8, 9, stream.cu_stream()) }.unwrap();
        pool.device().synchronize().unwrap();
        assert_eq!(contents(block.view()), [gpu as u8; 9]);
    }
    assert_eq!(pool.allow_peer(count).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn an_exportable_page_gives_a_file_descriptor() {
    let _driver = driver();
    let device = CudaDevice::builder().exportable(true).build().unwrap();
    device.context().bind_to_thread().unwrap();
    let block = Pool::new(device).unwrap().alloc(9).unwrap();
    let address = ptr::without_provenance_mut(block.data().address().unwrap() as usize);
    let kind = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    let (mut handle, mut file) = (0, -1);
    // SAFETY: the driver writes one handle and one file descriptor, which is then ours.
    let file = unsafe {
        sys::cuMemRetainAllocationHandle(&mut handle, address).result().unwrap();
        sys::cuMemExportToShareableHandle((&raw mut file).cast(), handle, kind, 0)
            .result()
            .unwrap();
        sys::cuMemRelease(handle).result().unwrap();
        OwnedFd::from_raw_fd(file)
    };
    file.try_clone().unwrap();
}

#[test]
fn memory_for_rdma_is_had_exactly_where_the_gpu_offers_it() {
    let _driver = driver();
    let is_offered = CudaContext::new(0).unwrap().attribute(RDMA).unwrap() != 0;
    let pool = CudaDevice::builder().rdma(true).build().and_then(Pool::new);
    let zeros = pool.and_then(|pool| pool.zeros::<u8>(&[9])?.to_vec());
    let expected = if is_offered { Ok(vec![0; 9]) } else { Err(ErrorKind::Unavailable) };
    assert_eq!(zeros.map_err(|error| error.kind()), expected);
}
