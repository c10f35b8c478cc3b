//! Following a stream of another context than the pool's, without ruining or joining its capture.

use std::ptr;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};
use cudarc::driver::sys::{CUstreamCaptureMode, CUstreamCaptureStatus};
use parking_lot::RwLock;

use super::entry::Handle;
use super::next;
use crate::device::DeviceId;
use crate::device::cuda::{call, current};
use crate::error::Result;

/// Keeps a capture from beginning between the question whether there is one, and an event's record.
static BEGINNING: RwLock<()> = RwLock::new(());

/// # Safety
/// As `cuStreamBeginCapture`.
pub unsafe fn begin_capture(handle: Handle, mode: u32) -> u32 {
    let _alone = BEGINNING.write();
    // SAFETY: the caller's promise.
    unsafe { next::cuStreamBeginCapture_v2(handle, mode) }
}

/// An event that is in no capture.
pub struct Event {
    pub raw: sys::CUevent,
    /// The GPU that errors name.
    id: DeviceId,
}

impl Event {
    /// One behind the stream's work so far. `None` if the stream is in a capture.
    ///
    /// # Safety
    /// `handle` is a default stream's, or that of a live stream.
    pub unsafe fn record(id: DeviceId, handle: Handle) -> Result<Option<Self>> {
        let (_no_beginning, stream) = (BEGINNING.read(), handle.cast());
        let eager = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut status, mut context, mut raw) = (eager, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is alive, and so is its context. Each call writes one value.
        unsafe {
            let code = sys::cuStreamIsCapturing(stream, &mut status);
            if code != CUresult::CUDA_SUCCESS || status != eager {
                return Ok(None);
            }
            call!(id, cuStreamGetCtx(stream, &mut context))?;
            let _back = scopeguard::guard(current(id)?, |before| _ = sys::cuCtxSetCurrent(before));
            call!(id, cuCtxSetCurrent(context))?;
            call!(id, cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let event = Self { raw, id };
            call!(id, cuEventRecord(raw, stream))?;
            Ok(Some(event))
        }
    }

    /// Waits on the host, in the mode in which that ruins no capture.
    pub fn wait(&self) -> Result<()> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the event is alive, and each exchange swaps one mode.
        unsafe {
            call!(self.id, cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let waited = call!(self.id, cuEventSynchronize(self.raw));
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            waited
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the event, and a queued wait outlasts it.
        unsafe { sys::cuEventDestroy_v2(self.raw) };
    }
}
