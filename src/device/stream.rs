//! Streams: queues of work that a device runs in order, some time after they were asked for.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::GraphRecord;
#[cfg(feature = "cuda")]
use super::cuda::{Pass, Queue};
use crate::error::{ErrorKind, Result, error};

/// A CUDA stream or an OpenCL command queue. It lives as long as any clone of this handle, and a
/// block keeps one for every stream that it is used on.
///
/// [`Device::stream`](super::Device::stream) gives a device's own. Each GPU back end converts its
/// driver's streams.
#[derive(Clone)]
pub struct Stream(pub(super) Arc<dyn RawStream>);

/// While this lives, no capture that this crate makes begins or ends in a stream's context, and no
/// other is announced.
#[must_use]
pub(crate) struct Steady<'a> {
    #[cfg(feature = "cuda")]
    _pass: Option<Pass<'a>>,
    _stream: PhantomData<&'a Stream>,
}

/// What a back end implements to provide a [`Stream`].
///
/// # Safety
/// Memory is reused on the strength of these methods, so each must do what it says. The stream
/// runs its work in order, whichever thread queued it.
pub unsafe trait RawStream: Any + Send + Sync {
    /// A number that no other live stream of the same context has, such as the driver's handle.
    fn handle(&self) -> usize;

    /// A number shared by exactly those streams that can work on each other's memory, such as the
    /// driver's handle of their context.
    fn context(&self) -> usize;

    /// Marks the end of the work queued so far.
    ///
    /// # Errors
    /// `Capturing` during graph capture; `System` if the driver fails.
    fn record(&self) -> Result<Box<dyn Event>>;

    /// Makes later work on this stream wait for what `other`, of the same context, has queued so
    /// far. The host need not wait.
    ///
    /// # Errors
    /// `Capturing` if that would cross the edge of a graph capture; `System` if the driver fails.
    fn wait_for(&self, other: &Stream) -> Result<()>;

    /// Whether work queued now goes into a graph instead of running.
    fn is_capturing(&self) -> bool {
        false
    }

    /// As [`record`](Self::record), while a block that was used on the stream is being freed. Even
    /// a stream that its owner may destroy early is still alive then.
    ///
    /// # Errors
    /// As `record`.
    fn record_at_free(&self) -> Result<Box<dyn Event>> {
        self.record()
    }

    /// Marks the end of the work captured so far. `None` outside a capture, or if it cannot tell.
    fn capture_point(&self) -> Option<CapturePoint> {
        None
    }

    /// Whether this stream is in the capture of `point`, and its next work will come after that.
    fn has_passed(&self, point: &CapturePoint) -> bool {
        let _ = point;
        false
    }
}

/// A point in a stream's work inside a graph capture, where no [`Event`] can be asked about.
///
/// It is opaque: a [`RawStream`] that wraps another passes it on unchanged.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct CapturePoint {
    /// The driver's number for the capture.
    pub(crate) capture: u64,
    /// The last nodes of the graph before the point.
    pub(crate) nodes: Vec<usize>,
}

/// A point in a stream's work.
pub trait Event: Send {
    /// Whether the device has passed the point.
    ///
    /// # Errors
    /// `System` if the driver fails.
    fn is_done(&self) -> Result<bool>;

    /// Waits until the device has passed the point.
    ///
    /// # Errors
    /// `System` if the driver fails.
    fn wait(&self) -> Result<()>;
}

impl Stream {
    /// Wraps a back end's stream.
    pub fn new(raw: impl RawStream) -> Self {
        Self(Arc::new(raw))
    }

    /// The back end's stream, if it is a `T`.
    pub fn downcast_ref<T: RawStream>(&self) -> Option<&T> {
        (&*self.0 as &dyn Any).downcast_ref()
    }

    /// Waits for all the work queued so far.
    ///
    /// # Errors
    /// `Capturing` during graph capture; `System` if the driver fails.
    pub fn synchronize(&self) -> Result<()> {
        self.0.record()?.wait()
    }

    pub(crate) fn hold_off_captures(&self) -> Steady<'_> {
        Steady {
            #[cfg(feature = "cuda")]
            _pass: self.downcast_ref().map(Queue::pass),
            _stream: PhantomData,
        }
    }

    /// Makes later work on this stream follow what `earlier` has queued. The host waits only if this
    /// one is being captured, and so cannot wait for anything outside its graph.
    pub(crate) fn follow(&self, earlier: &Self) -> Result<()> {
        let steady = self.hold_off_captures();
        match self.0.wait_for(earlier) {
            Err(error) if error.kind() == ErrorKind::Capturing => earlier.wait_on_host(steady),
            other => other,
        }
    }

    /// The same for the work that `earlier` has outside any capture. While there is a capture, the host
    /// waits: another thread may join this stream to it at any moment, and a wait that is queued would
    /// then ruin the graph or become part of it.
    pub(crate) fn follow_outside_captures(&self, earlier: &Self) -> Result<()> {
        let steady = self.hold_off_captures();
        if earlier.is_out_of_reach() {
            return Err(error!(
                Capturing,
                "cannot wait for {earlier:?}, which last used the pages, during its capture"
            ));
        }
        if GraphRecord::any_can_reach(self) {
            return earlier.wait_on_host(steady);
        }
        self.follow(earlier)
    }

    /// Waits for the work that it has outside any capture. Captures may begin during the wait.
    fn wait_on_host(&self, steady: Steady<'_>) -> Result<()> {
        if self.is_drained() {
            return Ok(());
        }
        let end = self.0.record()?;
        drop(steady);
        end.wait()
    }

    /// Whether it is being captured, and is known to have no unfinished work outside that capture.
    pub(crate) fn is_drained(&self) -> bool {
        GraphRecord::begun_on(self).is_some()
    }

    /// Whether a capture keeps anyone from waiting for the work that it has outside that capture.
    pub(crate) fn is_out_of_reach(&self) -> bool {
        let _steady = self.hold_off_captures();
        self.0.is_capturing() && !self.is_drained()
    }

    /// Whether a capture that this crate was told of rules out a wait for its whole context.
    pub(crate) fn is_context_out_of_reach(&self) -> bool {
        let is_near = GraphRecord::any_can_reach(self);
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.downcast_ref::<Queue>() {
            return is_near && !queue.can_wait_for_context();
        }
        is_near
    }

    /// Runs `work` with a stream of this context that nobody can capture. What it queues there comes
    /// before this stream's later work.
    pub(crate) fn aside(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.downcast_ref::<Queue>() {
            return queue.aside(work);
        }
        work(self)
    }

    /// The driver's number for the capture that it is in, if the driver tells.
    pub(crate) fn capture_id(&self) -> Option<u64> {
        #[cfg(feature = "cuda")]
        return self.downcast_ref().and_then(Queue::capture_id);
        #[cfg(not(feature = "cuda"))]
        None
    }

    /// An equal handle, for keeping. It does not count as a user's for
    /// [`is_abandoned`](Self::is_abandoned).
    pub(crate) fn to_remember(&self) -> Self {
        #[cfg(feature = "cuda")]
        if let Some(remembered) = self.downcast_ref().and_then(Queue::to_remember) {
            return Self(remembered);
        }
        self.clone()
    }

    /// Whether nobody can queue work on it any more, though some may be unfinished.
    pub(crate) fn is_abandoned(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.downcast_ref().is_some_and(Queue::is_abandoned);
        #[cfg(not(feature = "cuda"))]
        false
    }

    /// Whether its work has finished for good.
    pub(crate) fn is_retired(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.downcast_ref().is_some_and(Queue::is_retired);
        #[cfg(not(feature = "cuda"))]
        false
    }

    pub(crate) fn shares_back_end_with(&self, other: &Self) -> bool {
        self.context().0 == other.context().0
    }

    pub(crate) fn shares_context_with(&self, other: &Self) -> bool {
        self.context() == other.context()
    }

    /// Implies equality, and is cheaper.
    #[inline]
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn raw(&self) -> &dyn RawStream {
        &*self.0
    }

    /// Checks that `stream` can work on the memory of a device whose own stream is `own`.
    pub(crate) fn check(own: Option<&Self>, stream: &Self) -> Result<()> {
        if own.is_some_and(|own| own.shares_context_with(stream)) {
            return Ok(());
        }
        Err(error!(InvalidInput, "the stream belongs to another device or context than the memory"))
    }

    fn context(&self) -> (std::any::TypeId, usize) {
        ((&*self.0 as &dyn Any).type_id(), self.0.context())
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.is_clone_of(other)
            || (self.0.handle() == other.0.handle() && self.context() == other.context())
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x})", self.0.handle())
    }
}
