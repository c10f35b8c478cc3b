//! Capturing a stream into a graph, and replaying that.

use std::mem::ManuallyDrop;

use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use scopeguard::ScopeGuard;

use super::Queue;
use super::context::Context;
use super::driver::{directly, failure};
use super::waits::Announcement;
use crate::device::{GraphHold, GraphRecord, Stream};
use crate::error::{Error, Result, error};

/// cudarc's graph, without its habit of leaving a context current, and with the blocks that it uses.
pub(crate) struct Executable {
    graph: ManuallyDrop<CudaGraph>,
    hold: GraphHold,
    stream: Stream,
    context: Context,
}

// SAFETY: the driver's graphs may be used from any thread, by one at a time, and this is not
// `Sync`.
unsafe impl Send for Executable {}

impl Executable {
    /// Captures what `work` queues on `stream`, with its context current. What `allocator` serves
    /// meanwhile is the graph's scratch memory. The capture ends even if `work` panics.
    pub fn capture<T, E: From<Error>>(
        stream: &Stream,
        allocator: usize,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Self, T), E> {
        let mut output = None;
        let executable = Self::record(stream, allocator, || output = Some(work()));
        // The error of `work` may be the cause of the capture's.
        let (output, executable) = (output.transpose()?, executable?);
        Ok((executable, output.expect("a graph comes of work that has run")))
    }

    fn record(stream: &Stream, allocator: usize, work: impl FnOnce()) -> Result<Self> {
        let queue = Queue::of(stream)?;
        let (context, id) = (queue.context.clone(), queue.context.id);
        if queue.is_legacy() {
            return Err(error!(InvalidInput, "{id}: the default stream cannot be captured"));
        }
        let (_entered, announcement) = (context.enter()?, Announcement::new());
        // Nobody can ask how far a captured stream has come, so it starts with no work left. The
        // first wait spares other threads from being held up by the second.
        let drain = || queue.finish(|queue| queue.refuse_capture("begin a capture"));
        drain()?;
        let alone = queue.close_gate();
        drain()?;
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        directly(|| queue.cudarc().begin_capture(mode))
            .map_err(|cause| failure(id, "beginning a capture", cause.0))?;
        let (under_way, hold) = GraphRecord::manage(stream, allocator);
        drop(alone);
        announcement.wait_for_passes();

        let end = |under_way| {
            let _alone = queue.close_gate();
            let graph = queue.cudarc().end_capture(CUgraphInstantiate_flags(0));
            drop(under_way);
            graph
        };
        let unwinding = scopeguard::guard(under_way, |under_way| drop(end(under_way)));
        work();
        let graph = end(ScopeGuard::into_inner(unwinding))
            .map_err(|cause| failure(id, "ending a capture", cause.0))?;
        let graph = graph.ok_or_else(|| error!(Capturing, "{id}: the capture gave no graph"))?;
        hold.0.check_memory()?;
        Ok(Self { graph: ManuallyDrop::new(graph), hold, stream: stream.clone(), context })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Has every replay follow the work on `stream`.
    pub fn follow(&self, stream: &Stream) {
        self.hold.0.add_memory(stream, false);
    }

    pub fn launch(&self) -> Result<()> {
        let _steady = self.stream.hold_off_captures();
        Queue::of(&self.stream)?.refuse_capture("launch a graph")?;
        let (id, _entered) = (self.context.id, self.context.enter()?);
        let launch = || self.graph.launch();
        self.hold.0.replay(|| launch().map_err(|cause| failure(id, "launching a graph", cause.0)))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let _entered = self.context.enter_relaxed();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.graph) };
    }
}
