//! The limit and the figures, and which pool serves a call.

use std::sync::Mutex;

use cudarc::driver::{CudaContext, result};
use device_arena::interop::cuda_allocator::{take_error, with_pool};
use device_arena::{CpuDevice, CudaDevice, ErrorKind, KvCache, Pool};

use crate::{MIB, OUT_OF_MEMORY, address, filled, holds, install, on_another_thread, serve};

linked! {
    fn a_refusal_has_figures_and_the_next_request_is_served(driver) {
        let (pool, stream) = serve(0, 8 * MIB);
        let kept = filled(&stream, 5 * MIB, 1);
        assert_eq!(stream.alloc_zeros::<u8>(4 * MIB).unwrap_err(), OUT_OF_MEMORY);
        let error = take_error().unwrap();
        let figures = [error.requested(), error.live(), error.limit()];
        assert_eq!(figures, [4, 5, 8].map(|size| Some(size * MIB)));
        assert_eq!(take_error(), None);
        assert_eq!(stream.alloc_zeros::<u8>(usize::MAX).unwrap_err(), OUT_OF_MEMORY);

        assert!(holds(&filled(&stream, 3 * MIB, 2), 2) && holds(&kept, 1));
        assert_eq!((driver.count("cuMemAllocAsync"), driver.count("peak bytes")), (0, 8 * MIB));
        drop(kept);
        pool.trim().unwrap();
        assert_eq!((pool.stats().live_bytes(), driver.count("bytes")), (0, 0));
    }

    fn reports_and_recordings_have_the_slices(_) {
        let (pool, stream) = serve(0, 8 * MIB);
        pool.start_recording();
        drop(filled(&stream, 1000, 1));
        let _kept = filled(&stream, 3000, 1);
        assert_eq!(pool.finish_recording().unwrap().blocks().len(), 2);
        assert!(pool.report().to_string().contains("2.9 KiB"), "{}", pool.report());
        // SAFETY: the pool has no raw blocks of ours.
        unsafe { pool.free_all_raw() };
        assert_eq!(pool.stats().live_bytes(), 3000);
    }

    fn the_hook_can_drop_slices(_) {
        let (pool, stream) = serve(0, 8 * MIB);
        let cache = Mutex::new(vec![filled(&stream, 4 * MIB, 1), filled(&stream, 4 * MIB, 1)]);
        pool.on_out_of_memory(move |_| cache.lock().unwrap().pop().is_some());
        assert!(holds(&filled(&stream, 7 * MIB, 2), 2));
    }

    fn cached_prefixes_give_way(_) {
        let (pool, stream) = serve(0, 8 * MIB);
        let cache = KvCache::builder(&pool, 2, 2048).build().unwrap();
        let mut sequence = cache.lookup(&[]);
        sequence.grow(1024).unwrap();
        sequence.publish(&[7; 1024]).unwrap();
        drop(sequence);
        assert_eq!(stream.context().mem_get_info().unwrap(), (8 * MIB, 8 * MIB));
        assert!(holds(&filled(&stream, 8 * MIB, 2), 2));
    }

    fn the_free_memory_is_what_the_limit_and_the_gpu_leave(driver) {
        driver.set("memory", 64 * MIB);
        let context = CudaContext::new(0).unwrap();
        let _others = filled(&context.per_thread_stream(), 24 * MIB, 1);
        let (pool, stream) = serve(0, 32 * MIB);
        let _kept = filled(&stream, 4 * MIB, 1);
        drop(filled(&stream, 10 * MIB, 1));
        assert_eq!(context.mem_get_info().unwrap(), (28 * MIB, 32 * MIB));

        let child = pool.child().limit(6 * MIB).build().unwrap();
        assert_eq!(with_pool(&child, || context.mem_get_info()).unwrap(), Ok((6 * MIB, 6 * MIB)));
        // The pool itself still learns what the GPU has.
        with_pool(&child, || pool.alloc(28 * MIB)).unwrap().unwrap();

        pool.set_limit(usize::MAX).unwrap();
        assert_eq!(context.mem_get_info().unwrap(), (36 * MIB, 64 * MIB));
    }

    fn the_driver_frees_what_it_has_allocated(driver) {
        let before = filled(&CudaContext::new(0).unwrap().per_thread_stream(), MIB, 1);
        // SAFETY: the memory is not read.
        let plain = unsafe { result::malloc_sync(MIB) }.unwrap();
        let (pool, stream) = serve(0, 8 * MIB);
        drop((before, stream.null::<u8>().unwrap()));
        // SAFETY: it is freed once.
        unsafe { result::free_sync(plain) }.unwrap();
        stream.synchronize().unwrap();
        assert_eq!((driver.count("bytes"), pool.stats().live_blocks()), (0, 0));
    }

    fn plain_memory_is_ready_for_any_stream_and_freed_after_them_all(driver) {
        let (pool, stream) = serve(0, 2 * MIB);
        let other = CudaContext::new(0).unwrap().new_stream().unwrap();
        drop(filled(&stream, 2 * MIB, 1));
        // SAFETY: the memory is written within its bounds, and freed once.
        unsafe {
            let plain = result::malloc_sync(2 * MIB).unwrap();
            assert_eq!(result::malloc_sync(1).unwrap_err(), OUT_OF_MEMORY);
            result::memset_d8_async(plain, 2, 2 * MIB, other.cu_stream()).unwrap();
            result::free_sync(plain).unwrap();
        }
        assert!(holds(&filled(&stream, 2 * MIB, 3), 3));
        assert_eq!((driver.count("cuMemAlloc_v2"), pool.stats().live_bytes()), (0, 0));
    }

    fn a_gpu_without_pages_is_served_too(driver) {
        driver.set("virtual memory", 0);
        let (pool, stream) = serve(0, 8 * MIB);
        assert!(holds(&filled(&stream, 8 * MIB, 1), 1));
        assert_eq!(stream.alloc_zeros::<u8>(9 * MIB).unwrap_err(), OUT_OF_MEMORY);
        // Another device's memory is its own.
        let _second = CudaDevice::builder().capacity(16 * MIB).build().unwrap();
        assert_eq!(pool.stats().live_bytes(), 0);
    }

    fn a_child_serves_one_thread_for_a_while(_) {
        let (pool, stream) = serve(0, 16 * MIB);
        let [outer, inner] = [4, 2].map(|it| pool.child().limit(it * MIB).build().unwrap());
        let slices = with_pool(&outer, || {
            assert_eq!(stream.alloc_zeros::<u8>(5 * MIB).unwrap_err(), OUT_OF_MEMORY);
            let nested = with_pool(&inner, || filled(&stream, 1, 1)).unwrap();
            [nested, filled(&stream, 20, 1), on_another_thread(|| filled(&stream, 300, 1))]
        });
        let live = || [&inner, &outer, &pool].map(|it| it.stats().live_bytes());
        assert_eq!(live(), [1, 20, 321]);
        drop(slices);

        let panics = || with_pool(&inner, || std::panic::resume_unwind(Box::new(())));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
        let _after = filled(&stream, 4000, 1);
        assert_eq!(live(), [0, 0, 4000]);
    }

    fn each_gpu_has_its_own_pool(driver) {
        let (first, on_first) = serve(0, 4 * MIB);
        let unserved = filled(&CudaContext::new(1).unwrap().per_thread_stream(), 9 * MIB, 1);
        assert_eq!((driver.count("cuMemAllocAsync"), first.stats().live_bytes()), (1, 0));
        drop(unserved);

        let (second, on_second) = serve(1, 8 * MIB);
        let child = first.child().build().unwrap();
        let fill = || (filled(&on_first, MIB, 1), filled(&on_second, 6 * MIB, 2));
        let (x, y) = with_pool(&child, fill).unwrap();
        assert_eq!([&child, &second].map(|it| it.stats().live_bytes()), [MIB, 6 * MIB]);
        let copy = on_second.clone_dtod(&x).unwrap();
        // cudarc queues that copy with the source's context current, and so on that one's stream.
        on_first.synchronize().unwrap();
        assert!(holds(&copy, 1) && holds(&y, 2));

        // The second GPU's context is current.
        let freed = address(&x);
        drop(x);
        assert_eq!(with_pool(&child, || address(&filled(&on_first, MIB, 3))), Ok(freed));
    }

    fn what_cannot_serve_is_refused(_) {
        let (pool, _) = serve(0, 4 * MIB);
        install(&pool).unwrap();
        let stranger = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
        let for_graphs = Pool::new(CudaDevice::new(1).unwrap()).unwrap().child().for_graphs();
        for refused in [
            install(&Pool::new(CpuDevice::new().unwrap()).unwrap()),
            install(&stranger),
            install(&for_graphs.build().unwrap()),
            with_pool(&stranger, || unreachable!()),
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }

    fn a_panic_in_the_hook_is_an_error_of_that_request(_) {
        let (pool, stream) = serve(0, 2 * MIB);
        pool.on_out_of_memory(|_| panic!("no cache"));
        let kept = filled(&stream, 2 * MIB, 1);
        for _ in 0..2 {
            assert!(stream.alloc_zeros::<u8>(1).is_err());
            let error = take_error().unwrap();
            assert!(error.to_string().contains("panicked"), "{error}");
        }
        drop(kept);
        assert!(holds(&filled(&stream, 2 * MIB, 2), 2));
    }
}
