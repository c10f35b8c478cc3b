//! A model of cudarc's slices that sleeps in its child pool.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use device_arena::interop::cuda_allocator::{take_error, with_pool};
use device_arena::{CpuDevice, ErrorKind, Pool};

use crate::support::kernels::capture;
use crate::{MIB, filled, holds, on_another_thread, serve};

linked! {
    fn slices_and_their_graph_work_again_after_a_sleep(driver) {
        let ((pool, stream), host) = (serve(0, 16 * MIB), Pool::new(CpuDevice::new().unwrap()).unwrap());
        let model = pool.child().build().unwrap();
        // The upload is still queued when its thread ends.
        let weights = on_another_thread(|| with_pool(&model, || filled(&stream, 4 * MIB, 7)).unwrap());
        let forward = || capture(&stream, || weights.clone().clone());
        let (graph, output) = with_pool(&model, forward).unwrap();

        // SAFETY: nothing uses the slices or the graph until the pool wakes.
        let slept = unsafe { model.sleep(&host) }.unwrap();
        assert_eq!((slept.saved_bytes(), driver.count("bytes")), (8 * MIB, 0));
        let other = filled(&stream, 16 * MIB, 1);
        assert_eq!(model.wake().unwrap_err().kind(), ErrorKind::OutOfMemory);
        drop(other);

        model.wake().unwrap();
        graph.launch().unwrap();
        assert!(holds(&weights, 7) && holds(&output, 7));
    }

    fn a_sleeping_pool_refuses_new_slices_and_frees_its_own(driver) {
        driver.set("memory", 16 * MIB);
        let ((pool, stream), host) = (serve(0, usize::MAX), Pool::new(CpuDevice::new().unwrap()).unwrap());
        let model = pool.child().build().unwrap();
        let [one, other] = with_pool(&model, || [1, 2].map(|it| filled(&stream, 2 * MIB, it))).unwrap();
        // SAFETY: the slices are only dropped.
        unsafe { model.sleep(&host) }.unwrap();
        drop(filled(&stream, 8 * MIB, 3));
        assert_eq!(stream.context().mem_get_info().unwrap().0, 16 * MIB);

        let refused = with_pool(&model, || stream.alloc_zeros::<u8>(1)).unwrap().unwrap_err();
        assert_eq!(refused, DriverError(CUresult::CUDA_ERROR_NOT_PERMITTED));
        assert_eq!(take_error().unwrap().kind(), ErrorKind::Asleep);
        drop(one);
        on_another_thread(|| drop(other));
        stream.context().check_err().unwrap();
        pool.trim().unwrap();
        assert_eq!((pool.stats().live_bytes(), host.stats().live_bytes()), (0, 0));
    }

    fn discarded_slices_wake_as_zeros(_) {
        let (pool, stream) = serve(0, 16 * MIB);
        let slice = filled(&stream, MIB, 7);
        // SAFETY: nothing uses the slice meanwhile.
        unsafe { pool.sleep_discarding() }.unwrap();
        pool.wake().unwrap();
        assert!(holds(&slice, 0));
    }
}
