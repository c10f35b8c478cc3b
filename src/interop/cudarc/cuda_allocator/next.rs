//! The driver's own functions, behind the program's definitions of the same names.

#![allow(non_snake_case, reason = "these are the driver's names")]

use std::ffi::c_void;
use std::sync::LazyLock;

use cudarc::driver::sys::CUresult;

use super::entry::Handle;

macro_rules! next {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// As `cuda.h` says.
        pub unsafe fn $name($($argument: $type),*) -> u32 {
            type Function = Option<unsafe extern "C" fn($($type),*) -> u32>;
            static FOUND: LazyLock<Function> = LazyLock::new(|| {
                let name = concat!(stringify!($name), "\0").as_ptr().cast();
                // SAFETY: the name ends in a zero, and its type is that of `cuda.h`.
                unsafe {
                    std::mem::transmute::<*mut c_void, Function>(libc::dlsym(libc::RTLD_NEXT, name))
                }
            });
            match *FOUND {
                // SAFETY: the caller's promise.
                Some(function) => unsafe { function($($argument),*) },
                None => CUresult::CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND as u32,
            }
        }
    )*};
}

next! {
    cuMemAlloc_v2(address: *mut u64, len: usize);
    cuMemFree_v2(address: u64);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAllocAsync(address: *mut u64, len: usize, stream: Handle);
    cuMemFreeAsync(address: u64, stream: Handle);
    cuStreamBeginCapture_v2(stream: Handle, mode: u32);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuStreamDestroy_v2(stream: Handle);
}
