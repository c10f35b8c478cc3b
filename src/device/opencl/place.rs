//! The context and queue that a device works in, and queueing a command there.

use std::sync::Arc;

use opencl3::context::Context;
use opencl3::event::Event;
use opencl3::types::{cl_command_queue, cl_event, cl_int};

use super::queue::queue_of;
use super::{Counted, failure};
use crate::align::Alignment;
use crate::device::{DeviceId, Stream};
use crate::error::Result;

/// Where a device is, before it has memory.
#[derive(Debug)]
pub(super) struct Place {
    pub id: DeviceId,
    pub alignment: Alignment,
    /// What the driver asks of the start of a sub-buffer. It divides `alignment`.
    pub sub_buffer_alignment: Alignment,
    /// An OpenCL queue of `context`.
    pub stream: Stream,
    pub context: Arc<Counted<Context>>,
}

impl Place {
    /// Queues the command that `call` makes. `name` is for its error.
    pub fn enqueue(
        &self,
        name: &str,
        stream: &Stream,
        call: impl FnOnce(cl_command_queue) -> Result<cl_event, cl_int>,
    ) -> Result<()> {
        call(queue_of(stream)?.get())
            .map(|event| drop(Counted::new(Event::new(event))))
            .map_err(failure(self.id, name))
    }
}
