//! Waiting for the work that a stream has queued on memory.

#![forbid(unsafe_code)]

use crate::device::{CapturePoint, Event, Stream};
use crate::error::{ErrorKind, Result};

/// A point in a stream's work. Until it has an event, any point from now on will do.
pub(crate) struct Fence {
    pub stream: Stream,
    pub event: Option<Box<dyn Event>>,
    /// Where it is in a capture, which takes no event.
    pub point: Option<CapturePoint>,
}

impl Fence {
    /// A record that fails now is tried again later, which only waits for more.
    pub fn now(stream: Stream) -> Self {
        let event =
            (!stream.raw().is_capturing()).then(|| stream.raw().record_at_free().ok()).flatten();
        let point = event.is_none().then(|| stream.raw().capture_point()).flatten();
        Self { stream, event, point }
    }

    pub fn later(stream: Stream) -> Self {
        Self { stream, event: None, point: None }
    }

    /// Whether the device has passed the point, after a wait on the host if `wait` is set. The
    /// driver does not say how far a stream has come while that is being captured.
    pub fn has_passed(&mut self, wait: bool) -> Result<bool> {
        if self.stream.raw().is_capturing() {
            return Ok(false);
        }
        let event = match &mut self.event {
            Some(event) => event,
            none => none.insert(self.stream.raw().record()?),
        };
        if wait { event.wait().map(|()| true) } else { event.is_done() }
    }
}

/// Makes later work on `stream` follow what `earlier` has queued. The host waits only if `stream`
/// is being captured, and so cannot wait for anything outside its graph.
pub(crate) fn order_after(stream: &Stream, earlier: &Stream) -> Result<()> {
    match stream.raw().wait_for(earlier) {
        Err(error) if error.kind() == ErrorKind::Capturing && !earlier.raw().is_capturing() => {
            earlier.synchronize()
        }
        other => other,
    }
}
