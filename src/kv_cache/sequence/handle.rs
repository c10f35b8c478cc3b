//! A sequence of tokens, and its table of blocks.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::forgetting::Forgotten;
use super::lookup::Prompt;
use super::publish::Known;
use super::table::Table;
use crate::error::Result;
use crate::kv_cache::index::{Blocks, Index, Keys, NodeId, Tier};
use crate::kv_cache::storage::{Owner, Payer, Store};
use crate::pool::PoolState;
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
    /// The slots from `len` up to this position still hold tokens that were cut off. The last block is
    /// then not known to be the sequence's alone, so they are cleared before it is written.
    pub(super) stale_until: usize,
    pub(super) forgotten: Forgotten,
    pub(super) returning: bool,
    /// Its cache's count of discards when its tokens were last whole, or `None`.
    pub(super) discards: Option<u64>,
    pub(super) known: Known,
    pub(super) keys: Keys,
    pub(super) payer: Payer,
    /// The pool that it was admitted with.
    pub(super) request: Option<Arc<PoolState>>,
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
    /// The result of a lookup. Each block of `table` has a user for it already, and `payer` counts it.
    pub(super) fn found(
        store: Arc<Owner>,
        table: Table,
        member: Member,
        prompt: &Prompt<'_>,
        known: Known,
        payer: Payer,
    ) -> Self {
        let block_tokens = store.layout.block_tokens;
        let start = if table.gap().is_empty() { 0 } else { table.gap().end * block_tokens };
        Self {
            len: table.end() * block_tokens,
            own_from: table.end().into(),
            table,
            start,
            stale_until: 0,
            forgotten: Forgotten::default(),
            returning: false,
            discards: Some(store.discards()),
            known,
            keys: prompt.keys.clone(),
            payer,
            request: None,
            store,
            member,
            former: Vec::new(),
        }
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
    /// Forgotten blocks are [left out](Self::left_out).
    #[inline]
    pub fn table(&self) -> &[u32] {
        &self.table.entries
    }

    /// The tokens of the forgotten blocks that the [`table`](Self::table) leaves out. A kernel finds
    /// each later token so many places before its position.
    pub fn left_out(&self) -> usize {
        self.table.forgotten * self.block_tokens()
    }

    /// The positions before this are never forgotten.
    #[inline]
    pub(super) fn kept_for_good(&self) -> usize {
        self.table.first.saturating_mul(self.block_tokens())
    }

    /// Whether a sleep has turned its tokens to zeros, which must never be found as a prefix.
    pub(super) fn is_discarded(&self) -> bool {
        self.discards != Some(self.store.discards())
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

    /// A second sequence with the same tokens. It shares every block until one of them writes it,
    /// and it shares the room that the sequence was admitted with.
    pub fn fork(&self) -> Self {
        let mut own = self.store().blocks.lock();
        own.share_charged(&self.table.entries);
        own.payers.join(self.payer.id);
        let member = self.member.duplicate(&mut own.index);
        drop(own);
        self.own_from.store(self.table.end(), Relaxed);
        let duplicate = |it: &Member| Some(it.duplicate(&mut it.index.upgrade()?.lock()));
        Self {
            table: self.table.clone(),
            len: self.len,
            start: self.start,
            own_from: self.table.end().into(),
            stale_until: self.stale_until,
            forgotten: self.forgotten.clone(),
            returning: self.returning,
            discards: self.discards,
            known: self.known.clone(),
            payer: self.payer.clone(),
            request: self.request.clone(),
            keys: self.keys.clone(),
            store: self.store.clone(),
            member,
            former: self.former.iter().filter_map(duplicate).collect(),
        }
    }

    /// Drops the tokens from position `len` on, so that others can take their place. Their slots read
    /// as zeros: at once, or in a block that is shared, when the sequence has grown into its own copy.
    ///
    /// Forgotten tokens cannot be written again, so a sequence that is cut before its
    /// [`start`](Self::start) goes on from `len` with none.
    pub fn truncate(&mut self, len: usize) {
        let block_tokens = self.block_tokens();
        if len <= self.len {
            self.known.truncate(len);
        }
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
        self.forgotten.truncate(len, whole, anew);
        self.stale_until = self.stale_until.max(self.len).min(count * block_tokens);
        self.len = len;
        self.start = if len > self.kept_for_good() { self.start.min(len) } else { 0 };
        if *self.own_from.get_mut() < count && self.clear_stale_slots().is_err() {
            // The next growth tries again, and has a way to say so.
            *self.own_from.get_mut() = count;
        }
    }

    /// Clears what was cut off in the last block, which is the sequence's alone.
    pub(super) fn clear_stale_slots(&mut self) -> Result<()> {
        if let Some(&last) = self.table.entries.last() {
            // SAFETY: the table keeps the block live, and nobody else has it.
            unsafe { self.clear_stale_slots_in(last)? };
        }
        self.stale_until = 0;
        Ok(())
    }

    /// # Safety
    /// `block` is the sequence's last or a copy of that, and nobody else has it.
    pub(super) unsafe fn clear_stale_slots_in(&self, block: u32) -> Result<()> {
        if self.stale_until <= self.len || !self.store.zeroed {
            return Ok(());
        }
        let first = self.len % self.block_tokens();
        // SAFETY: the caller's promise.
        unsafe { self.store.zero_slots(block, first..first + self.stale_until - self.len) }
    }

    /// Lets go of its blocks and of its part in its cache's accounts.
    pub(super) fn leave_cache(&self) {
        let leave = |own: &mut Blocks| own.payers.leave(self.payer.id);
        self.store().release_and(&self.table.entries, self.returning, leave);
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
        self.leave_cache();
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({}..{} in {} blocks)", self.start, self.len, self.table.entries.len())
    }
}
