//! A cached shape.

use std::backtrace::Backtrace;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use crate::block::BlockView;
use crate::device::Data;
use crate::pool::PoolBlock;
use crate::shape::Shape;
use crate::sync::Lock;

/// The entries that may be idle, and so the only ones that a sweep has to look at.
///
/// A sweep takes out those that are in use, and each comes back when one of its handles is dropped.
/// However many entries stay in use, a miss then takes constant time on average.
pub(super) type Candidates = Lock<Vec<Weak<Entry>>>;

/// Aligned, so that the reference count before it, which every hit writes, has a cache line to
/// itself.
#[repr(align(64))]
pub(super) struct Entry {
    pub shape: Shape,
    pub block: PoolBlock,
    pub backtrace: Option<Arc<Backtrace>>,
    /// The number of misses before the last use: a clock that hits need only read.
    pub used: AtomicU64,
    /// Whether this entry is one of `candidates`.
    pub is_candidate: AtomicBool,
    pub candidates: Arc<Candidates>,
    /// Set once no queued work can read the block. The cache waits once for many entries; one
    /// that outlives the cache waits for itself.
    pub unread: AtomicBool,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.block.set_constant(None);
        if !*self.unread.get_mut()
            && let Err(error) = self.block.backing().device().synchronize()
        {
            self.block.park_when_dropped();
            tracing::warn!(%error, "cannot wait for a cached shape's readers: its block stays live");
        }
    }
}

/// A shape's descriptor, shared by everyone who asked its [`ShapeCache`](super::ShapeCache) for an
/// equal shape. Its addresses are valid while any clone lives, even after the cache is dropped.
///
/// ```
/// use device_arena::{CpuDevice, DType, Shape, ShapeCache};
///
/// let cache = ShapeCache::new(CpuDevice::new()?)?;
/// let cached = cache.intern(&Shape::new(DType::F32, &[2, 3])?)?;
/// assert_eq!(cached.host(), [2, 2, 3, 3, 1, 8192, 1, 99]);
/// assert_eq!(cached.data().address(), Some(cached.host().as_ptr() as u64));
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone)]
pub struct CachedShape(pub(super) Arc<Entry>);

static_assertions::assert_impl_all!(CachedShape: Send, Sync);

impl CachedShape {
    /// The shape.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The host's copy of the descriptor. On a host device, the same memory as the device's.
    pub fn host(&self) -> &[i64] {
        let own = self.0.shape.descriptor();
        match self.0.block.data() {
            Data::Host(_) => self.0.block.as_slice().map_or(own, bytemuck::cast_slice),
            _ => own,
        }
    }

    /// The device's copy, aligned to at least 256 bytes. The upload is complete, so any stream may
    /// read it.
    #[inline]
    pub fn block(&self) -> BlockView<'_> {
        self.0.block.view()
    }

    /// Where this device's kernels read the descriptor.
    #[inline]
    pub fn data(&self) -> Data {
        self.0.block.data()
    }
}

impl Drop for CachedShape {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_candidate.load(Relaxed) {
            self.become_candidate();
        }
    }
}

impl CachedShape {
    #[cold]
    fn become_candidate(&self) {
        let mut candidates = self.0.candidates.lock();
        if !self.0.is_candidate.swap(true, Relaxed) {
            candidates.push(Arc::downgrade(&self.0));
        }
    }
}

impl fmt::Debug for CachedShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CachedShape({} at {:?})", self.shape(), self.data())
    }
}
