//! The cache's handle.

use std::fmt;
use std::sync::Arc;

use super::blocks::KvStats;
use super::growth::{demand, grow};
use super::sequence::{Member, Sequence};
use super::store::Store;
use crate::device::{Data, Stream};
use crate::error::{Result, error};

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
pub struct KvCache(pub(super) Arc<Store>);

static_assertions::assert_impl_all!(KvCache: Send, Sync);

impl KvCache {
    /// A sequence with the longest cached prefix of `prompt`: whole blocks, and never the last
    /// token, which is left to compute. An empty prompt gives an empty sequence.
    pub fn lookup(&self, prompt: &[u32]) -> Sequence {
        self.lookup_in("", prompt)
    }

    /// As [`lookup`](Self::lookup), whose name space is `""`. Name spaces share nothing, so give
    /// one to each tenant, adapter or whatever else changes the keys and values of equal tokens.
    pub fn lookup_in(&self, name_space: &str, prompt: &[u32]) -> Sequence {
        let block_tokens = self.block_tokens();
        let (root, (table, returning)) = self.0.change(|blocks| {
            let root = blocks.prefixes.join(name_space);
            (root, blocks.lookup(root, prompt, block_tokens))
        });
        let (len, own_from) = (table.len() * block_tokens, table.len().into());
        let member = Member { store: Arc::downgrade(&self.0), root };
        let store = self.0.clone();
        Sequence { table, len, start: 0, own_from, returning, store, member, former: Vec::new() }
    }

    /// Grows each sequence by its number of tokens, or none of them.
    ///
    /// # Errors
    /// `InvalidInput` for a sequence of another cache; otherwise as [`Sequence::grow`].
    pub fn grow(&self, batch: &mut [(&mut Sequence, usize)]) -> Result<()> {
        batch.iter().try_for_each(|(sequence, _)| self.check_own(sequence))?;
        grow(&self.0, batch)
    }

    /// The blocks that [`grow`](Self::grow) would take for this batch, counting partly filled and
    /// shared ones. It fits exactly if that is at most
    /// [`available_blocks`](Self::available_blocks).
    ///
    /// # Errors
    /// `InvalidInput` for a sequence of another cache.
    pub fn blocks_needed(&self, batch: &[(&Sequence, usize)]) -> Result<usize> {
        batch.iter().try_for_each(|(sequence, _)| self.check_own(sequence))?;
        Ok(demand(&self.0, batch.iter().copied()).0)
    }

    /// The blocks that sequences could take now: spare ones, idle ones, and those that the pool's
    /// limit leaves memory for, if the system has it.
    ///
    /// This takes time for each of the pool's free ranges of a page or more.
    pub fn available_blocks(&self) -> usize {
        self.0.available()
    }

    pub(super) fn check_own(&self, sequence: &Sequence) -> Result<()> {
        if !Arc::ptr_eq(&self.0, &sequence.store) {
            return Err(error!(InvalidInput, "{sequence:?} is in another KV cache"));
        }
        Ok(())
    }

    /// Forgets the prefixes of one name space, as after reloading an adapter. Its sequences keep
    /// their blocks, but can publish no more.
    pub fn clear_name_space(&self, name_space: &str) {
        self.0.blocks.lock().clear(name_space);
    }

    /// The same for every name space. [`Pool::trim`](crate::Pool::trim) then returns their memory.
    pub fn clear(&self) {
        let mut blocks = self.0.blocks.lock();
        blocks.prefixes.names().iter().for_each(|name| blocks.clear(name));
    }

    /// Where a kernel finds `plane` of block 0. Token `t` of block `n` is
    /// `n * block_stride() + t * token_bytes` further on. It never changes.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such plane.
    pub fn plane(&self, plane: usize) -> Result<Data> {
        let Store { layout, slab, .. } = &*self.0;
        if plane >= layout.planes {
            return Err(error!(InvalidInput, "plane {plane} is not among {}", layout.planes));
        }
        Ok(slab.data().offset_by(slab.start + plane * layout.plane_bytes()))
    }

    /// The bytes from one block to the next: a block's size, rounded up to the device's alignment.
    pub fn block_stride(&self) -> usize {
        self.0.slab.stride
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
    /// [`BlockOf::use_on`](crate::BlockOf::use_on) does a block. From then on, each block that is
    /// reused waits for that stream.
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

    /// Panics unless the cache's invariants hold. For this crate's model tests, and no promise.
    #[doc(hidden)]
    pub fn check(&self) {
        self.0.blocks.lock().check();
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KvCache").field(&self.0.layout).field(&self.stats()).finish()
    }
}
