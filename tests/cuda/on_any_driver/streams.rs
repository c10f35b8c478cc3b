//! Order between streams, and between a stream and the host.

use device_arena::interop::Staging;
use device_arena::{Arena, CudaDevice, Device, Pool};

use crate::conformance::{MIB, contents, pattern};
use crate::support::kernels::Kernels;
use crate::{driver, second_stream};

#[test]
fn use_on_orders_a_second_stream_both_ways() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (kernels, second) =
        (Kernels::load(arena.device().context()), second_stream(arena.device()));
    let (mut source, mut target) = (arena.alloc(999).unwrap(), arena.alloc(999).unwrap());
    kernels.fill(arena.device().cuda_stream(), &mut source, 1);
    kernels.fill(arena.device().cuda_stream(), &mut source, 2);
    source.use_on(&second).unwrap();
    kernels.copy(second.as_cuda().unwrap(), &mut target, &source);
    assert_eq!(contents(target.view()), [2; 999]);
}

#[test]
fn reuse_after_a_reset_waits_for_a_second_stream() {
    let _driver = driver();
    let mut arena = Arena::new(CudaDevice::new(0).unwrap());
    let (kernels, second) =
        (Kernels::load(arena.device().context()), second_stream(arena.device()));
    let mut block = arena.alloc(999).unwrap();
    block.use_on(&second).unwrap();
    kernels.fill(second.as_cuda().unwrap(), &mut block, 7);
    arena.reset();
    let zeros = arena.zeros::<u8>(&[999]).unwrap();
    arena.device().cuda_stream().synchronize().unwrap();
    second.synchronize().unwrap();
    assert_eq!(zeros.to_vec().unwrap(), [0; 999]);
}

#[test]
fn trim_and_drop_wait_for_a_stream_that_was_never_announced() {
    let _driver = driver();
    let mut arena = Arena::new(CudaDevice::new(0).unwrap());
    let kernels = Kernels::load(arena.device().context());
    let unknown = arena.device().context().new_stream().unwrap();
    kernels.fill(&unknown, &mut arena.alloc(4 * MIB).unwrap(), 1);
    arena.reset();
    arena.trim().unwrap();
    kernels.fill(&unknown, &mut arena.alloc(4 * MIB).unwrap(), 2);
    drop(arena);
    unknown.synchronize().unwrap();
}

#[test]
fn an_upload_does_not_read_pinned_memory_after_it_returns() {
    let _driver = driver();
    let (gpu, host) = (CudaDevice::new(0).unwrap(), crate::support::pinned(MIB).unwrap());
    let (kernels, gpu, host) = (Kernels::load(gpu.context()), Arena::new(gpu), Arena::new(host));
    let (mut source, mut target) = (host.alloc(MIB).unwrap(), gpu.alloc(MIB).unwrap());
    source.as_mut_slice().unwrap().fill(1);
    kernels.fill(gpu.device().cuda_stream(), &mut target, 9);
    target.copy_from(&source).unwrap();
    source.as_mut_slice().unwrap().fill(2);
    source.copy_from(&target).unwrap();
    assert!(source.as_slice().unwrap() == [1; MIB]);
}

#[test]
fn staging_copies_in_order_with_kernels_and_gives_its_pool_block_back() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let kernels = Kernels::load(arena.device().context());
    let pinned = Pool::new(crate::support::pinned(4 * MIB).unwrap()).unwrap();
    let mut staging = Staging::new(pinned.alloc(2 * MIB).unwrap()).unwrap();
    let (mut input, mut output) = (arena.alloc(MIB).unwrap(), arena.alloc(MIB).unwrap());

    staging.wait().unwrap()[..MIB].copy_from_slice(&pattern(2, MIB));
    staging.upload(0, &mut input).unwrap();
    kernels.copy(arena.device().cuda_stream(), &mut output, &input);
    staging.download(MIB, &output).unwrap();
    assert!(staging.into_inner().unwrap().as_slice().unwrap()[MIB..] == pattern(2, MIB));
}

#[test]
fn a_wrapped_slice_is_read_after_the_work_queued_on_it() {
    let _driver = driver();
    let first = CudaDevice::new(0).unwrap();
    let stream = first.cuda_stream();
    let slice = stream.clone_htod(&pattern(3, 1024)).unwrap();
    let mut device = CudaDevice::builder().context(first.context()).wrap_slice(slice).unwrap();
    let mut bytes = vec![0; 1024];
    device.copy_to_host(0, &mut bytes).unwrap();
    assert_eq!(bytes, pattern(3, 1024));
}
