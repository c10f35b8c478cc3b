//! Weights in a mapped file.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::path::Path;

use device_arena::{Alignment, Result, Weights};

use super::boundary::{self, address, give, given};
use super::handles::{create, destroy};
use super::status::{da_status, error, guarded};

/// A mapped file of weights, which is read-only. Any number of threads may use it at once.
pub struct da_weights(Weights<'static>);

/// # Safety
/// `start` is null, or a C string that stays unchanged for `'a`.
unsafe fn path_at<'a>(start: *const c_char) -> Result<&'a Path> {
    #[cfg(unix)]
    if !start.is_null() {
        use std::os::unix::ffi::OsStrExt;
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::ffi::CStr::from_ptr(start) }.to_bytes();
        return Ok(Path::new(std::ffi::OsStr::from_bytes(bytes)));
    }
    // SAFETY: the caller's promise.
    given(unsafe { boundary::text(start, "path")? }, "path").map(Path::new)
}

/// Maps the file at `path`, which on Windows is UTF-8. Its pages are read when they are first used.
/// Nothing, in this process or another, may change or shorten the file while it is mapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_weights_map(
    path: *const c_char,
    weights: Option<&mut MaybeUninit<*mut da_weights>>,
) -> da_status {
    guarded(|| {
        let result = boundary::cleared(weights, "weights")?;
        // SAFETY: the header's contract, and this function's.
        *result = create(da_weights(unsafe { Weights::map(path_at(path)?)? }));
        Ok(())
    })
}

/// The length of the file.
#[unsafe(no_mangle)]
pub extern "C" fn da_weights_size(
    weights: Option<&da_weights>,
    size: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(size, "size", given(weights, "weights")?.0.block().len()))
}

/// The `size` bytes that start `offset` bytes in. It is an error if they run past the end of the file,
/// or if their address is no multiple of `alignment`, which is 1 by default.
#[unsafe(no_mangle)]
pub extern "C" fn da_weights_view(
    weights: Option<&da_weights>,
    offset: usize,
    size: usize,
    alignment: usize,
    data: Option<&mut MaybeUninit<*const c_void>>,
) -> da_status {
    guarded(|| {
        let result = given(data, "data")?.write(std::ptr::null());
        let alignment = boundary::alignment(alignment)?.unwrap_or(Alignment::ONE);
        let file = given(weights, "weights")?.0.block();
        let start = address(file.narrow(offset..offset.saturating_add(size))?.data())?;
        if !alignment.is_aligned(start.addr()) {
            return Err(error!(
                InvalidInput,
                "the weights at offset {offset} are not aligned to {alignment} bytes: copy them"
            ));
        }
        *result = start.cast_const();
        Ok(())
    })
}

/// Unmaps the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_weights_destroy(weights: *mut da_weights) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(weights, "weights") })
}
