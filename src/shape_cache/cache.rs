//! Interning, and the bound on what nobody holds.

use std::backtrace::Backtrace;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::CachedShape;
use super::entry::Entry;
use super::table::Table;
use crate::align::Alignment;
use crate::device::Device;
use crate::error::{ErrorKind, Result, error};
use crate::pool::{Pool, Report, Sighting};
use crate::shape::Shape;

/// 1 MiB of device memory at usual ranks.
const DEFAULT_BOUND: usize = 4096;

/// Uploads each distinct shape's descriptor once, and shares it between threads.
///
/// A hit makes no heap allocation and no driver call, so it is safe during graph capture.
///
/// ```
/// use device_arena::{CpuDevice, DType, Shape, ShapeCache};
///
/// let cache = ShapeCache::new(CpuDevice::new()?)?;
/// let first = cache.intern(&Shape::new(DType::F32, &[2, 3])?)?;
/// let again = cache.intern_descriptor(&[2, 2, 3, 3, 1, 8192, 1, 99])?;
/// assert_eq!(first.data(), again.data());
/// assert_eq!((cache.stats().misses(), cache.stats().hits()), (1, 1));
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct ShapeCache {
    table: Table,
    misses: AtomicU64,
    entries: AtomicUsize,
    evictions: AtomicU64,
    /// Entries that are out of the table, but that queued work may still read. Locked by whoever
    /// adds or removes entries.
    evicted: Mutex<Vec<Arc<Entry>>>,
    /// See [`Entry::held`].
    held: Arc<AtomicUsize>,
    bound: usize,
    tracking: bool,
    /// Last, so that the entries' blocks are freed before it checks for leaks.
    pool: Pool,
}

static_assertions::assert_impl_all!(ShapeCache: Send, Sync);

/// Options for a [`ShapeCache`].
#[derive(Debug)]
#[must_use]
pub struct ShapeCacheBuilder {
    pool: Pool,
    bound: usize,
    tracking: bool,
}

impl ShapeCacheBuilder {
    /// How many entries that nobody holds are kept; 4096 by default. A miss that finds that many
    /// evicts the quarter that has gone unused longest. Held entries are never evicted.
    pub fn bound(mut self, entries: usize) -> Self {
        self.bound = entries;
        self
    }

    /// Whether each entry remembers where it was first asked for, for [`ShapeCache::report`].
    pub fn tracking(mut self, tracking: bool) -> Self {
        self.tracking = tracking;
        self
    }

    /// Makes the cache.
    pub fn build(self) -> ShapeCache {
        ShapeCache {
            table: Table::default(),

            misses: AtomicU64::new(0),
            entries: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
            evicted: Mutex::default(),
            held: Arc::default(),
            bound: self.bound,
            tracking: self.tracking,
            pool: self.pool,
        }
    }
}

impl ShapeCache {
    /// A cache with the default options, on a device of its own.
    ///
    /// # Errors
    /// As [`Pool::new`].
    pub fn new(device: impl Device + 'static) -> Result<Self> {
        Ok(Self::builder(&Pool::new(device)?).build())
    }

    /// Starts with the default options. The device copies come from `pool`, under its limit.
    pub fn builder(pool: &Pool) -> ShapeCacheBuilder {
        ShapeCacheBuilder { pool: pool.clone(), bound: DEFAULT_BOUND, tracking: false }
    }

    /// The shared descriptor of `shape`, uploaded now if the cache does not have it.
    ///
    /// # Errors
    /// Only on a miss: as [`Pool::alloc`] and [`Device::write`].
    #[inline]
    pub fn intern(&self, shape: &Shape) -> Result<CachedShape> {
        self.get(shape.descriptor()).map_or_else(|| self.insert(shape), Ok)
    }

    /// As [`intern`](Self::intern), for a raw descriptor.
    ///
    /// # Errors
    /// As [`Shape::from_descriptor`] and [`intern`](Self::intern).
    pub fn intern_descriptor(&self, words: &[i64]) -> Result<CachedShape> {
        self.get(words).map_or_else(|| self.intern(&Shape::from_descriptor(words)?), Ok)
    }

    #[inline]
    fn get(&self, words: &[i64]) -> Option<CachedShape> {
        self.table.get(words, self.misses.load(Relaxed)).map(CachedShape)
    }

    #[cold]
    fn insert(&self, shape: &Shape) -> Result<CachedShape> {
        let (mut evicted, words) = (self.evicted.lock(), shape.descriptor());
        if let Some(cached) = self.get(words) {
            return Ok(cached);
        }
        let device = self.pool.device();
        if device.stream().is_some_and(|stream| stream.raw().is_capturing()) {
            return Err(error!(
                Capturing,
                "{}: cannot upload {shape} during graph capture; intern it before",
                device.id()
            ));
        }
        if self.entries.load(Relaxed).saturating_sub(self.held.load(Relaxed)) >= self.bound {
            self.evict(&mut evicted, self.bound - self.bound.div_ceil(4))?;
        }
        let request = self.pool.request().alignment(Alignment::DEFAULT).label("shape cache");
        let mut block = request.alloc(size_of_val(words)).or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.evict(&mut evicted, 0)?;
            request.alloc(size_of_val(words))
        })?;
        block.copy_from_host(bytemuck::cast_slice(words))?;
        block.stream().map_or(Ok(()), |stream| stream.synchronize())?;

        let entry = Arc::new(Entry {
            shape: shape.clone(),
            block,
            backtrace: self.tracking.then(|| Arc::new(Backtrace::force_capture())),
            counted: false.into(),
            held: self.held.clone(),
            unread: false.into(),
        });
        // One tick after earlier uses, and none before later ones.
        let now = self.misses.fetch_add(1, Relaxed);
        self.table.insert(entry.clone(), now);
        self.entries.fetch_add(1, Relaxed);
        Ok(CachedShape(entry))
    }

    fn evict(&self, evicted: &mut Vec<Arc<Entry>>, keep: usize) -> Result<()> {
        let idle = self.table.sweep(keep);
        self.entries.fetch_sub(idle.len(), Relaxed);
        self.evictions.fetch_add(idle.len() as u64, Relaxed);
        evicted.extend(idle);
        if !evicted.is_empty() {
            // A kernel on any stream may have been given their addresses.
            self.pool.device().synchronize()?;
            evicted.drain(..).for_each(|entry| entry.unread.store(true, Relaxed));
        }
        Ok(())
    }

    /// Evicts every entry that nobody holds. On a GPU, waits for queued work before their memory
    /// is freed.
    ///
    /// # Errors
    /// As [`Device::synchronize`]. The memory is then freed by a later eviction.
    pub fn clear(&self) -> Result<()> {
        self.evict(&mut self.evicted.lock(), 0)
    }

    /// The current counts.
    pub fn stats(&self) -> ShapeCacheStats {
        let (entries, evictions) = (self.entries.load(Relaxed), self.evictions.load(Relaxed));
        ShapeCacheStats {
            hits: self.table.hits(),
            misses: self.misses.load(Relaxed),
            entries,
            evictions,
        }
    }

    /// The entries that someone holds, each labelled with its shape.
    pub fn report(&self) -> Report {
        let sighting = |entry: Arc<Entry>| Sighting {
            label: Some(entry.shape.to_string().into()),
            backtrace: entry.backtrace.clone(),
            blocks: 1,
            bytes: entry.block.len(),
        };
        Report::new(self.table.held().into_iter().map(sighting).collect())
    }
}

impl fmt::Debug for ShapeCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShapeCache").field(&self.stats()).finish()
    }
}

impl Drop for ShapeCache {
    fn drop(&mut self) {
        // If this fails, each entry tries again for itself.
        let _ = self.clear();
        if *self.entries.get_mut() > 0 {
            tracing::warn!(report = %self.report(), "shape cache dropped with held shapes");
        }
    }
}

/// A [`ShapeCache`]'s counts since it was built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShapeCacheStats {
    hits: u64,
    misses: u64,
    entries: usize,
    evictions: u64,
}

impl ShapeCacheStats {
    /// The requests that found their shape.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// The requests that uploaded their shape.
    pub fn misses(&self) -> u64 {
        self.misses
    }

    /// The shapes in the cache now, held or not.
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// The entries removed, by the bound or by [`ShapeCache::clear`].
    pub fn evictions(&self) -> u64 {
        self.evictions
    }
}
