//! A stream that lasts for one piece of this crate's own work. Nobody else can capture it.

use std::ptr;

use cudarc::driver::sys::CUstream_flags;

use super::Queue;
use super::driver::call;
use crate::device::Stream;
use crate::error::Result;

impl Queue {
    /// Runs `work` with a new stream of this context, and waits for all that it has queued there.
    pub fn aside(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let (id, _entered) = (self.context.id, self.context.enter_relaxed()?);
        let (mut handle, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // cudarc's `new_stream` may wait for the whole context.
        // SAFETY: the context is current, and the driver writes one handle.
        unsafe { call!(id, cuStreamCreate(&mut handle, flags))? };
        // SAFETY: the stream is destroyed only once it is retired.
        let stream = unsafe { Stream::from_raw_cuda(self.context.cudarc(), handle.cast())? };
        let outcome = work(&stream);
        // SAFETY: `work` has ended, and nobody else queues anything on the stream.
        unsafe {
            stream.retire_cuda()?;
            call!(id, cuStreamDestroy_v2(handle))?;
        }
        outcome
    }
}
