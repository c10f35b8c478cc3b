//! What the program's definitions call. Each function serves its call, or passes it on to the driver.
//!
//! Only the macro uses this module, and it may change in any release.

#![allow(missing_docs, clippy::missing_safety_doc, reason = "`cuda.h` documents each function")]

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use cudarc::driver::sys::{self, CUresult};

use super::pools::Served;
use super::{blocks, captures, foreign, loans, next, streams};
use crate::device::Stream;
use crate::device::cuda::{PER_THREAD, Queue, is_direct};
use crate::error::{Error, ErrorKind, Result, error};
use crate::pool::Pool;

/// A stream or a graph.
pub type Handle = *mut c_void;

pub(super) const SUCCESS: u32 = CUresult::CUDA_SUCCESS as u32;

thread_local!(static LAST_ERROR: Cell<Option<Error>> = const { Cell::new(None) });
// Set by `get_info`, which is how `install` sees that a call has arrived.
thread_local!(static WAS_REACHED: Cell<bool> = const { Cell::new(false) });

/// Why a pool last refused a call of this thread, with the figures. The caller, such as candle, got
/// only a code of the driver's. Each error is given once.
pub fn take_error() -> Option<Error> {
    LAST_ERROR.try_with(Cell::take).ok().flatten()
}

/// Keeps `error` for [`take_error`], and gives the driver's nearest code.
fn refuse(error: Error) -> u32 {
    let code = match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::Overflow => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        ErrorKind::Capturing => CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        ErrorKind::System => CUresult::CUDA_ERROR_UNKNOWN,
        _ => CUresult::CUDA_ERROR_NOT_PERMITTED,
    };
    let _ = LAST_ERROR.try_with(|last| last.set(Some(error)));
    code as u32
}

/// Runs the body of a definition. A panic that left it, as from a hook, would abort the process.
pub fn guarded(body: impl FnOnce() -> u32) -> u32 {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        refuse(error!(System, "the pool or its hook panicked; see the standard error"))
    })
}

/// # Errors
/// As the macro says.
pub fn install(pool: &Pool) -> Result<()> {
    let id = pool.device().id();
    let Some(queue) = pool.device().stream().and_then(Stream::downcast_ref::<Queue>) else {
        return Err(error!(InvalidInput, "{id}: the CUDA allocator needs a pool on a CUDA device"));
    };
    WAS_REACHED.set(false);
    // SAFETY: the function writes two integers, whoever defines it.
    queue.in_context(|| unsafe { sys::cuMemGetInfo_v2(&mut 0, &mut 0) })?;
    if !WAS_REACHED.get() {
        return Err(error!(
            Unavailable,
            "{id}: cudarc's calls go past the program's definitions, so the pool would serve none; \
             link the driver with cudarc's feature `dynamic-linking`, and use the macro in the \
             executable"
        ));
    }
    Served::add(pool, queue.cudarc().context())
}

pub fn or_per_thread(stream: Handle) -> Handle {
    if stream.is_null() { ptr::without_provenance_mut(PER_THREAD) } else { stream }
}

/// # Safety
/// `target` can be written.
unsafe fn answer(target: *mut u64, address: Result<u64>) -> u32 {
    match address {
        Ok(address) => {
            // SAFETY: the caller's promise.
            unsafe { target.write(address) };
            SUCCESS
        }
        Err(error) => refuse(error),
    }
}

pub unsafe fn alloc(address: *mut u64, len: usize) -> u32 {
    // SAFETY: the caller keeps to `cuda.h`.
    unsafe {
        match Served::current() {
            Some(served) if len > 0 && !address.is_null() && !is_direct() => {
                answer(address, blocks::alloc(served, len))
            }
            _ => next::cuMemAlloc_v2(address, len),
        }
    }
}

pub unsafe fn alloc_async(address: *mut u64, len: usize, handle: Handle) -> u32 {
    // SAFETY: the caller keeps to `cuda.h`.
    unsafe {
        match streams::find(handle) {
            Some((served, stream)) if len > 0 && !address.is_null() => {
                answer(address, blocks::alloc_on(served, len, &stream))
            }
            _ => next::cuMemAllocAsync(address, len, handle),
        }
    }
}

pub unsafe fn free(address: u64) -> u32 {
    if address == 0 || loans::end(address) {
        return SUCCESS;
    }
    // SAFETY: the caller keeps to `cuda.h`.
    unsafe {
        match blocks::take(address) {
            Some((served, block)) => blocks::free(served, block).map_or_else(refuse, |()| SUCCESS),
            None => next::cuMemFree_v2(address),
        }
    }
}

pub unsafe fn free_async(address: u64, handle: Handle) -> u32 {
    if address == 0 || loans::end(address) {
        return SUCCESS;
    }
    // SAFETY: the caller keeps to `cuda.h`.
    unsafe {
        match blocks::take(address) {
            Some((served, block)) => {
                blocks::free_on(served, block, handle).map_or_else(refuse, |()| SUCCESS)
            }
            None => next::cuMemFreeAsync(address, handle),
        }
    }
}

pub unsafe fn get_info(free: *mut usize, total: *mut usize) -> u32 {
    WAS_REACHED.set(true);
    // SAFETY: the caller keeps to `cuda.h`.
    let code = unsafe { next::cuMemGetInfo_v2(free, total) };
    if code == SUCCESS
        && !is_direct()
        && let Some(served) = Served::current()
    {
        // SAFETY: the driver has just written each of them, unless it is null.
        let (free, total) = unsafe { (free.as_mut(), total.as_mut()) };
        if let Some(free) = free {
            *free = blocks::room(served, *free);
        }
        if let Some(total) = total {
            *total = served.pool().state().tightest_limit().min(*total);
        }
    }
    code
}

pub unsafe fn begin_capture(handle: Handle, mode: u32) -> u32 {
    // SAFETY: the caller keeps to `cuda.h`.
    unsafe {
        let begin = || foreign::begin_capture(handle, mode);
        // `Pool::capture` and `Arena::capture` look after their own.
        if is_direct() {
            return begin();
        }
        match streams::find(handle) {
            Some((served, stream)) => {
                captures::begin(served, stream, handle, begin).unwrap_or_else(refuse)
            }
            None => begin(),
        }
    }
}

pub unsafe fn end_capture(handle: Handle, graph: *mut Handle) -> u32 {
    // SAFETY: the caller keeps to `cuda.h`.
    unsafe {
        let code = next::cuStreamEndCapture(handle, graph);
        if let Some((_, stream)) = streams::find(handle)
            && !stream.raw().is_capturing()
        {
            captures::end(&stream);
        }
        code
    }
}

pub unsafe fn destroy_stream(handle: Handle) -> u32 {
    match streams::take_over(handle) {
        Some(stream) => {
            captures::end(&stream);
            SUCCESS
        }
        // SAFETY: the caller keeps to `cuda.h`.
        None => unsafe { next::cuStreamDestroy_v2(handle) },
    }
}
