//! The pool's handle.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::blocks::{GrowableBlock, PoolBlock, PoolTensor, Pooled};
use super::core::Core;
use super::diagnostics::{PoolStats, Recording, Report};
use super::request::Request;
use super::serving::PoolState;
use crate::device::Device;
use crate::error::{Error, Result, Size, error};
use crate::lender::{Arrival, Refusal};
use crate::tensor::{Allocator, Element};

/// Serves owned blocks that are freed in any order, from any thread, in constant time.
///
/// A clone is the same pool. Blocks keep its memory alive after the last clone is dropped.
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::builder(CpuDevice::new()?).limit(64 << 20).build()?;
/// let block = pool.alloc(40 << 20)?;
/// assert!(pool.alloc(40 << 20).is_err());
///
/// std::thread::spawn(move || drop(block)).join().unwrap();
/// let tensor = pool.zeros::<f32>(&[10 << 20])?;
/// drop(tensor);
/// pool.trim()?;
/// assert_eq!(pool.stats().held_bytes(), 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    pub(super) core: Arc<Core>,
}

static_assertions::assert_impl_all!(Pool: Send, Sync);

impl Pool {
    /// A block of `len` bytes, at the device's alignment and on its stream. Its contents are
    /// left-overs.
    ///
    /// # Errors
    /// `OutOfMemory` beyond the [limit](super::PoolBuilder::limit), the capacity or the system's
    /// memory. `Overflow` if `len` cannot be rounded. `Capturing` or `System` from a driver.
    /// `Asleep` from when the pool [sleeps](Self::sleep) until it wakes.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<PoolBlock> {
        self.request().alloc(len)
    }

    /// A row-major tensor whose contents are left-overs.
    ///
    /// # Errors
    /// As [`Request::empty`].
    #[inline(always)]
    pub fn empty<T: Element>(&self, dims: &[usize]) -> Result<PoolTensor<T>> {
        self.request().empty(dims)
    }

    /// A row-major tensor of zeros. If it is large, pages that were never touched stay so.
    ///
    /// # Errors
    /// As [`Request::zeros`].
    pub fn zeros<T: Element>(&self, dims: &[usize]) -> Result<PoolTensor<T>> {
        self.request().zeros(dims)
    }

    /// An empty block that can grow in place to `max_len` bytes.
    ///
    /// # Errors
    /// As [`Request::growable`].
    pub fn growable(&self, max_len: usize) -> Result<GrowableBlock> {
        self.request().growable(max_len)
    }

    /// Starts a request with an alignment, a stream or a label.
    #[inline]
    pub fn request(&self) -> Request<'_> {
        Request::new(&self.core)
    }

    /// Returns to the system every page that no live block touches, wherever it lies. On a GPU,
    /// waits for queued work first. A [`KvCache`](crate::KvCache) keeps its cached prefixes.
    ///
    /// # Errors
    /// As [`Device::release`].
    pub fn trim(&self) -> Result<()> {
        self.trim_to(0)
    }

    /// As [`trim`](Self::trim), but stops once the held bytes are down to `keep`, rounded up to a
    /// page, so that the next requests find memory warm.
    ///
    /// # Errors
    /// As [`Device::release`].
    pub fn trim_to(&self, keep: usize) -> Result<()> {
        let cleared = self.core.family.parking.clear(self.device());
        let trimmed = self.state().lender.trim(self.state().id, keep);
        self.core.heaps.drop_empty();
        trimmed.and(cleared)
    }

    /// The [limit](super::PoolBuilder::limit), if there is one.
    pub fn limit(&self) -> Option<usize> {
        Some(self.state().limit()).filter(|&bytes| bytes < usize::MAX)
    }

    /// Moves the limit, and returns free pages until the pool is within it. `usize::MAX` lifts it.
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let pool = Pool::builder(CpuDevice::new()?).limit(64 << 20).build()?;
    /// let kept = pool.alloc(8 << 20)?;
    /// drop(pool.alloc(48 << 20)?);
    /// pool.set_limit(16 << 20)?;
    /// assert_eq!((pool.stats().held_bytes(), pool.available()), (16 << 20, 8 << 20));
    /// assert_eq!(pool.set_limit(4 << 20).unwrap_err().live(), Some(8 << 20));
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfMemory` if live blocks need more, or as [`Device::release`]. The limit is then as it
    /// was.
    pub fn set_limit(&self, bytes: usize) -> Result<()> {
        let pool = self.state();
        let (lender, stats) = (&pool.lender, pool.counters.stats());
        let mut why = "";
        // A sleeping pool keeps a limit under which it can wake.
        let live = if pool.sleep.is_set() { stats.live_bytes() } else { pool.live_bytes_awake() };
        if live <= bytes {
            match lender.set_limit(pool.id, bytes, stats.high_water(), || pool.note_limit(bytes)) {
                Ok(()) => return Ok(()),
                Err(Refusal::Other(error)) => return Err(error),
                Err(_) => why = lender.paging.why_a_limit_is_too_low(),
            }
        }
        let (id, limit, (live_text, live)) =
            (self.device().id(), Size(bytes), pool.describe_live());
        let error =
            error!(OutOfMemory, "{id}: cannot lower the limit to {limit}: {live_text}{why}");
        Err(error.with_sizes(bytes, Some(live), Some(bytes)).temporary(true))
    }

    /// A length that [`alloc`](Self::alloc) would serve now, if the system has the memory: what the
    /// limit leaves, in whole pages, or the longest free range if that is less.
    ///
    /// This takes time for each free range of a page or more, and not for the number of children or
    /// caches.
    pub fn available(&self) -> usize {
        let pool = self.state();
        pool.lender.available(pool.id, Arrival::RUNNING).min(pool.room_for_live_bytes())
    }

    /// Sets the one hook that is called before a request fails for lack of memory. If it returns
    /// true, the request is tried again.
    ///
    /// It runs on the request's thread with none of this crate's locks taken, so it may drop blocks
    /// and sequences, allocate or move the limit. That thread may have locks of yours, so use
    /// `try_lock`. A child's request calls its own hook first, and then its ancestors', up to the
    /// one whose limit is in the way. It is called again only if something was dropped or the limit moved meanwhile,
    /// and a request that it makes, of any pool, calls no hook.
    ///
    /// It is dropped with the last `Pool`. A [`KvCache`](crate::KvCache) and its sequences each
    /// keep one, so a hook should reach those, and the pool, through a [`Weak`](std::sync::Weak).
    ///
    /// ```
    /// use std::sync::Mutex;
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let pool = Pool::builder(CpuDevice::new()?).limit(64 << 20).build()?;
    /// let cache = Mutex::new(vec![pool.alloc(30 << 20)?, pool.alloc(30 << 20)?]);
    /// pool.on_out_of_memory(move |error| {
    ///     let hopeless = error.limit().is_some() && error.requested() > error.limit();
    ///     !hopeless && cache.try_lock().is_ok_and(|mut cache| cache.pop().is_some())
    /// });
    /// pool.alloc(60 << 20)?;
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    pub fn on_out_of_memory(&self, hook: impl Fn(&Error) -> bool + Send + Sync + 'static) {
        let _replaced = self.state().hook.lock().replace(Arc::new(hook));
    }

    /// The current figures.
    pub fn stats(&self) -> PoolStats {
        self.core.follow_fork();
        self.state().stats()
    }

    /// Lowers the peaks of the live and the held bytes to what those are now. A parent's and a
    /// child's peaks are their own.
    pub fn reset_peaks(&self) {
        self.state().counters.reset_peak();
        self.state().lender.reset_held_peak(self.state().id);
    }

    /// The live blocks, grouped by [label](Request::label) and, with
    /// [tracking](super::PoolBuilder::tracking), by where they were allocated. The idle prefixes of
    /// KV caches are one more group.
    pub fn report(&self) -> Report {
        self.core.report()
    }

    /// The device. Its `commit` warms pages of the pool, and fails where the limit has no room.
    pub fn device(&self) -> &dyn Device {
        &self.core.device
    }

    /// Lets kernels and copies on GPU `index` use all memory of this pool and its family, now and
    /// as it grows. Returning pages then waits for that GPU too.
    ///
    /// # Errors
    /// `Unavailable` if that GPU is missing, or cannot reach this memory; `System`.
    pub fn allow_peer(&self, index: usize) -> Result<()> {
        self.state().lender.device().allow_peer(index)
    }

    /// Panics unless the pool's invariants hold. For this crate's model tests.
    #[cfg(any(test, feature = "invariants"))]
    #[doc(hidden)]
    pub fn check(&self) {
        self.state().lender.check();
    }

    pub(crate) fn state(&self) -> &Arc<PoolState> {
        &self.core.state
    }

    /// Starts `next`, if there is one, and gives the recording that was running.
    pub(crate) fn swap_recording(&self, next: Option<Recording>) -> Option<Recording> {
        let PoolState { lender, log, .. } = &**self.state();
        lender.detours.fetch_add(usize::from(next.is_some()), Relaxed);
        let last = std::mem::replace(&mut log.lock().recording, next);
        lender.detours.fetch_sub(usize::from(last.is_some()), Relaxed);
        last
    }
}

impl Allocator for Pool {
    type Owner<'a> = Pooled;

    #[inline]
    fn alloc(&self, len: usize) -> Result<PoolBlock> {
        self.alloc(len)
    }

    #[inline]
    fn empty<T: Element>(&self, dims: &[usize]) -> Result<PoolTensor<T>> {
        self.empty(dims)
    }

    fn zeros<T: Element>(&self, dims: &[usize]) -> Result<PoolTensor<T>> {
        self.zeros(dims)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("device", &self.device().id())
            .field("stats", &self.stats())
            .finish()
    }
}
