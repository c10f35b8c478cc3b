//! A CUDA context: making it current for a call, waiting for all its work, and freeing memory once
//! that work is done.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream};

use super::driver::{self, call, failure};
use super::life::Life;
use super::waits::Waits;
use crate::device::{DeviceId, DeviceKind};
use crate::error::{ErrorKind, Result, error};
use crate::sync::{Mutex, Rank};

/// Every stream that this crate has been shown, by context. Waiting for a context ruins the
/// captures in it, and the driver cannot list them, so these are asked first.
static STREAMS: Mutex<Vec<Known>> = Mutex::new(Rank::Leaf, Vec::new());

struct Known {
    context: usize,
    handle: usize,
    stream: Weak<CudaStream>,
    life: Arc<Life>,
}

static RETIRED: Mutex<Vec<Retired>> = Mutex::new(Rank::Leaf, Vec::new());

/// Memory that was dropped when its context could not be waited for.
struct Retired {
    _memory: Box<dyn Send>,
    context: Context,
    /// Whether the driver failed the last wait, so that the end of a capture will not help.
    has_failed: bool,
}

/// A share of cudarc's context. cudarc makes a context current whenever it drops something, and
/// leaves it so; this does not.
#[derive(Clone, Debug)]
pub(super) struct Context {
    pub id: DeviceId,
    pub waits: Arc<Waits>,
    inner: ManuallyDrop<Arc<CudaContext>>,
}

/// Gives the thread back the context and the capture mode that it had.
#[must_use]
pub(super) struct Entered {
    context: Option<sys::CUcontext>,
    mode: Option<CUstreamCaptureMode>,
}

/// The calling thread's context, or null. The driver must be loaded.
pub(crate) fn current(id: DeviceId) -> Result<sys::CUcontext> {
    let mut context = ptr::null_mut();
    // SAFETY: the driver writes one handle.
    unsafe { call!(id, cuCtxGetCurrent(&mut context))? };
    Ok(context)
}

impl Context {
    /// The primary context of the GPU that `id` counts.
    pub fn open(id: DeviceId) -> Result<Self> {
        driver::find(id)?;
        let _restore = Entered { context: Some(current(id)?), mode: None };
        let inner = CudaContext::new(id.index())
            .map_err(|cause| failure(id, "opening the context", cause.0))?;
        let waits = Waits::of(inner.cu_ctx().addr());
        Ok(Self { id, waits, inner: ManuallyDrop::new(inner) })
    }

    pub fn share(inner: &Arc<CudaContext>) -> Self {
        let id = DeviceId::new(DeviceKind::Cuda, inner.ordinal());
        Self {
            id,
            waits: Waits::of(inner.cu_ctx().addr()),
            inner: ManuallyDrop::new(inner.clone()),
        }
    }

    pub fn cudarc(&self) -> &Arc<CudaContext> {
        &self.inner
    }

    pub fn handle(&self) -> usize {
        self.inner.cu_ctx().addr()
    }

    /// Makes the context current.
    pub fn enter(&self) -> Result<Entered> {
        let previous = current(self.id)?;
        let differs = previous != self.inner.cu_ctx();
        if differs {
            // SAFETY: `self` keeps the context alive.
            unsafe { call!(self.id, cuCtxSetCurrent(self.inner.cu_ctx()))? };
        }
        Ok(Entered { context: differs.then_some(previous), mode: None })
    }

    /// As [`enter`](Self::enter), for calls that allocate or wait. By default the driver answers
    /// those by invalidating any capture in the process, even one on an unrelated stream.
    pub fn enter_relaxed(&self) -> Result<Entered> {
        let mut entered = self.enter()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver swaps one mode.
        unsafe { call!(self.id, cuThreadExchangeStreamCaptureMode(&mut mode))? };
        entered.mode = Some(mode);
        Ok(entered)
    }

    /// Gives what all handles of `stream` share.
    pub fn remember(&self, stream: &Arc<CudaStream>) -> Arc<Life> {
        let (context, handle) = (self.handle(), stream.cu_stream().addr());
        let mut streams = STREAMS.lock();
        streams.retain(|known| known.stream.strong_count() > 0 && !known.life.is_retired());
        let same = streams.iter().find(|known| (known.context, known.handle) == (context, handle));
        let life = same.map_or_else(Arc::default, |known| known.life.clone());
        if !streams.iter().any(|known| known.stream.as_ptr() == Arc::as_ptr(stream)) {
            let (stream, life) = (Arc::downgrade(stream), life.clone());
            streams.push(Known { context, handle, stream, life });
        }
        life
    }

    /// Whether `stream`, which is of this context, is being captured.
    pub fn is_capturing(&self, stream: &CudaStream, _: &Entered) -> Result<bool> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the driver writes one status.
        match unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) } {
            CUresult::CUDA_SUCCESS => {
                Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
            }
            // The legacy stream, which is unusable while a blocking stream is captured.
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            code => Err(failure(self.id, "cuStreamIsCapturing", code)),
        }
    }

    /// Fails if a capture has been announced to the context, or any known stream of it is being captured.
    pub fn refuse_captures(&self, entered: &Entered) -> Result<()> {
        let streams: Vec<_> = (STREAMS.lock().iter())
            .filter(|known| known.context == self.handle())
            .filter_map(|known| Some((known.stream.upgrade()?, known.life.clone())))
            .collect();
        let mut capturing = self.waits.are_ruled_out();
        for (stream, life) in streams {
            let Some(_alive) = life.hold() else { continue };
            capturing = capturing || self.is_capturing(&stream, entered)?;
        }
        if capturing {
            return Err(error!(
                Capturing,
                "{}: cannot wait for the GPU while a stream is being captured into a graph",
                self.id
            ));
        }
        Ok(())
    }

    /// Waits for every stream of the context.
    pub fn wait(&self, entered: &Entered) -> Result<()> {
        self.waits.run(|| {
            self.refuse_captures(entered)?;
            // SAFETY: the context is current.
            unsafe { call!(self.id, cuCtxSynchronize()) }
        })
    }

    /// Waits, and frees what was retired before. That runs deleters, so the caller should have no
    /// lock.
    pub fn synchronize(&self) -> Result<()> {
        let entered = self.enter_relaxed()?;
        let mut retired: Vec<_> =
            RETIRED.lock().extract_if(.., |it| it.context.handle() == self.handle()).collect();
        let waited = self.wait(&entered);
        if let Err(error) = &waited {
            for it in &mut retired {
                it.has_failed = error.kind() != ErrorKind::Capturing;
            }
            RETIRED.lock().extend(retired);
        }
        waited
    }

    /// Drops `memory`, with the context current, once no queued work can use it: now or, if the
    /// context cannot be waited for, when it next is.
    pub fn retire(&self, memory: Box<dyn Send>) {
        RETIRED.lock().push(Retired { _memory: memory, context: self.clone(), has_failed: false });
        if let Err(error) = self.synchronize() {
            tracing::warn!(%error, "a dropped device keeps its memory until its context is next idle");
        }
    }

    /// Frees what was retired during captures. What cannot be waited for stays.
    pub fn free_all_retired() {
        let contexts: Vec<_> = RETIRED
            .lock()
            .iter()
            .filter(|it| !it.has_failed)
            .map(|it| it.context.clone())
            .collect();
        for context in contexts {
            let _ = context.synchronize();
        }
    }

    /// As [`retire`](Self::retire), once each of `peers` has been waited for in the same way.
    pub fn retire_after(&self, mut peers: Vec<Self>, memory: Box<dyn Send>) {
        let Some(peer) = peers.pop() else { return self.retire(memory) };
        let own = self.clone();
        peer.retire(Box::new(scopeguard::guard((), move |()| own.retire_after(peers, memory))));
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let inner = unsafe { ManuallyDrop::take(&mut self.inner) };
        if let Some(last) = Arc::into_inner(inner) {
            let other = current(self.id).ok().filter(|&previous| previous != last.cu_ctx());
            let _restore = Entered { context: other, mode: None };
            drop(last);
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: each call puts back what the driver reported for this thread. Neither can fail
        // while the driver works.
        unsafe {
            if let Some(mode) = &mut self.mode {
                sys::cuThreadExchangeStreamCaptureMode(mode);
            }
            if let Some(context) = self.context {
                sys::cuCtxSetCurrent(context);
            }
        }
    }
}
