//! The cache's handle.

use std::fmt;
use std::sync::Arc;

use super::index::NodeId;
use super::sequence::{Prompt, Sequence, blocks_needed};
use super::stats::KvStats;
use super::storage::Owner;
use crate::device::{Data, Stream};
use crate::error::{Result, error};
use crate::lender::Arrival;
use crate::sync::{ForkDelay, Pace};

/// The prefixes that a clear forgets in one turn at the lock.
const CLEARED_AT_ONCE: usize = 1024;

/// The keys and values of a language model's sequences, in blocks that share a pool's limit with
/// everything else in it. A clone is the same cache, and any number of threads may use it.
///
/// ```
/// use device_arena::{CpuDevice, KvCache, Pool};
///
/// let pool = Pool::builder(CpuDevice::new()?).limit(1 << 30).build()?;
/// let (planes, token_bytes) = (60, 768); // a plane is one layer's keys, or its values
/// let cache = KvCache::builder(&pool, planes, token_bytes).block_tokens(16).build()?;
///
/// let prompt: Vec<u32> = (0..1000).collect();
/// let mut first = cache.lookup(&prompt);
/// first.grow(prompt.len() - first.len())?;
/// first.token_mut(0, 999)?.as_mut_slice()?.fill(7);
/// first.publish(&prompt)?;
///
/// let second = cache.lookup(&prompt);
/// assert_eq!((second.len(), second.table()), (992, &first.table()[..62]));
///
/// drop((first, second));
/// pool.alloc(1 << 30)?; // cached prefixes give way to any request of the pool
/// assert_eq!(cache.lookup(&prompt).len(), 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone)]
pub struct KvCache(pub(super) Arc<Owner>);

static_assertions::assert_impl_all!(KvCache: Send, Sync);

impl KvCache {
    /// A sequence with the longest cached prefix of `prompt`: whole blocks, and never the last
    /// token, which is left to compute. An empty prompt gives an empty sequence.
    ///
    /// The hit is shorter if the pool's limit has no room for its blocks to be live. Those that are
    /// in a lower tier are copied back. The sequence counts against the cache's pool, has no room
    /// kept for it, and takes none that an earlier request is waiting for; see [`admit`](Self::admit).
    /// [`Prompt::lookup`] takes a name space and keys too.
    pub fn lookup(&self, prompt: &[u32]) -> Sequence {
        Prompt::new(prompt).lookup(self)
    }

    /// The length that [`lookup`](Self::lookup) would find, given room for its blocks. It changes
    /// no figure and no order of eviction, so a scheduler can ask about its waiting requests at every
    /// step. [`Prompt::peek`] takes a name space and keys too.
    pub fn peek(&self, prompt: &[u32]) -> usize {
        Prompt::new(prompt).peek(self)
    }

    /// Grows each sequence by its number of tokens, or none of them.
    ///
    /// # Errors
    /// `InvalidInput` for a sequence of another cache; otherwise as [`Sequence::grow`].
    pub fn grow(&self, batch: &mut [(&mut Sequence, usize)]) -> Result<()> {
        batch.iter().try_for_each(|(sequence, _)| self.check_own(sequence))?;
        Sequence::grow_all(batch)
    }

    /// The blocks that [`grow`](Self::grow) would take for this batch, counting partly filled and
    /// shared ones, and not those that it was admitted with. It fits exactly if that is at most
    /// [`available_blocks`](Self::available_blocks), unless a sequence's own pool or a waiter is in
    /// the way: [`Sequence::room`] knows of those.
    ///
    /// # Errors
    /// `InvalidInput` for a sequence of another cache.
    pub fn blocks_needed(&self, batch: &[(&Sequence, usize)]) -> Result<usize> {
        batch.iter().try_for_each(|(sequence, _)| self.check_own(sequence))?;
        Ok(blocks_needed(&self.0, batch))
    }

    /// The blocks that sequences could take now: spare ones, idle ones, and those that the pool's
    /// limit leaves memory for, if the system has it. On a device without pages, it leaves out what
    /// other caches could give up.
    ///
    /// Where blocks share pages, this takes time for each run of pages that live blocks keep.
    pub fn available_blocks(&self) -> usize {
        self.0.available(&self.0.home(Arrival::RUNNING))
    }

    pub(super) fn check_own(&self, sequence: &Sequence) -> Result<()> {
        if !Arc::ptr_eq(&self.0, &sequence.store) {
            return Err(error!(InvalidInput, "{sequence:?} is in another KV cache"));
        }
        Ok(())
    }

    /// Forgets the prefixes of one name space in every tier, as after reloading an adapter. Its
    /// sequences keep their blocks, but can publish no more.
    pub fn clear_name_space(&self, name_space: &str) {
        let root = self.0.blocks.lock().index.prefixes.close(name_space);
        self.forget(root);
    }

    /// The same for every name space. [`Pool::trim`](crate::Pool::trim) then returns their memory.
    pub fn clear(&self) {
        let roots: Vec<_> = {
            let prefixes = &mut self.0.blocks.lock().index.prefixes;
            prefixes.names().iter().filter_map(|name| prefixes.close(name)).collect()
        };
        self.forget(roots);
    }

    /// Empties and unpins closed name spaces, a little at a time so that lookups go on meanwhile.
    fn forget(&self, roots: impl IntoIterator<Item = NodeId>) {
        let (_fork, mut pace) = (ForkDelay::new(), Pace::new());
        for root in roots {
            let mut next = Some(root);
            while let Some(node) = next {
                next = self.0.blocks.lock().index.clear_from(node, CLEARED_AT_ONCE);
                pace.between_turns();
            }
        }
        // Each tier has spare blocks to tell its pool of.
        for tier in self.0.tiers() {
            tier.change(|_| ());
        }
    }

    /// Where a kernel finds `plane` of block 0. Token `t` of block `n` is
    /// `n * block_stride() + t * token_bytes` further on. It never changes.
    ///
    /// The first call makes the [null block](Self::null_block). Admissions keep room for that; without
    /// them, make it before the cache is full.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such plane. For the null block, as [`Sequence::grow`].
    pub fn plane(&self, plane: usize) -> Result<Data> {
        let layout = &self.0.layout;
        let none = || error!(InvalidInput, "plane {plane} is not among {}", layout.planes());
        let (offset, _) = layout.plane(plane).ok_or_else(none)?;
        self.0.ensure_null_block()?;
        Ok(self.0.start().offset_by(offset))
    }

    /// The bytes from one block to the next: a block's size, rounded up to the device's alignment.
    pub fn block_stride(&self) -> usize {
        self.0.stride()
    }

    /// The count of blocks that a kernel is told: every block has a lower number. It never changes,
    /// and only the blocks that are in a table need have memory.
    pub fn block_count(&self) -> usize {
        self.0.slab.geometry.blocks
    }

    /// The number of the block of zeros that padding leads to. There is one from when a
    /// [plane](Self::plane) or [tables](Self::tables) are first asked for, and it stays live for as
    /// long as the cache is there. If no sequence has grown by then, it is block 0 on a device with
    /// pages. Otherwise block 0 stays live too, since Triton refuses a plane whose base has no memory.
    pub fn null_block(&self) -> Option<u32> {
        self.0.null_block.get()
    }

    /// The tokens in a block.
    pub fn block_tokens(&self) -> usize {
        self.0.layout.block_tokens
    }

    /// The stream that the cache's blocks belong to, on which its fills and copies run.
    pub fn stream(&self) -> Option<&Stream> {
        self.0.streams.as_ref().map(|streams| &streams.own)
    }

    /// Prepares the whole cache for work on another stream, as
    /// [`BlockOf::use_on`](crate::BlockOf::use_on) does a block. From then on, that stream waits for the
    /// cache's fills and copies, and each block that is reused waits for that stream.
    ///
    /// # Errors
    /// As [`BlockOf::use_on`](crate::BlockOf::use_on).
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the view is empty.
        unsafe { self.0.part(0, 0..0) }.use_on(stream)
    }

    /// The current figures.
    pub fn stats(&self) -> KvStats {
        self.0.blocks.lock().stats()
    }

    /// Panics unless the cache's invariants hold. No other thread may be using it.
    #[cfg(any(test, feature = "invariants"))]
    #[doc(hidden)]
    pub fn check(&self) {
        self.0.blocks.lock().index.check();
    }
}

impl Prompt<'_> {
    /// As [`KvCache::lookup`].
    pub fn lookup(&self, cache: &KvCache) -> Sequence {
        self.find(&cache.0)
    }

    /// As [`KvCache::peek`].
    pub fn peek(&self, cache: &KvCache) -> usize {
        self.peek_all([cache])
    }

    /// For a model that mixes kinds of layer, with a cache for each kind. Gives a sequence in each
    /// cache, all with the longest prefix that every one of them can serve.
    ///
    /// ```
    /// use device_arena::{CpuDevice, KvCache, Pool, Prompt, Sequence};
    ///
    /// let pool = Pool::new(CpuDevice::new()?)?;
    /// let full = KvCache::builder(&pool, 2, 64).build()?;
    /// let windowed = KvCache::builder(&pool, 10, 64).window(32).build()?;
    ///
    /// let tokens = [7; 100];
    /// let mut parts = Prompt::new(&tokens).lookup_all([&full, &windowed]);
    /// Sequence::grow_all(&mut parts.iter_mut().map(|part| (part, 100)).collect::<Vec<_>>())?;
    /// parts.iter_mut().try_for_each(|part| part.publish(&tokens))?;
    /// assert_eq!(Prompt::new(&tokens).peek_all([&full, &windowed]), 96);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    pub fn lookup_all<'c>(&self, caches: impl IntoIterator<Item = &'c KvCache>) -> Vec<Sequence> {
        self.find_all(&Vec::from_iter(caches.into_iter().map(|cache| &cache.0)))
    }

    /// The length that [`lookup_all`](Self::lookup_all) would find, as [`KvCache::peek`].
    pub fn peek_all<'c>(&self, caches: impl IntoIterator<Item = &'c KvCache>) -> usize {
        self.longest(&Vec::from_iter(caches.into_iter().map(|cache| &cache.0)), usize::MAX)
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KvCache").field(&self.0.layout).field(&self.stats()).finish()
    }
}
