//! What crosses as text: reports, recordings and sizes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;

use bytesize::ByteSize;

use super::boundary::{self, cleared, give, given};
use super::handles::{register, unregister};
use super::pool::da_pool;
use super::status::{da_status, error, guarded};

/// The live blocks, a line for each label, largest first. Give the text to da_text_destroy.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_report(
    pool: Option<&da_pool>,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> da_status {
    guarded(|| {
        let result = cleared(text, "text")?;
        let report = CString::new(given(pool, "pool")?.pool.report().to_string());
        *result = register(report.map_err(|cause| error!(InvalidInput, "{cause}"))?.into_raw());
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

/// Ends the recording, and passes its trace to `write` a few kilobytes at a time, as the CSV that the
/// device-arena command reads. A block that is still live lasts to the end. `write` gets `context`,
/// and returns 0 to fail the call; it is then not called again. It must not throw.
///
/// A recording stops after 4,000,000 blocks. Those are written, and the status is DA_OVERFLOW.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_write_recording(
    pool: Option<&da_pool>,
    write: Option<
        unsafe extern "C" fn(context: *mut c_void, text: *const c_char, len: usize) -> c_int,
    >,
    context: *mut c_void,
) -> da_status {
    guarded(|| {
        let (pool, write) = (given(pool, "pool")?, given(write, "write")?);
        // SAFETY: the header's contract.
        let target = Callback(Some(|text: &[u8]| unsafe {
            write(context, text.as_ptr().cast(), text.len()) != 0
        }));
        pool.pool.write_recording(target)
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

/// Destroys a report, whose length must not have been changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_text_destroy(text: *mut c_char) -> da_status {
    guarded(|| {
        unregister(text, "text")?;
        // SAFETY: `da_pool_report` made it, it has not been destroyed, and its length is as it was.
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
