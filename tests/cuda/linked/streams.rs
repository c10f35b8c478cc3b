//! Each thread's default stream, and streams that come and go. The race detector judges them.

use std::cell::RefCell;
use std::sync::mpsc;

use cudarc::driver::sys::{CUresult, CUstream};
use cudarc::driver::{CudaContext, CudaSlice, result};

use crate::{MIB, OUT_OF_MEMORY, address, filled, holds, on_another_thread, serve};

linked! {
    fn a_thread_reuses_its_own_memory_with_no_event(driver) {
        let (_pool, stream) = serve(0, 64 * MIB);
        let waits = || driver.count("cuEventRecord") + driver.count("cuStreamSynchronize");
        let before = waits();
        let addresses = [1, 2, 3].map(|value| address(&filled(&stream, MIB, value)));
        assert_eq!(addresses, [addresses[0]; 3]);
        assert_eq!(waits(), before);
    }

    fn memory_waits_for_a_thread_that_has_ended(_) {
        let (pool, stream) = serve(0, 2 * MIB);
        for value in 0..100 {
            on_another_thread(|| drop(filled(&stream, 2 * MIB, value)));
        }
        assert!(holds(&filled(&stream, 2 * MIB, 200), 200));
        pool.trim().unwrap();
        assert_eq!(pool.stats().held_bytes(), 0);
    }

    fn a_thread_for_each_request_does_not_grow_the_pool(_) {
        let (pool, stream) = serve(0, usize::MAX);
        for value in 0..100 {
            on_another_thread(|| assert!(holds(&filled(&stream, 100, value), value)));
        }
        assert_eq!(pool.stats().held_peak(), 2 * MIB);
    }

    fn memory_waits_for_the_thread_that_has_freed_it(_) {
        let (_pool, stream) = serve(0, 2 * MIB);
        let mut slice = filled(&stream, 2 * MIB, 1);
        stream.synchronize().unwrap();
        on_another_thread(|| {
            stream.memset_zeros(&mut slice).unwrap();
            drop(slice);
        });
        assert!(holds(&filled(&stream, 2 * MIB, 2), 2));
    }

    fn a_thread_with_no_context_or_that_is_ending_can_free(_) {
        thread_local!(static CACHE: RefCell<Vec<CudaSlice<u8>>> = const { RefCell::new(Vec::new()) });
        let (pool, stream) = serve(0, 8 * MIB);
        let slice = filled(&stream, 1, 1);
        on_another_thread(|| drop(slice));
        // The cache is older than the library's own thread-locals, and so is dropped after them.
        on_another_thread(|| CACHE.with_borrow_mut(|cache| cache.push(filled(&stream, 1, 1))));
        stream.context().check_err().unwrap();
        assert_eq!(pool.stats().live_blocks(), 0);
    }

    fn a_stream_can_be_destroyed_with_work_on_freed_memory(driver) {
        let (pool, default) = serve(0, 2 * MIB);
        let (context, before) = (CudaContext::new(0).unwrap(), driver.count("streams"));
        for value in 0..100 {
            drop(filled(&context.new_stream().unwrap(), 2 * MIB, value));
        }
        assert!(driver.count("streams") <= before + 41 && driver.count("cuStreamSynchronize") == 0);
        assert!(holds(&filled(&default, 2 * MIB, 200), 200));
        pool.trim().unwrap();
        assert_eq!(driver.count("streams"), before);
    }

    fn a_block_can_outlive_its_stream_and_be_freed_on_another_gpus(_) {
        let ((pool, default), (_, far)) = (serve(0, 2 * MIB), serve(1, 2 * MIB));
        let near = default.context().new_stream().unwrap();
        let block = filled(&near, 2 * MIB, 1).leak();
        near.synchronize().unwrap();
        drop(near);
        let far = far.context().new_stream().unwrap();
        // SAFETY: the block is live, and freed once.
        let slice = unsafe { far.upgrade_device_ptr::<u8>(block, 2 * MIB) };
        pool.allow_peer(1).unwrap();
        let copy = far.clone_dtod(&slice).unwrap();
        drop(slice);
        assert!(holds(&filled(&default, 2 * MIB, 2), 2) && holds(&copy, 1));
    }

    fn c_that_is_built_for_per_thread_streams_is_served(_) {
        unsafe extern "C" {
            fn cuMemAllocAsync_ptsz(address: *mut u64, len: usize, stream: CUstream) -> CUresult;
            fn cuMemFreeAsync_ptsz(address: u64, stream: CUstream) -> CUresult;
        }
        let ((_pool, stream), mut block) = (serve(0, 64 * MIB), 0);
        // SAFETY: the types are those of `cuda.h`, and the block is freed once.
        unsafe {
            cuMemAllocAsync_ptsz(&mut block, MIB, result::stream::null()).result().unwrap();
            result::memset_d8_async(block, 1, MIB, stream.cu_stream()).unwrap();
            cuMemFreeAsync_ptsz(block, result::stream::null()).result().unwrap();
        }
        assert_eq!(address(&filled(&stream, MIB, 2)), block);
    }

    fn threads_that_share_a_tight_limit_keep_their_bytes(driver) {
        let (pool, default) = serve(0, 16 * MIB);
        let streams = [
            default.clone(),
            default.clone(),
            default.context().default_stream(),
            CudaContext::new(0).unwrap().new_stream().unwrap(),
        ];
        let (sender, receiver) = mpsc::sync_channel::<(CudaSlice<u8>, u8)>(1);
        std::thread::scope(|scope| {
            for (seed, stream) in (0..).zip(&streams) {
                let (sender, pool, mut random) = (sender.clone(), &pool, fastrand::Rng::with_seed(seed));
                scope.spawn(move || for _ in 0..150 {
                    let (len, value) = (1 + random.usize(..3 * MIB), random.u8(..));
                    match (stream.clone_htod(&vec![value; len]), random.u8(..10)) {
                        (Err(error), _) => assert_eq!(error, OUT_OF_MEMORY),
                        (Ok(slice), 0..3) => assert!(holds(&slice, value)),
                        (Ok(slice), 3..5) => {
                            stream.synchronize().unwrap();
                            sender.send((slice, value)).unwrap();
                        }
                        (Ok(_), 5) => pool.trim().unwrap(),
                        (Ok(_), _) => {}
                    }
                });
            }
            drop(sender);
            for (mut slice, value) in receiver {
                assert!(holds(&slice, value));
                slice.stream().clone().memset_zeros(&mut slice).unwrap();
            }
        });
        assert!(pool.stats().live_bytes() == 0 && driver.count("peak bytes") <= 16 * MIB);
    }

    fn a_block_can_be_freed_on_another_gpus_default_stream(_) {
        let ((pool, near), (_, far)) = (serve(0, 2 * MIB), serve(1, 2 * MIB));
        pool.allow_peer(1).unwrap();
        for far in [far.context().default_stream(), far] {
            let block = filled(&near, 2 * MIB, 1).leak();
            near.synchronize().unwrap();
            // SAFETY: the block is live, and freed once.
            let slice = unsafe { far.upgrade_device_ptr::<u8>(block, 2 * MIB) };
            let copy = far.clone_dtod(&slice).unwrap();
            drop(slice);
            assert!(holds(&filled(&near, 2 * MIB, 2), 2) && holds(&copy, 1));
        }
    }
}
