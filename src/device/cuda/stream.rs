//! CUDA streams and events, and the work that this crate queues on them.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream};

use super::context::{Context, Entered};
use super::driver::{call, check};
use super::gate::{Alone, Pass};
use super::life::Life;
use super::nodes::{self, Captured, Passed};
use super::waits::{Announcement, expect_capture};
use crate::device::{CapturePoint, DeviceId, DeviceKind, Event, RawStream, Stream};
use crate::error::{Result, error};
use crate::sync::Mutex;

/// `CU_STREAM_LEGACY`. The driver functions that this crate calls take null to mean the same.
const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`.
pub(crate) const PER_THREAD: usize = 2;

pub(crate) struct Queue {
    /// Where this crate queues its own work and events.
    stream: ManuallyDrop<Arc<CudaStream>>,
    /// For a thread's default stream: the handle by which that thread, and no other, can name it.
    per_thread: Option<Arc<CudaStream>>,
    /// What tells this stream from the others of its context.
    handle: usize,
    pub(super) context: Context,
    passed: Mutex<Passed>,
    /// Whether its owner may destroy it while a pool still has memory that was freed on it.
    transient: bool,
    /// Whether whoever queues work on it has a share of `stream`.
    is_counted: bool,
    life: Arc<Life>,
    /// Set once its owner has left it to this handle to destroy.
    destroy: OnceLock<fn(sys::CUstream)>,
}

/// The end of a retired stream's work.
struct Finished;

/// The end of a transient stream's work, which only a wait for the whole context can find.
struct NextWait {
    number: u64,
    context: Context,
}

struct Marker {
    event: sys::CUevent,
    context: Context,
}

// SAFETY: the driver's events may be used from any thread.
unsafe impl Send for Marker {}

impl Stream {
    /// Shares one of cudarc's streams. Its `per_thread_stream` gives [that of the calling
    /// thread](Self::per_thread_cuda).
    ///
    /// From now on, whatever would wait for the whole context fails with `Capturing` while this
    /// stream is being captured, and so does not ruin the capture.
    ///
    /// # Errors
    /// None. Every stream of cudarc's can be shared.
    pub fn from_cuda(stream: &Arc<CudaStream>) -> Result<Self> {
        let mut queue = Queue::known(stream);
        queue.is_counted = !queue.is_legacy();
        Ok(Self::new(queue))
    }

    /// Shares a `cudaStream_t` that another library made. Null is the legacy default stream, and
    /// `cudaStreamPerThread` is [that of the calling thread](Self::per_thread_cuda).
    ///
    /// # Errors
    /// As [`from_cuda`](Self::from_cuda).
    ///
    /// # Safety
    /// `handle` is a stream of `context`, and lives until it is [retired](Self::retire_cuda) or every
    /// clone of the result is dropped. Memory that was used on the stream keeps a clone.
    pub unsafe fn from_raw_cuda(context: &Arc<CudaContext>, handle: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        let stream = unsafe { context.wrap_borrowed_stream(handle.cast()) };
        Ok(Self::new(Queue::known(&stream)))
    }

    /// As [`from_raw_cuda`](Self::from_raw_cuda), for a stream that its owner may destroy as soon
    /// as its pool blocks are freed.
    ///
    /// A pool then cannot ask how far the stream has come, so memory that was freed on it serves
    /// other streams only after a wait for the whole context. A block of an ordinary pool that is
    /// dropped while this stream is captured is not kept for the graph.
    ///
    /// # Errors
    /// As [`from_cuda`](Self::from_cuda).
    ///
    /// # Safety
    /// `handle` is a stream of `context`. It outlives the pool blocks that are used on it, and is
    /// alive whenever the result is passed to this crate. Nothing but pool blocks is used on it,
    /// and each capture on it has a [`begin_capture`](crate::Pool::begin_capture).
    pub unsafe fn transient_cuda(context: &Arc<CudaContext>, handle: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        let stream = unsafe { context.wrap_borrowed_stream(handle.cast()) };
        if is_per_thread(&stream) {
            return Ok(Self::per_thread_cuda(context));
        }
        let mut queue = Queue::new(stream, Context::share(context));
        queue.transient = true;
        Ok(Self::new(queue))
    }

    /// The legacy default stream of the primary context of GPU `index`, which is where a program
    /// on CUDA's runtime queues work that names no stream.
    ///
    /// Unlike cudarc's `CudaContext::new`, this does not panic without a driver, and leaves the
    /// thread's current context as it was.
    ///
    /// # Errors
    /// `Unavailable` without a driver or that GPU, and in a forked child; `System`.
    pub fn legacy_cuda(index: usize) -> Result<Self> {
        let context = Context::open(DeviceId::new(DeviceKind::Cuda, index))?;
        Self::from_cuda(&context.cudarc().default_stream())
    }

    /// The per-thread default stream of the calling thread, whichever thread later uses the result.
    ///
    /// No other thread can name that stream. So this crate's own fills and copies, and other threads'
    /// events, go to the legacy stream, which is also what [`as_cuda`](Self::as_cuda) gives. That one
    /// comes after the earlier work of every thread's default stream, and before their later work.
    pub fn per_thread_cuda(context: &Arc<CudaContext>) -> Self {
        Self::new(Queue::of_this_thread(context))
    }

    /// Waits for the stream, and has every pool, arena and cache forget it, so that its owner can
    /// destroy it at once.
    ///
    /// Blocks that belong to it can still be dropped, or [used on](crate::BlockOf::use_on) another
    /// stream. Their own fills and copies fail.
    ///
    /// # Errors
    /// `InvalidInput` for a default stream, or one that is not CUDA's; `Capturing` or `System`.
    ///
    /// # Safety
    /// From the call on, no work on this crate's memory is queued on the stream: not by another
    /// thread, and not through an operand that was made before.
    pub unsafe fn retire_cuda(&self) -> Result<()> {
        let queue = Queue::of(self)?;
        if queue.is_legacy() {
            return Err(error!(InvalidInput, "a default stream is never destroyed"));
        }
        self.0.record_at_free()?.wait()?;
        queue.life.retire();
        Ok(())
    }

    /// cudarc's stream, if this is a CUDA stream that has not been retired.
    pub fn as_cuda(&self) -> Option<&Arc<CudaStream>> {
        self.downcast_ref::<Queue>().filter(|queue| !queue.is_retired()).map(Queue::cudarc)
    }
}

/// Whether `stream` is another stream on each thread.
pub(crate) fn is_per_thread(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() == PER_THREAD
}

/// Stands for the calling thread's default stream. No later thread gets the same.
fn handle_of_this_thread() -> usize {
    // The driver's handles are aligned pointers, so odd numbers above `LEGACY` are free.
    static NEXT: AtomicUsize = AtomicUsize::new(LEGACY + 2);
    thread_local!(static HANDLE: usize = NEXT.fetch_add(2, Relaxed));
    HANDLE.with(|handle| *handle)
}

impl Queue {
    pub(super) fn new(stream: Arc<CudaStream>, context: Context) -> Self {
        Self {
            handle: stream.cu_stream().addr().max(LEGACY),
            stream: ManuallyDrop::new(stream),
            per_thread: None,
            context,
            passed: Mutex::default(),
            transient: false,
            is_counted: false,
            life: Arc::default(),
            destroy: OnceLock::new(),
        }
    }

    fn of_this_thread(context: &Arc<CudaContext>) -> Self {
        let mut queue = Self::new(context.default_stream(), Context::share(context));
        queue.per_thread = Some(context.per_thread_stream());
        queue.handle = handle_of_this_thread();
        // Any thread can then learn of its capture, from the legacy stream.
        queue.context.remember(&queue.stream);
        queue
    }

    /// One that a wait for the whole context asks about first.
    fn known(stream: &Arc<CudaStream>) -> Self {
        if is_per_thread(stream) {
            return Self::of_this_thread(stream.context());
        }
        let mut queue = Self::new(stream.clone(), Context::share(stream.context()));
        queue.life = queue.context.remember(stream);
        queue
    }

    /// The stream, as nearly as the calling thread can name it. For another thread's default stream
    /// that is the legacy one, which seems to be captured whenever any blocking stream is.
    fn nearest(&self) -> &CudaStream {
        match &self.per_thread {
            Some(stream) if self.handle == handle_of_this_thread() => stream,
            _ => &self.stream,
        }
    }

    /// Takes a raw stream over from its owner: the drop of this handle calls `destroy`.
    #[cfg(target_os = "linux")]
    pub fn destroy_when_dropped(&self, destroy: fn(sys::CUstream)) {
        self.destroy.get_or_init(|| destroy);
    }

    /// Runs `work` with the stream's context current.
    #[cfg(target_os = "linux")]
    pub fn in_context<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        let _entered = self.context.enter()?;
        Ok(work())
    }

    /// The handle that [`Life::remembered`] names. `None` if the stream's users cannot be counted.
    pub fn to_remember(&self) -> Option<Arc<Self>> {
        let mut remembered = self.is_counted.then(|| self.life.remembered.lock())?;
        remembered.upgrade().or_else(|| {
            let mut queue = Self::new(Arc::clone(&self.stream), self.context.clone());
            (queue.is_counted, queue.life) = (true, self.life.clone());
            let queue = Arc::new(queue);
            *remembered = Arc::downgrade(&queue);
            Some(queue)
        })
    }

    /// Only for a handle from [`to_remember`](Self::to_remember).
    pub fn is_abandoned(&self) -> bool {
        self.is_counted && Arc::strong_count(&self.stream) == 1
    }

    #[inline]
    pub fn is_retired(&self) -> bool {
        self.life.is_retired()
    }

    fn refuse_retired(&self) -> Result<()> {
        if self.is_retired() {
            return Err(error!(InvalidInput, "{}: the stream has been retired", self.context.id));
        }
        Ok(())
    }

    /// The driver's number for the capture that the stream is in, if it tells.
    pub fn capture_id(&self) -> Option<u64> {
        self.capture().map(|capture| capture.id)
    }

    /// The capture that the stream is in, if the driver tells.
    pub fn capture(&self) -> Option<Captured> {
        let (_alive, entered) = (self.life.hold()?, self.context.enter().ok()?);
        let stream = self.nearest().cu_stream();
        if stream.addr() <= LEGACY {
            return None;
        }
        // SAFETY: the stream is alive, and of this context.
        unsafe { nodes::capture_of(stream, &entered) }
    }

    pub fn can_wait_for_context(&self) -> bool {
        self.context.enter().and_then(|entered| self.context.refuse_captures(&entered)).is_ok()
    }

    /// Announces a capture that rules out waits for this context alone.
    pub fn announce_here(&self) -> Announcement {
        Announcement::within(&self.context.waits)
    }

    pub fn pass(&self) -> Pass<'_> {
        self.context.waits.gate.pass()
    }

    pub fn close_gate(&self) -> Alone<'_> {
        self.context.waits.gate.close()
    }

    pub fn of(stream: &Stream) -> Result<&Self> {
        stream.downcast_ref().ok_or_else(|| error!(InvalidInput, "{stream:?} is not a CUDA stream"))
    }

    pub fn cudarc(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// Enters the context for something that a graph cannot hold.
    pub(super) fn enter_uncaptured(&self, action: &str) -> Result<Entered> {
        self.enter_unless_captured(&self.stream, action)
    }

    fn enter_unless_captured(&self, stream: &CudaStream, action: &str) -> Result<Entered> {
        self.refuse_retired()?;
        let entered = self.context.enter_relaxed()?;
        if self.context.is_capturing(stream, &entered)? {
            return Err(error!(
                Capturing,
                "{}: cannot {action} while the stream is being captured into a graph; \
                 do that before the capture",
                self.context.id
            ));
        }
        Ok(entered)
    }

    /// Enters the context to queue work that a graph can hold. The legacy stream cannot be
    /// captured, and work on it would invalidate the capture of any blocking stream.
    pub(super) fn enter_to_queue(&self) -> Result<Entered> {
        self.refuse_retired()?;
        let entered = self.context.enter()?;
        if self.is_legacy() && self.context.is_capturing(&self.stream, &entered)? {
            return Err(error!(
                Capturing,
                "{}: cannot use the default stream while a blocking stream is being captured",
                self.context.id
            ));
        }
        Ok(entered)
    }

    pub(super) fn is_legacy(&self) -> bool {
        self.stream.cu_stream().addr() <= LEGACY
    }

    pub fn refuse_capture(&self, action: &str) -> Result<()> {
        self.enter_uncaptured(action).map(drop)
    }

    /// Queues a copy from the host.
    ///
    /// # Safety
    /// `target` is held memory of this context. `source` stays as it is until the copy is done.
    pub unsafe fn upload(&self, target: u64, source: *const [u8]) -> Result<()> {
        let (_pass, _entered) = (self.pass(), self.enter_uncaptured("copy from the host")?);
        let (id, stream) = (self.context.id, self.stream.cu_stream());
        // SAFETY: the caller's promise.
        unsafe { call!(id, cuMemcpyHtoDAsync_v2(target, source.cast(), source.len(), stream)) }
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    /// `source` is held memory of this context. Nothing uses `target` until the copy is done.
    pub unsafe fn download(&self, target: *mut [u8], source: u64) -> Result<()> {
        let (_pass, _entered) = (self.pass(), self.enter_uncaptured("copy to the host")?);
        let (id, stream) = (self.context.id, self.stream.cu_stream());
        // SAFETY: the caller's promise.
        unsafe { call!(id, cuMemcpyDtoHAsync_v2(target.cast(), source, target.len(), stream)) }
    }

    /// Runs `queue`, and returns only when the stream has finished or failed. The context is
    /// entered first, so that nothing can come between the two.
    pub(super) fn finish(&self, queue: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let (_pass, _entered) = (self.pass(), self.context.enter_relaxed()?);
        queue(self)?;
        // SAFETY: the stream is alive, and its context is current.
        unsafe { call!(self.context.id, cuStreamSynchronize(self.stream.cu_stream())) }
    }

    /// The same for many items. If one cannot be queued, it still waits for those before it.
    pub(super) fn finish_each<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        queue: impl Fn(&Self, T) -> Result<()>,
    ) -> Result<()> {
        let _pass = self.pass();
        self.refuse_capture("copy to or from the host")?;
        let mut queued = Ok(());
        let finished = self.finish(|own| {
            queued = items.into_iter().try_for_each(|item| queue(own, item));
            Ok(())
        });
        queued.and(finished)
    }

    /// Makes later work on `waiting`, a stream of this context, wait for the work queued here.
    pub fn precede(&self, waiting: &CudaStream) -> Result<()> {
        let (stream, context) = (self.nearest(), &self.context);
        let _pass = self.pass();
        let Some(_alive) = self.life.hold() else { return Ok(()) };
        let entered = context.enter()?;
        // One way the driver would invalidate the capture. The other way it would draw `waiting`
        // into a capture that knows nothing of it.
        // The legacy stream cannot be captured at all, only made unusable by a capture.
        let capturing = context.is_capturing(stream, &entered)?;
        let legacy = stream.cu_stream().addr() <= LEGACY || waiting.cu_stream().addr() <= LEGACY;
        let refusal = || {
            let cause = "unless both or neither are being captured, into one graph";
            Err(error!(Capturing, "{}: cannot order two streams {cause}", context.id))
        };
        if capturing != context.is_capturing(waiting, &entered)? || (capturing && legacy) {
            return refusal();
        }
        // SAFETY: both streams are alive, and of this context.
        let capture = |it: &CudaStream| unsafe { nodes::capture_of(it.cu_stream(), &entered) };
        if capturing && capture(stream) != capture(waiting) {
            return refusal();
        }
        let marker = self.mark(&entered)?;
        // The user may have joined this stream to a capture meanwhile.
        if !capturing && expect_capture() && context.is_capturing(stream, &entered)? {
            return refusal();
        }
        // SAFETY: the stream and the event are alive, and the wait outlasts the event.
        unsafe { call!(context.id, cuStreamWaitEvent(waiting.cu_stream(), marker.event, 0)) }
    }

    fn mark(&self, _: &Entered) -> Result<Marker> {
        let (id, mut event) = (self.context.id, ptr::null_mut());
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the context is current, and the driver writes one handle.
        unsafe { call!(id, cuEventCreate(&mut event, flags))? };
        let marker = Marker { event, context: self.context.clone() };
        // SAFETY: the event and the stream are alive, and of one context.
        unsafe { call!(id, cuEventRecord(event, self.nearest().cu_stream()))? };
        Ok(marker)
    }
}

// SAFETY: a CUDA stream runs its work in order, and the one handle that names several streams is
// replaced. A context's handle is its own for as long as a stream keeps it alive.
unsafe impl RawStream for Queue {
    fn handle(&self) -> usize {
        // The driver may give a new stream a retired one's handle, but not an odd one.
        if self.is_retired() { Arc::as_ptr(&self.life).addr() | 1 } else { self.handle }
    }

    fn context(&self) -> usize {
        self.context.handle()
    }

    fn record(&self) -> Result<Box<dyn Event>> {
        if self.transient && !self.is_retired() {
            let context = self.context.clone();
            return Ok(Box::new(NextWait { number: context.waits.next(), context }));
        }
        self.record_at_free()
    }

    fn record_at_free(&self) -> Result<Box<dyn Event>> {
        let _pass = self.pass();
        let Some(_alive) = self.life.hold() else { return Ok(Box::new(Finished)) };
        let enter = || self.enter_unless_captured(self.nearest(), "wait for a stream");
        let marker = self.mark(&enter()?)?;
        // The user may have joined the stream to a capture meanwhile. An event does no harm there
        // until the host asks about it.
        if expect_capture() {
            drop(enter()?);
        }
        Ok(Box::new(marker))
    }

    fn wait_for(&self, other: &Stream) -> Result<()> {
        self.refuse_retired()?;
        match Self::of(other)? {
            other if other.transient => other.record()?.wait(),
            other => other.precede(self.nearest()),
        }
    }

    /// A pool asks at every free, so the usual answer takes one driver call.
    fn is_capturing(&self) -> bool {
        let Some(_alive) = self.life.hold().filter(|_| !self.transient) else { return false };
        let (stream, context) = (self.nearest(), &self.context);
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the driver writes one status.
        let mut ask_at_once =
            || unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) };
        // Only a default stream's handle depends on the current context.
        if !self.is_legacy() && ask_at_once() == CUresult::CUDA_SUCCESS {
            return status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        }
        // A driver that fails twice has lost the context, as after a fault in a kernel. Nothing is
        // being captured then, and the next call that can report the cause does so.
        let ask = || context.enter().and_then(|entered| context.is_capturing(stream, &entered));
        ask().or_else(|_| ask()).unwrap_or(false)
    }

    fn capture_point(&self) -> Option<CapturePoint> {
        let stream = self.nearest().cu_stream();
        if stream.addr() <= LEGACY || (self.transient && !expect_capture()) {
            return None;
        }
        let (_alive, entered) = (self.life.hold()?, self.context.enter().ok()?);
        // SAFETY: the stream is alive, and of this context.
        unsafe { nodes::ends(stream, &entered) }
    }

    fn has_passed(&self, point: &CapturePoint) -> bool {
        // SAFETY: the stream is in the capture, which may not end while work is still added to it.
        self.capture_point().is_some_and(|now| unsafe { self.passed.lock().includes(now, point) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy.get() {
            self.life.retire();
            let _entered = self.context.enter();
            destroy(self.stream.cu_stream());
        }
        // SAFETY: the field is not used again.
        let stream = unsafe { ManuallyDrop::take(&mut self.stream) };
        if let Some(last) = Arc::into_inner(stream) {
            let _entered = self.context.enter();
            drop(last);
        }
    }
}

impl Event for Marker {
    fn is_done(&self) -> Result<bool> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.event) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check(self.context.id, "cuEventQuery", code).map(|()| true),
        }
    }

    fn wait(&self) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the event is alive.
        unsafe { call!(self.context.id, cuEventSynchronize(self.event)) }
    }
}

impl Event for Finished {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

impl Event for NextWait {
    fn is_done(&self) -> Result<bool> {
        Ok(self.context.waits.has_ended(self.number))
    }

    fn wait(&self) -> Result<()> {
        if self.is_done()? { Ok(()) } else { self.context.wait(&self.context.enter_relaxed()?) }
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the event is ours. The driver keeps what a queued wait still needs of it.
        unsafe { sys::cuEventDestroy_v2(self.event) };
    }
}
