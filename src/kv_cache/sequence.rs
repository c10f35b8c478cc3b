//! A sequence of tokens, and its table of blocks.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::blocks::{Blocks, NO_BLOCK};
use super::prefixes::NodeId;
use super::store::Store;
use crate::error::{Result, error};

/// The keys and values of one request's tokens, in a [`KvCache`](super::KvCache). Dropping it
/// frees the blocks that it alone has.
///
/// ```
/// use device_arena::{CpuDevice, KvCache, Pool};
///
/// let cache = KvCache::builder(&Pool::new(CpuDevice::new()?)?, 2, 64).build()?;
/// let mut first = cache.lookup(&[]);
/// first.grow(20)?;
/// first.token_mut(0, 19)?.as_mut_slice()?.fill(7);
///
/// let mut beam = first.fork();
/// beam.token_mut(0, 19)?.as_mut_slice()?.fill(8); // copies that one block
/// assert_eq!(first.token(0, 19)?.as_slice()?[0], 7);
/// assert!(beam.table()[0] == first.table()[0] && beam.table()[1] != first.table()[1]);
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct Sequence {
    pub(super) table: Vec<u32>,
    pub(super) len: usize,
    /// The first position that has not been forgotten. Whole blocks before it are `NO_BLOCK`.
    pub(super) start: usize,
    /// From this index of the table on, every block is known to be this sequence's alone.
    pub(super) own_from: AtomicUsize,
    pub(super) returning: bool,
    pub(super) store: Arc<Store>,
    pub(super) member: Member,
    /// Its name space in each cache that it has been moved from, in case one is cleared meanwhile.
    pub(super) former: Vec<Member>,
}

/// A place in a cache's name space. It does not keep the cache alive.
pub(super) struct Member {
    pub store: Weak<Store>,
    pub root: NodeId,
}

static_assertions::assert_impl_all!(Sequence: Send, Sync);

impl Sequence {
    /// In a [`table`](Self::table), in place of a block that has been forgotten.
    pub const NO_BLOCK: u32 = NO_BLOCK;

    #[inline]
    pub(super) fn store(&self) -> &Store {
        &self.store
    }

    #[inline]
    pub(super) fn block_tokens(&self) -> usize {
        self.store().layout.block_tokens
    }

    /// The number of tokens, forgotten ones included.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first position that has not been [forgotten](Self::forget_before).
    pub fn start(&self) -> usize {
        self.start
    }

    /// The number of each block, in order. Growing and writing can change it.
    #[inline]
    pub fn table(&self) -> &[u32] {
        &self.table
    }

    /// The entries of the table that a kernel may look at. After `truncate` has cut among forgotten
    /// blocks, the table can be one short of that.
    pub(crate) fn width(&self) -> usize {
        self.len.div_ceil(self.block_tokens())
    }

    /// The indices in the table of the blocks that have not been forgotten.
    pub(super) fn kept(&self) -> Range<usize> {
        self.start / self.block_tokens()..self.table.len()
    }

    /// A second sequence with the same tokens. It shares every block until one of them writes it.
    pub fn fork(&self) -> Self {
        let mut blocks = self.store().blocks.lock();
        blocks.share(&self.table[self.kept()]);
        let member = self.member.duplicate(&mut blocks);
        drop(blocks);
        self.own_from.store(self.table.len(), Relaxed);
        let former = self
            .former
            .iter()
            .filter_map(|it| Some(it.duplicate(&mut it.store.upgrade()?.blocks.lock())));
        let (table, own_from) = (self.table.clone(), self.table.len().into());
        let Self { len, start, returning, .. } = *self;
        let (store, former) = (self.store.clone(), former.collect());
        Self { table, len, start, own_from, returning, store, member, former }
    }

    /// Drops the tokens from position `len` on. Forgotten tokens cannot be written again, so a
    /// sequence that is cut before its [`start`](Self::start) goes on from `len` with none.
    pub fn truncate(&mut self, len: usize) {
        let block_tokens = self.block_tokens();
        if len >= self.len {
            return;
        }
        let (kept, mut count) = (self.kept(), len.div_ceil(block_tokens).min(self.table.len()));
        let freed = count.max(kept.start)..kept.end;
        self.store().change(|blocks| blocks.release(&self.table[freed], self.returning));
        // A partly filled block that is forgotten has to be made anew.
        let own_from = self.own_from.get_mut();
        if count <= kept.start {
            count = len / block_tokens;
            *own_from = count;
        }
        *own_from = count.min(*own_from);
        self.table.truncate(count);
        (self.len, self.start) = (len, self.start.min(len));
    }

    /// Forgets the tokens before `position`, as a sliding window does, and frees the blocks that
    /// have no others. Positions stay as they are.
    pub fn forget_before(&mut self, position: usize) {
        let from = self.kept().start;
        self.start = position.clamp(self.start, self.len);
        let freed = from..self.kept().start;
        if !freed.is_empty() {
            self.store()
                .change(|blocks| blocks.release(&self.table[freed.clone()], self.returning));
            self.table[freed].fill(NO_BLOCK);
        }
    }

    /// Lets later lookups find the whole blocks among the first `tokens.len()` positions, whose
    /// keys and values must have been written. Those blocks are read-only from now on, and outlive
    /// the sequence. Does nothing if the name space has been cleared since the sequence was made.
    ///
    /// # Errors
    /// `InvalidInput` if there are more `tokens` than the sequence has.
    pub fn publish(&mut self, tokens: &[u32]) -> Result<()> {
        if tokens.len() > self.len {
            let (given, len) = (tokens.len(), self.len);
            return Err(error!(
                InvalidInput,
                "cannot publish {given} tokens of a sequence of {len}"
            ));
        }
        let (root, block_tokens) = (self.member.root, self.block_tokens());
        // A block that is partly forgotten may have slots that were never written.
        let whole = |(at, &block)| if at * block_tokens >= self.start { block } else { NO_BLOCK };
        let table = self.table.iter().enumerate().map(whole);
        self.store()
            .change(|blocks| blocks.publish(root, tokens.chunks_exact(block_tokens).zip(table)));
        let own_from = self.own_from.get_mut();
        *own_from = (tokens.len() / block_tokens).max(*own_from);
        Ok(())
    }
}

impl Member {
    fn duplicate(&self, blocks: &mut Blocks) -> Self {
        Self { store: self.store.clone(), root: blocks.prefixes.rejoin(self.root) }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.store.upgrade().inspect(|store| store.blocks.lock().prefixes.leave(self.root));
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.store().change(|blocks| blocks.release(&self.table[self.kept()], self.returning));
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({}..{} in {} blocks)", self.start, self.len, self.kept().len())
    }
}
