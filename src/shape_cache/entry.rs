//! A cached shape.

use std::backtrace::Backtrace;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::block::BlockView;
use crate::device::Data;
use crate::pool::PoolBlock;
use crate::shape::Shape;

/// Aligned, so that the reference count before it, which every hit writes, has a cache line to
/// itself.
#[repr(align(64))]
pub(super) struct Entry {
    pub shape: Shape,
    pub block: PoolBlock,
    pub backtrace: Option<Arc<Backtrace>>,
    /// Whether this entry is one of `held`.
    pub counted: AtomicBool,
    /// The entries that the cache's last sweep found held, less those let go since. It decides
    /// only when the next sweep comes.
    pub held: Arc<AtomicUsize>,
    /// Set once no queued work can read the block. The cache waits once for many entries; one
    /// that outlives the cache waits for itself.
    pub unread: AtomicBool,
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !*self.unread.get_mut()
            && let Err(error) = self.block.backing().device().synchronize()
        {
            self.block.set_aside_when_dropped();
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
        match self.0.block.data() {
            Data::Host(_) => self.0.block.as_slice().map_or(&[], bytemuck::cast_slice),
            _ => self.0.shape.descriptor(),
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
        let entry = &self.0;
        // The other reference is the cache's.
        if entry.counted.load(Relaxed) && Arc::strong_count(entry) <= 2 {
            entry.count(false);
        }
    }
}

impl Entry {
    pub fn count(&self, held: bool) {
        if self.counted.load(Relaxed) == held {
            return;
        }
        // The count rises before the flag and falls after it, so it is never negative.
        if held {
            self.held.fetch_add(1, Relaxed);
        }
        if self.counted.swap(held, std::sync::atomic::Ordering::AcqRel) {
            self.held.fetch_sub(1, Relaxed);
        }
    }
}

impl fmt::Debug for CachedShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CachedShape({} at {:?})", self.shape(), self.data())
    }
}
