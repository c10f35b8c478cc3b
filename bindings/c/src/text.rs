//! What crosses as text: reports, recordings and sizes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;

use bytesize::ByteSize;
use device_arena::Result;

use super::boundary::{self, cleared, give, given};
use super::handles::{register, unregister};
use super::pool::da_pool;
use super::status::{da_status, error, guarded};

fn create(bytes: impl Into<Vec<u8>>) -> Result<*mut c_char> {
    let text = CString::new(bytes).map_err(|cause| error!(InvalidInput, "{cause}"))?;
    Ok(register(text.into_raw()))
}

/// The live blocks, a line for each label, largest first. Give the text to da_text_destroy.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_report(
    pool: Option<&da_pool>,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> da_status {
    guarded(|| {
        let result = cleared(text, "text")?;
        *result = create(given(pool, "pool")?.pool.report().to_string())?;
        Ok(())
    })
}

/// Starts to record the blocks served from now on, and discards any recording in progress.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_start_recording(pool: Option<&da_pool>) -> da_status {
    guarded(|| given(pool, "pool").map(|pool| pool.pool.start_recording()))
}

/// The same, but the recording starts with the blocks that are live already. Those of caches share
/// one row, "already live", which lasts to the end.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_start_recording_with_live(pool: Option<&da_pool>) -> da_status {
    guarded(|| given(pool, "pool").map(|pool| pool.pool.start_recording_with_live()))
}

/// Ends the recording, and gives its trace as the CSV that the device-arena command reads. A block
/// that is still live lasts to the end. Give the text to da_text_destroy.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_finish_recording(
    pool: Option<&da_pool>,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> da_status {
    guarded(|| {
        let (result, mut csv) = (cleared(text, "text")?, Vec::new());
        given(pool, "pool")?.pool.write_recording(&mut csv)?;
        *result = create(csv)?;
        Ok(())
    })
}

/// Ends the recording, and passes its CSV to `write` a few kilobytes at a time, which takes far less
/// memory than da_pool_finish_recording. `write` gets `context`, and returns 0 to fail the call;
/// it is then not called again. It must not throw. `is_complete` becomes 1, or 0 if the recording
/// stopped at its limit of 4,000,000 blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_write_recording(
    pool: Option<&da_pool>,
    write: Option<
        unsafe extern "C" fn(context: *mut c_void, text: *const c_char, len: usize) -> c_int,
    >,
    context: *mut c_void,
    is_complete: Option<&mut MaybeUninit<c_int>>,
) -> da_status {
    guarded(|| {
        let (pool, write) = (given(pool, "pool")?, given(write, "write")?);
        let is_complete = given(is_complete, "is_complete")?;
        // SAFETY: the header's contract.
        let target = Callback(Some(|text: &[u8]| unsafe {
            write(context, text.as_ptr().cast(), text.len()) != 0
        }));
        is_complete.write(pool.pool.write_recording(target)?.into());
        Ok(())
    })
}

/// A writer that hands its bytes to a function, which says whether it took them. `None` once it
/// has not, since a buffer in front of it tries again when it is dropped.
struct Callback<F>(Option<F>);

impl<F: Fn(&[u8]) -> bool> io::Write for Callback<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.take().filter(|write| write(bytes));
        self.0.as_ref().map(|_| bytes.len()).ok_or_else(|| io::Error::other("`write` failed"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Destroys a report or a trace, whose length must not have been changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_text_destroy(text: *mut c_char) -> da_status {
    guarded(|| {
        unregister(text, "text")?;
        // SAFETY: `create` made it, it has not been destroyed, and its length is as it was.
        drop(unsafe { CString::from_raw(text) });
        Ok(())
    })
}

/// Reads a size as the device-arena command does: "4096", "1.5 GB" or "8GiB".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_parse_size(
    text: *const c_char,
    size: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let text = given(unsafe { boundary::text(text, "text")? }, "text")?;
        match text.parse() {
            // The parser saturates.
            Ok(ByteSize(bytes)) if bytes < u64::MAX => give(size, "size", bytes as usize),
            _ => Err(error!(
                InvalidInput,
                "{text:?} is not a size below 16EiB, such as 4096 or 8GiB"
            )),
        }
    })
}
