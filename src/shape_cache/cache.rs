//! Interning, and the bound on idle entries.

use std::backtrace::Backtrace;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::CachedShape;
use super::entry::{Candidates, Entry};
use super::table::Table;
use crate::align::Alignment;
use crate::device::Device;
use crate::error::{ErrorKind, Result, error};
use crate::pool::{Pool, PoolBlock, Report, Sighting};
use crate::shape::Shape;
use crate::sync::{ForkDelay, Lock, Mutex, Rank};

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
    /// Locked by whoever adds or removes entries.
    writer: Mutex<Writer>,
    candidates: Arc<Candidates>,
    bound: usize,
    tracking: bool,
    /// Last, so that the entries' blocks are freed before it checks for leaks.
    pool: Pool,
}

static_assertions::assert_impl_all!(ShapeCache: Send, Sync);

#[derive(Default)]
struct Writer {
    /// Entries that are out of the table, but that queued work may still read.
    evicted: Vec<Arc<Entry>>,
    /// The number of misses from which the next sweep looks at every entry. A last handle that is
    /// dropped in the middle of a sweep can leave its entry idle and no candidate, and this finds
    /// it.
    full_sweep_at: u64,
}

/// Options for a [`ShapeCache`].
#[derive(Debug)]
#[must_use]
pub struct ShapeCacheBuilder {
    pool: Pool,
    bound: usize,
    tracking: bool,
}

impl ShapeCacheBuilder {
    /// How many idle entries are kept; 4096 by default. A miss that finds that many evicts the
    /// quarter that has gone unused longest. An entry that has a [`CachedShape`] is in use, and is
    /// never evicted.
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
            writer: Mutex::new(Rank::ShapeWriter, Writer::default()),
            candidates: Arc::new(Lock::new(Rank::ShapeCandidates, Vec::new())),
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
    /// `Asleep` while its pool is. Otherwise only on a miss: as [`Pool::alloc`] and [`Device::write`].
    #[inline]
    pub fn intern(&self, shape: &Shape) -> Result<CachedShape> {
        self.pool.state().sleep.check()?;
        self.get(shape.descriptor()).map_or_else(|| self.insert(shape), Ok)
    }

    /// As [`intern`](Self::intern), for a raw descriptor.
    ///
    /// # Errors
    /// As [`Shape::from_descriptor`] and [`intern`](Self::intern).
    pub fn intern_descriptor(&self, words: &[i64]) -> Result<CachedShape> {
        self.pool.state().sleep.check()?;
        self.get(words).map_or_else(|| self.intern(&Shape::from_descriptor(words)?), Ok)
    }

    #[inline]
    fn get(&self, words: &[i64]) -> Option<CachedShape> {
        self.table.get(words, self.misses.load(Relaxed)).map(CachedShape)
    }

    #[cold]
    fn insert(&self, shape: &Shape) -> Result<CachedShape> {
        let device = self.pool.device();
        if device.stream().is_some_and(|stream| stream.raw().is_capturing()) {
            return Err(error!(
                Capturing,
                "{}: cannot upload {shape} during graph capture; intern it before",
                device.id()
            ));
        }
        let words = shape.descriptor();
        let block = self.make_room(size_of_val(words));
        // Another thread may have missed the same shape, and come first.
        self.write(|_| self.get(words).map_or_else(|| self.upload(shape, block?), Ok))
    }

    /// Runs `change` as the only writer.
    fn write<R>(&self, change: impl FnOnce(&mut Writer) -> R) -> R {
        let _delay = ForkDelay::new();
        change(&mut self.writer.lock())
    }

    /// A block for a new entry. The pool is asked with no lock taken, because it may call code that
    /// clears this cache.
    fn make_room(&self, len: usize) -> Result<PoolBlock> {
        if self.candidates.lock().len() >= self.bound {
            self.write(|writer| self.evict(writer, self.bound - self.bound.div_ceil(4)))?;
        }
        let request = self.pool.request().alignment(Alignment::DEFAULT).label("shape cache");
        request.alloc(len).or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.write(|writer| self.evict(writer, 0))?;
            request.alloc(len)
        })
    }

    /// Only the writer calls this.
    fn upload(&self, shape: &Shape, mut block: PoolBlock) -> Result<CachedShape> {
        let bytes: &[u8] = bytemuck::cast_slice(shape.descriptor());
        block.copy_from_host(bytes)?;
        block.stream().map_or(Ok(()), |stream| stream.synchronize())?;
        block.set_constant(Some(bytes));

        let entry = Arc::new(Entry {
            shape: shape.clone(),
            block,
            backtrace: self.tracking.then(|| Arc::new(Backtrace::force_capture())),
            // One tick after earlier uses, and none before later ones.
            used: self.misses.fetch_add(1, Relaxed).into(),
            is_candidate: false.into(),
            candidates: self.candidates.clone(),
            unread: false.into(),
        });
        self.table.insert(entry.clone());
        self.entries.fetch_add(1, Relaxed);
        Ok(CachedShape(entry))
    }

    fn evict(&self, writer: &mut Writer, keep: usize) -> Result<()> {
        let Writer { evicted, full_sweep_at } = writer;
        let (mut candidates, misses) = (self.candidates.lock(), self.misses.load(Relaxed));
        if misses >= *full_sweep_at {
            *candidates = self.table.entries();
            // As many misses as there are entries pay for the next one.
            *full_sweep_at = misses + candidates.len() as u64;
        }
        let idle = self.table.sweep(&mut candidates, keep);
        drop(candidates);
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

    /// Evicts every idle entry. On a GPU, waits for queued work before their memory is freed.
    ///
    /// # Errors
    /// As [`Device::synchronize`]. The memory is then freed by a later eviction.
    pub fn clear(&self) -> Result<()> {
        self.write(|writer| {
            writer.full_sweep_at = 0;
            self.evict(writer, 0)
        })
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

    /// The entries that are in use, each labelled with its shape.
    pub fn report(&self) -> Report {
        let sighting = |entry: Arc<Entry>| Sighting {
            label: Some(entry.shape.to_string().into()),
            backtrace: entry.backtrace.clone(),
            blocks: 1,
            bytes: entry.block.len(),
        };
        // As the writer, so that no sweep mistakes the references made here for `CachedShape`s.
        self.write(|_| {
            let in_use = self.table.entries().into_iter().filter(|entry| entry.strong_count() > 1);
            Report::new(in_use.filter_map(|entry| entry.upgrade()).map(sighting).collect())
        })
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
            tracing::warn!(report = %self.report(), "shape cache dropped with shapes in use");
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

    /// The shapes in the cache now, in use or idle.
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// The entries removed, by the bound or by [`ShapeCache::clear`].
    pub fn evictions(&self) -> u64 {
        self.evictions
    }
}
