//! In-order command queues as streams, and their events.

use std::ptr;
use std::sync::{Arc, Weak};

use opencl3::command_queue::{self as cl, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::event::{CL_COMPLETE, Event as ClEvent};

use super::{Counted, failure};
use crate::device::{Event, RawStream, Stream};
use crate::error::{Result, error};
use crate::sync::{Mutex, Rank};

const BACK_END: &str = "opencl";

/// Every queue that is a [`Stream`], by context. OpenCL cannot wait for a whole context.
static QUEUES: Mutex<Vec<(usize, Weak<Counted<CommandQueue>>)>> =
    Mutex::new(Rank::Leaf, Vec::new());

struct Queue {
    queue: Arc<Counted<CommandQueue>>,
    context: usize,
}

struct Marker(Counted<ClEvent>);

impl Stream {
    /// Shares one of opencl3's queues, and holds a reference of its own to it.
    ///
    /// While the stream lives, [`synchronize`](crate::Device::synchronize) on any device of its
    /// context waits for it too.
    ///
    /// # Errors
    /// `InvalidInput` for an out-of-order queue; `System` if the driver fails.
    pub fn from_opencl(queue: &CommandQueue) -> Result<Self> {
        let properties = queue.properties().map_err(failure(BACK_END, "clGetCommandQueueInfo"))?;
        if properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            return Err(error!(InvalidInput, "an out-of-order queue cannot order memory's reuse"));
        }
        let context = queue.context().map_err(failure(BACK_END, "clGetCommandQueueInfo"))?.addr();
        // SAFETY: the driver has just answered for the queue.
        unsafe { cl::retain_command_queue(queue.get()) }
            .map_err(failure(BACK_END, "clRetainCommandQueue"))?;
        let queue = CommandQueue::new(queue.get(), queue.max_work_item_dimensions());
        let queue = Arc::new(Counted::new(queue));
        let mut known = QUEUES.lock();
        known.retain(|(_, queue)| queue.strong_count() > 0);
        known.push((context, Arc::downgrade(&queue)));
        Ok(Self::new(Queue { queue, context }))
    }

    /// opencl3's queue, if this is an OpenCL stream.
    pub fn as_opencl(&self) -> Option<&CommandQueue> {
        self.downcast_ref::<Queue>().map(|own| &**own.queue)
    }
}

pub(super) fn queue_of(stream: &Stream) -> Result<&CommandQueue> {
    stream.as_opencl().ok_or_else(|| error!(InvalidInput, "{stream:?} is not an OpenCL queue"))
}

/// Waits for every known queue of the context that `stream` is in.
pub(super) fn finish_context(stream: &Stream) -> Result<()> {
    let queues: Vec<_> = (QUEUES.lock().iter())
        .filter(|(context, _)| *context == stream.raw().context())
        .filter_map(|(_, queue)| queue.upgrade())
        .collect();
    queues.iter().try_for_each(|queue| queue.finish().map_err(failure(BACK_END, "clFinish")))
}

fn mark(queue: &CommandQueue) -> Result<Marker> {
    // SAFETY: the queue is alive, and the wait list is empty.
    let event = unsafe { cl::enqueue_marker_with_wait_list(queue.get(), 0, ptr::null()) }
        .map_err(failure(BACK_END, "clEnqueueMarkerWithWaitList"))?;
    let marker = Marker(Counted::new(ClEvent::new(event)));
    // Until it is flushed a queue need never start, and another queue may not wait for it.
    queue.flush().map_err(failure(BACK_END, "clFlush"))?;
    Ok(marker)
}

// SAFETY: only in-order queues are accepted. A queue keeps its context, and so that handle, alive.
unsafe impl RawStream for Queue {
    fn handle(&self) -> usize {
        self.queue.get().addr()
    }

    fn context(&self) -> usize {
        self.context
    }

    fn record(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(mark(&self.queue)?))
    }

    fn wait_for(&self, other: &Stream) -> Result<()> {
        let marker = mark(queue_of(other)?)?;
        // SAFETY: the queue and the one event in the list are alive.
        unsafe { cl::enqueue_barrier_with_wait_list(self.queue.get(), 1, &marker.0.get()) }
            .map(|event| drop(Counted::new(ClEvent::new(event))))
            .map_err(failure(BACK_END, "clEnqueueBarrierWithWaitList"))
    }
}

impl Event for Marker {
    fn is_done(&self) -> Result<bool> {
        match self.0.command_execution_status().map_err(failure(BACK_END, "clGetEventInfo"))?.0 {
            code @ ..0 => Err(failure(BACK_END, "queued work")(code)),
            status => Ok(status == CL_COMPLETE),
        }
    }

    fn wait(&self) -> Result<()> {
        self.0.wait().map_err(failure(BACK_END, "clWaitForEvents"))
    }
}
