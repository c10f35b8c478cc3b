//! Capturing a stream into a graph, and replaying that.

use std::mem::ManuallyDrop;

use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use scopeguard::ScopeGuard;

use super::Queue;
use super::context::Context;
use super::driver::failure;
use crate::error::{Result, error};

/// cudarc's graph, without its habit of leaving a context current.
pub(crate) struct Executable {
    graph: ManuallyDrop<CudaGraph>,
    context: Context,
}

// SAFETY: the driver's graphs may be used from any thread, by one at a time, and this is not
// `Sync`.
unsafe impl Send for Executable {}

impl Executable {
    /// Captures what `work` queues on `stream`, with its context current. The capture ends even if
    /// `work` panics.
    pub fn capture<T>(stream: &Queue, work: impl FnOnce() -> T) -> (Result<Self>, Option<T>) {
        let mut output = None;
        (Self::record(stream, || output = Some(work())), output)
    }

    fn record(stream: &Queue, work: impl FnOnce()) -> Result<Self> {
        let (context, id) = (stream.context.clone(), stream.context.id);
        if stream.is_legacy() {
            return Err(error!(InvalidInput, "{id}: the default stream cannot be captured"));
        }
        let (_entered, _announced) = (context.enter()?, stream.announce_capture());
        stream.refuse_capture("begin a capture")?;
        (stream.cudarc().begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
            .map_err(|cause| failure(id, "beginning a capture", cause.0))?;
        let end = || stream.cudarc().end_capture(CUgraphInstantiate_flags(0));
        let unwinding = scopeguard::guard((), |()| drop(end()));
        work();
        ScopeGuard::into_inner(unwinding);
        let graph = end().map_err(|cause| failure(id, "ending a capture", cause.0))?;
        let graph = graph.ok_or_else(|| error!(Capturing, "{id}: the capture gave no graph"))?;
        Ok(Self { graph: ManuallyDrop::new(graph), context })
    }

    pub fn launch(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        self.graph.launch().map_err(|cause| failure(self.context.id, "launching a graph", cause.0))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let _entered = self.context.enter_relaxed();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.graph) };
    }
}
