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
    /// Whether it stands only for work outside any capture.
    pub is_eager: bool,
}

impl Fence {
    /// A record that fails now is tried again later, which only waits for more.
    pub fn now(stream: Stream, is_eager: bool) -> Self {
        let event =
            (!stream.raw().is_capturing()).then(|| stream.raw().record_at_free().ok()).flatten();
        let point = (event.is_none() && !is_eager).then(|| stream.raw().capture_point()).flatten();
        Self { stream, event, point, is_eager }
    }

    pub fn later(stream: Stream) -> Self {
        Self { stream, event: None, point: None, is_eager: true }
    }

    /// Whether the device has passed the point, after a wait on the host if `wait` is set. The
    /// driver does not say how far a stream has come while that is being captured.
    pub fn has_passed(&mut self, wait: bool) -> Result<bool> {
        let steady = self.stream.hold_off_captures();
        if self.stream.raw().is_capturing() {
            return Ok(self.is_eager && self.stream.is_drained());
        }
        let event = match &mut self.event {
            Some(event) => event,
            none => match self.stream.raw().record() {
                Ok(event) => none.insert(event),
                Err(error) if error.kind() == ErrorKind::Capturing => return Ok(false),
                Err(error) => return Err(error),
            },
        };
        drop(steady);
        if wait { event.wait().map(|()| true) } else { event.is_done() }
    }
}
