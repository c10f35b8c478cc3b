//! The pool's handle and its fast path.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::block::Pooled;
use super::state::State;
use super::{GrowableBlock, PoolBlock, PoolStats, PoolTensor, Recording, Report, Request};
use crate::align::Alignment;
use crate::block::BlockOf;
use crate::device::{Data, Device, poison};
use crate::error::{Error, Result};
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
/// # #[cfg(unix)]
/// assert_eq!(pool.stats().held_bytes(), 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    pub(super) shared: Arc<Shared>,
    _leak_check: Arc<LeakCheck>,
}

static_assertions::assert_impl_all!(Pool: Send, Sync);

/// What the handles and the blocks share.
pub(super) struct Shared {
    /// Whether blocks need more than the fast path gives: a stream, or a line in the ledger.
    pub slow: AtomicBool,
    /// What `slow` is when nothing is being recorded.
    pub always_slow: bool,
    pub tracking: bool,
    /// See [`poison::gap`].
    pub gap: usize,
    pub data: Data,
    pub base: usize,
    pub alignment: Alignment,
    pub state: Mutex<State>,
    pub device: Box<dyn Device>,
}

impl Pool {
    pub(super) fn over(shared: Arc<Shared>) -> Self {
        Self { _leak_check: Arc::new(LeakCheck(shared.clone())), shared }
    }

    /// A block of `len` bytes, at the device's alignment and on its stream. Its contents are
    /// left-overs.
    ///
    /// # Errors
    /// `OutOfMemory` beyond the [limit](super::PoolBuilder::limit), the capacity or the system's
    /// memory. `Overflow` if `len` cannot be rounded. `Capturing` or `System` from a driver.
    pub fn alloc(&self, len: usize) -> Result<PoolBlock> {
        let shared = &self.shared;
        if !shared.slow.load(Ordering::Relaxed)
            && let Some(size @ 1..) = shared.alignment.round_up(len)
        {
            let mut state = shared.state.lock();
            if let Some((node, offset)) = state.take_held(len, size) {
                let owner = Pooled { shared: shared.clone(), len, node, extra: None };
                // SAFETY: the range is held, and stays taken until the owner is dropped.
                return Ok(unsafe { BlockOf::new(shared.base + offset, len, owner) });
            }
        }
        self.request().alloc(len)
    }

    /// A row-major tensor whose contents are left-overs.
    ///
    /// # Errors
    /// As [`Request::empty`].
    pub fn empty<T: Element>(&self, dims: &[usize]) -> Result<PoolTensor<T>> {
        self.request().empty(dims)
    }

    /// A row-major tensor of zeros.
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
        Request::new(&self.shared)
    }

    /// Returns to the system every page that no live block touches, wherever it lies. On a GPU,
    /// waits for queued work first.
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
        self.shared.change(|state| state.trim(&self.shared.device, keep))
    }

    /// The [limit](super::PoolBuilder::limit), if there is one.
    pub fn limit(&self) -> Option<usize> {
        Some(self.shared.state.lock().pages.limit).filter(|&bytes| bytes < usize::MAX)
    }

    /// The current figures.
    pub fn stats(&self) -> PoolStats {
        let state = self.shared.state.lock();
        PoolStats {
            counts: state.counts,
            held_bytes: state.pages.bytes(),
            held_peak: state.pages.peak,
        }
    }

    /// The live blocks, grouped by [label](Request::label) and, with
    /// [tracking](super::PoolBuilder::tracking), by where they were allocated.
    pub fn report(&self) -> Report {
        self.shared.report()
    }

    /// The device.
    pub fn device(&self) -> &dyn Device {
        &*self.shared.device
    }

    /// Starts `next`, if there is one, and gives the recording that was running.
    pub(crate) fn swap_recording(&self, next: Option<Recording>) -> Option<Recording> {
        let mut state = self.shared.state.lock();
        self.shared.slow.store(self.shared.always_slow || next.is_some(), Ordering::Relaxed);
        std::mem::replace(&mut state.ledger.recording, next)
    }
}

impl Allocator for Pool {
    type Owner<'a> = Pooled;

    #[inline]
    fn alloc(&self, len: usize) -> Result<PoolBlock> {
        self.alloc(len)
    }

    fn empty<T: Element>(&self, dims: &[usize]) -> Result<PoolTensor<T>> {
        self.empty(dims)
    }
}

impl Shared {
    /// Runs `work` under the lock. Events wait until it is released, so that a subscriber can ask
    /// the pool for its figures.
    pub fn change<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let from = state.pages.bytes();
        let result = work(&mut state);
        let (to, returned) = (state.pages.bytes(), std::mem::take(&mut state.pages.returned));
        drop(state);
        if returned > 0 {
            tracing::debug!(device = %self.device.id(), returned, held = to, "pool trimmed");
        }
        if to + returned > from {
            tracing::debug!(device = %self.device.id(), from, to, "pool grew");
        }
        result
    }

    pub fn note_failure(&self, error: &Error) {
        self.state.lock().counts.failures += 1;
        tracing::warn!(%error, "pool allocation failed");
    }

    fn report(&self) -> Report {
        let state = self.state.lock();
        let groups = state.ledger.live(state.counts.live_blocks(), state.counts.live_bytes);
        // Resolving backtraces takes long.
        drop(state);
        Report::new(groups)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        poison::allow(self.data, 0..self.state.get_mut().poisoned_to);
    }
}

/// Dropped with the last handle.
struct LeakCheck(Arc<Shared>);

impl Drop for LeakCheck {
    fn drop(&mut self) {
        let shared = &self.0;
        if shared.state.lock().counts.live_blocks() > 0 {
            tracing::warn!(device = %shared.device.id(), report = %shared.report(), "pool dropped with live blocks");
        }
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
