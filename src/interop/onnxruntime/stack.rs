//! The calling thread's stack, as numbers that are equal for the same place in the code.

use std::ffi::c_void;

/// The start of each function on the stack.
#[cfg(unix)]
#[inline(never)]
pub(super) fn frames() -> Vec<usize> {
    use std::ffi::c_int;

    type Visit = unsafe extern "C" fn(*mut c_void, *mut Vec<usize>) -> c_int;
    // The unwinder that Rust's own panics use.
    unsafe extern "C" {
        fn _Unwind_Backtrace(visit: Visit, frames: *mut c_void) -> c_int;
        fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
    }
    unsafe extern "C" fn visit(frame: *mut c_void, frames: *mut Vec<usize>) -> c_int {
        const GO_ON: c_int = 0;
        // SAFETY: the unwinder passes a frame, and the pointer that it was given.
        unsafe { (*frames).push(_Unwind_GetRegionStart(frame)) };
        GO_ON
    }

    let mut frames = Vec::new();
    // SAFETY: `visit` takes the vector, which outlives the call.
    unsafe { _Unwind_Backtrace(visit, (&raw mut frames).cast()) };
    frames
}

/// The return address of each of the innermost calls on the stack.
#[cfg(windows)]
#[inline(never)]
pub(super) fn frames() -> Vec<usize> {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn RtlCaptureStackBackTrace(skip: u32, most: u32, into: *mut c_void, hash: *mut u32)
        -> u16;
    }

    const MOST: u32 = 1024;
    let mut frames = vec![0usize; MOST as usize];
    // SAFETY: the vector has room for that many addresses, and the hash is optional.
    let count = unsafe {
        RtlCaptureStackBackTrace(0, MOST, frames.as_mut_ptr().cast(), std::ptr::null_mut())
    };
    frames.truncate(count.into());
    frames
}
