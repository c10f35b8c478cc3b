//! The macro, which puts the driver's names on the functions of `entry`.

/// Makes a [`Pool`](crate::Pool) serve `cuMemAllocAsync` and `cuMemAlloc` in its GPU's context, from now
/// on and for as long as the process lives. That is all of candle's tensors, and all of cudarc's slices.
/// The result is a [`Result<()>`](crate::Result).
///
/// The macro defines functions, so a program can have it in only one place. For several GPUs, run that
/// place once for each:
///
/// ```no_run
/// use device_arena::{CudaDevice, Pool};
///
/// for index in 0..2 {
///     let pool = Pool::builder(CudaDevice::new(index)?).limit(8 << 30).build()?;
///     device_arena::install_cuda_allocator!(&pool)?;
/// }
/// # Ok::<(), device_arena::Error>(())
/// ```
///
/// The driver still frees what it has allocated before, and serves every other context.
/// [`cuda_allocator`](crate::interop::cuda_allocator) has child pools, errors and lending.
///
/// # Errors
/// `Unavailable` if cudarc's calls do not reach the definitions, as when it loads the driver at run
/// time. `InvalidInput` unless the pool is on a CUDA device, if it is for graphs, or if another pool
/// serves that context already.
#[macro_export]
macro_rules! install_cuda_allocator {
    ($pool:expr $(,)?) => {{
        $crate::__define_driver_functions! {
            cuMemAlloc_v2(address: *mut u64, len: usize) = alloc(address, len);
            cuMemFree_v2(address: u64) = free(address);
            cuMemGetInfo_v2(free: *mut usize, total: *mut usize) = get_info(free, total);
            cuMemAllocAsync(address: *mut u64, len: usize, stream: Handle) =
                alloc_async(address, len, stream);
            cuMemFreeAsync(address: u64, stream: Handle) = free_async(address, stream);
            cuStreamBeginCapture_v2(stream: Handle, mode: u32) = begin_capture(stream, mode);
            cuStreamEndCapture(stream: Handle, graph: *mut Handle) = end_capture(stream, graph);
            cuStreamDestroy_v2(stream: Handle) = destroy_stream(stream);

            // What C calls if it is built with `--default-stream per-thread`.
            cuMemAllocAsync_ptsz(address: *mut u64, len: usize, stream: Handle) =
                alloc_async(address, len, or_per_thread(stream));
            cuMemFreeAsync_ptsz(address: u64, stream: Handle) =
                free_async(address, or_per_thread(stream));
            cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32) =
                begin_capture(or_per_thread(stream), mode);
            cuStreamEndCapture_ptsz(stream: Handle, graph: *mut Handle) =
                end_capture(or_per_thread(stream), graph);
        }
        $crate::interop::cuda_allocator::entry::install($pool)
    }};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __define_driver_functions {
    ($($name:ident($($argument:ident: $type:ty),*) = $call:expr;)*) => {
        // A module keeps these names apart from the caller's.
        mod device_arena_driver_functions {
            use $crate::interop::cuda_allocator::entry::*;
            $(
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
                    // SAFETY: the arguments are as `cuda.h` wants them for this name.
                    guarded(|| unsafe { $call })
                }
            )*
        }
    };
}
