//! A sequence of tokens, and its table of blocks.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::table::{NO_BLOCK, Table};
use crate::kv_cache::index::{Index, Keys, NodeId, Tier};
use crate::kv_cache::storage::{Owner, Store};
use crate::sync::Lock;

/// The keys and values of one request's tokens, in a [`KvCache`](crate::kv_cache::KvCache). Dropping it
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
    pub(in crate::kv_cache) table: Table,
    pub(in crate::kv_cache) len: usize,
    /// The position after the last forgotten token, or 0.
    pub(in crate::kv_cache) start: usize,
    /// From the block with this index on, every block is known to be this sequence's alone.
    pub(in crate::kv_cache) own_from: AtomicUsize,
    pub(super) returning: bool,
    pub(super) keys: Keys,
    pub(in crate::kv_cache) store: Arc<Owner>,
    pub(super) member: Member,
    /// Its place in each other index that it has been in. It finds its prefix again there, unless
    /// the name space is cleared meanwhile.
    pub(super) former: Vec<Member>,
}

/// A sequence's place in a tree of prefixes. It does not keep the cache alive.
pub(super) struct Member {
    pub index: Weak<Lock<Index>>,
    /// The end of the prefix that the sequence has found or published, pinned.
    pub node: NodeId,
    /// The blocks of that prefix that the sequence has not written or cut off since.
    pub valid: usize,
}

static_assertions::assert_impl_all!(Sequence: Send, Sync);

impl Sequence {
    /// In a [`table`](Self::table), in place of a block that has been forgotten.
    pub const NO_BLOCK: u32 = NO_BLOCK;

    /// The result of a lookup. Each block of `table` has a user for it already.
    pub(super) fn found(
        store: Arc<Owner>,
        table: Table,
        member: Member,
        keys: Keys,
        returning: bool,
    ) -> Self {
        let (block_tokens, own_from) = (store.layout.block_tokens, table.end().into());
        let len = table.end() * block_tokens;
        let start = if table.gap().is_empty() { 0 } else { table.gap().end * block_tokens };
        Self { table, len, start, own_from, returning, keys, store, member, former: Vec::new() }
    }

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

    /// The position after the last token that has been [forgotten](Self::forget_before), or 0.
    pub fn start(&self) -> usize {
        self.start
    }

    /// The number of each block, in order. Growing and writing can change it.
    ///
    /// A forgotten block is [`NO_BLOCK`](Self::NO_BLOCK). But if the cache has a
    /// [`window`](crate::kv_cache::KvCacheBuilder::window) or [keeps the first
    /// tokens](crate::kv_cache::KvCacheBuilder::keep_first), it is [left out](Self::left_out).
    #[inline]
    pub fn table(&self) -> &[u32] {
        &self.table.entries
    }

    /// The tokens of the forgotten blocks that the [`table`](Self::table) leaves out. A kernel finds
    /// each later token so many places before its position.
    pub fn left_out(&self) -> usize {
        self.table.left_out() * self.block_tokens()
    }

    /// The positions before this are never forgotten.
    #[inline]
    pub(super) fn kept_for_good(&self) -> usize {
        self.table.first.saturating_mul(self.block_tokens())
    }

    /// The block at `index`, unless any of it is forgotten: such slots may never have been written.
    pub(super) fn whole_block(&self, index: usize) -> Option<u32> {
        let whole = index < self.table.first || index * self.block_tokens() >= self.start;
        whole.then(|| self.table.entries[self.table.entry(index)])
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &Member> {
        self.former.iter().chain([&self.member])
    }

    /// The blocks from `index` on are no longer what the sequence found or published.
    pub(super) fn diverge(&mut self, index: usize) {
        for member in self.former.iter_mut().chain([&mut self.member]) {
            member.valid = member.valid.min(index);
        }
    }

    pub(super) fn release(&self, blocks: &[u32]) {
        self.store().release(blocks, self.returning);
    }

    /// A second sequence with the same tokens. It shares every block until one of them writes it.
    pub fn fork(&self) -> Self {
        let mut own = self.store().blocks.lock();
        own.share(self.table.blocks());
        let member = self.member.duplicate(&mut own.index);
        drop(own);
        self.own_from.store(self.table.end(), Relaxed);
        let duplicate = |it: &Member| Some(it.duplicate(&mut it.index.upgrade()?.lock()));
        Self {
            table: self.table.clone(),
            len: self.len,
            start: self.start,
            own_from: self.table.end().into(),
            returning: self.returning,
            keys: self.keys.clone(),
            store: self.store.clone(),
            member,
            former: self.former.iter().filter_map(duplicate).collect(),
        }
    }

    /// Drops the tokens from position `len` on. Forgotten tokens cannot be written again, so a
    /// sequence that is cut before its [`start`](Self::start) goes on from `len` with none.
    pub fn truncate(&mut self, len: usize) {
        let block_tokens = self.block_tokens();
        if len >= self.len {
            return;
        }
        let (whole, own_from) = (len / block_tokens, self.own_from.get_mut());
        // A partly filled block that is forgotten has to be made anew.
        let anew = self.table.gap().contains(&whole) || whole == self.table.end();
        let count = if anew { whole } else { len.div_ceil(block_tokens) };
        *own_from = if anew { count } else { count.min(*own_from) };
        let freed = self.table.truncate(count);
        self.release(&freed);
        self.diverge(whole);
        self.len = len;
        self.start = if len > self.kept_for_good() { self.start.min(len) } else { 0 };
    }

    /// Forgets the tokens before `position`, as a sliding window does, and frees the blocks that
    /// have no others. Positions stay as they are, and so do the blocks that the cache
    /// [keeps for good](crate::kv_cache::KvCacheBuilder::keep_first).
    pub fn forget_before(&mut self, position: usize) {
        let position = position.clamp(self.start, self.len);
        if position > self.kept_for_good() {
            self.start = position;
            let freed = self.table.forget_before(position / self.block_tokens());
            self.release(&freed);
        }
    }
}

impl Member {
    /// Takes over a pin of `node`.
    pub fn new(tier: &Tier, node: NodeId, valid: usize) -> Self {
        Self { index: Arc::downgrade(&tier.index), node, valid }
    }

    pub fn is_in(&self, tier: &Tier) -> bool {
        self.index.as_ptr() == Arc::as_ptr(&tier.index)
    }

    fn duplicate(&self, index: &mut Index) -> Self {
        Self { index: self.index.clone(), node: index.prefixes.pin(self.node), valid: self.valid }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(index) = self.index.upgrade() {
            index.lock().prefixes.unpin(self.node);
        }
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.release(self.table.blocks());
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({}..{} in {} blocks)", self.start, self.len, self.table.kept().len())
    }
}
