//! Growing sequences, all or nothing, and asking what would fit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::handle::Sequence;
use crate::error::Result;
use crate::kv_cache::index::Blocks;
use crate::kv_cache::storage::Store;

/// Shared blocks that are to be copied, each with the place in its batch of the sequence that has
/// it.
pub type Copies = SmallVec<[(u32, usize); 4]>;
/// A number of new blocks, and the copies among them.
pub type Demand = (usize, Copies);

impl Sequence {
    /// Adds `tokens` that are this sequence's alone, all or none. Their contents are left-overs,
    /// unless the cache is [`zeroed`](crate::kv_cache::KvCacheBuilder::zeroed).
    ///
    /// # Errors
    /// `OutOfMemory` only if that is more than [`room`](Self::room); `Capturing` or `System`.
    #[inline]
    pub fn grow(&mut self, tokens: usize) -> Result<()> {
        // The subtraction cannot overflow: the table falls short of `len` only after `truncate` has
        // cut among forgotten blocks, and `own_from` is then at least its length.
        if *self.own_from.get_mut() < self.table.end()
            && tokens <= self.table.end() * self.block_tokens() - self.len
        {
            self.len += tokens;
            return Ok(());
        }
        self.grow_slowly(tokens)
    }

    #[cold]
    fn grow_slowly(&mut self, tokens: usize) -> Result<()> {
        let store = self.store.clone();
        grow(&store, &mut [(self, tokens)])
    }

    /// Grows each sequence by its number of tokens, or none of them. Unlike
    /// [`KvCache::grow`](crate::kv_cache::KvCache::grow) it takes sequences of any caches, such as those from
    /// [`Prompt::lookup_all`](crate::kv_cache::Prompt::lookup_all).
    ///
    /// # Errors
    /// As [`grow`](Self::grow). One cache may have evicted prefixes before another was refused.
    pub fn grow_all(batch: &mut [(&mut Sequence, usize)]) -> Result<()> {
        let mut batch: Vec<_> = batch.iter_mut().map(|(it, tokens)| (&mut **it, *tokens)).collect();
        batch.sort_by_key(|(sequence, _)| Arc::as_ptr(&sequence.store));
        let mut ready = Vec::new();
        for part in batch.chunk_by_mut(|a, b| Arc::ptr_eq(&a.0.store, &b.0.store)) {
            match reserve(&part[0].0.store, part) {
                Ok(reserved) => ready.push((part, reserved)),
                Err(error) => {
                    for (part, (new, _)) in &ready {
                        part[0].0.release(new);
                    }
                    return Err(error);
                }
            }
        }
        for (part, reserved) in ready {
            extend(part, reserved);
        }
        Ok(())
    }

    /// The most tokens that [`grow`](Self::grow) would add now. On a device without pages it may
    /// add more, since this leaves out what other caches could give up.
    pub fn room(&self) -> usize {
        let (store, block_tokens) = (self.store(), self.block_tokens());
        let (_, copy) = demand(store, [(self, 1)].into_iter(), |it, tail, n| it.copies(tail, n));
        let blocks = store.available().checked_sub(copy.len());
        blocks.map_or(0, |blocks| {
            ((self.table.end() + blocks) * block_tokens).saturating_sub(self.len)
        })
    }

    /// The last block, if new tokens would go into it and others may have it too.
    fn doubtful_tail(&self) -> Option<u32> {
        let partly_filled = self.len < self.table.end() * self.block_tokens();
        let doubtful = partly_filled && self.own_from.load(Relaxed) >= self.table.end();
        self.table.entries.last().copied().filter(|_| doubtful)
    }
}

/// Takes the blocks that `demand` asks for, and fills the first of them with its copies. `demand` is
/// asked again before each further attempt, so its last list of copies is given too.
pub(super) fn acquire_copies(
    store: &Store,
    demand: impl Fn() -> Demand,
) -> Result<(Vec<u32>, Copies)> {
    let (count, mut copies) = demand();
    if count == 0 {
        return Ok((Vec::new(), copies));
    } else if !copies.is_empty() {
        store.refuse_capture()?;
    }
    let new = store.acquire(count, || {
        let count;
        (count, copies) = demand();
        count
    })?;
    for (&target, &(source, _)) in new.iter().zip(&copies) {
        let all = 0..store.layout.block_bytes();
        // SAFETY: the new block is nobody's yet, and nobody writes the shared one.
        let (mut to, from) =
            unsafe { (store.part_mut(target, all.clone()), store.part(source, all)) };
        if let Err(error) = to.copy_from(&from) {
            store.release(&new, false);
            return Err(error);
        }
    }
    Ok((new, copies))
}

/// The blocks that a batch takes in order to grow. `copies_of` is [`Blocks::copies`] if that is only
/// a question, and otherwise [`Blocks::prepare_write`].
pub fn demand<'a>(
    store: &Store,
    batch: impl Iterator<Item = (&'a Sequence, usize)>,
    copies_of: fn(&mut Blocks, u32, usize) -> usize,
) -> Demand {
    let (mut count, mut tails) = (0usize, SmallVec::<[_; 4]>::new());
    for (at, (sequence, tokens)) in batch.enumerate().filter(|(_, (_, tokens))| *tokens > 0) {
        let blocks = sequence.len.saturating_add(tokens).div_ceil(store.layout.block_tokens);
        count = count.saturating_add(blocks - sequence.table.end());
        tails.extend(sequence.doubtful_tail().map(|block| (block, at)));
    }
    let mut copies = SmallVec::new();
    if !tails.is_empty() {
        // If all who share a block are in the batch, the last of them keeps it.
        tails.sort_unstable();
        let mut blocks = store.blocks.lock();
        for writers in tails.chunk_by(|a, b| a.0 == b.0) {
            copies
                .extend_from_slice(&writers[..copies_of(&mut blocks, writers[0].0, writers.len())]);
        }
    }
    (count.saturating_add(copies.len()), copies)
}

/// Grows every sequence, all of which are in `store`, or none.
pub fn grow(store: &Store, batch: &mut [(&mut Sequence, usize)]) -> Result<()> {
    let reserved = reserve(store, batch)?;
    extend(batch, reserved);
    Ok(())
}

/// Takes the blocks that a batch needs in order to grow, and changes none of its sequences.
fn reserve(store: &Store, batch: &[(&mut Sequence, usize)]) -> Result<(Vec<u32>, Copies)> {
    let batch = batch.iter().map(|(sequence, tokens)| (&**sequence, *tokens));
    acquire_copies(store, || demand(store, batch.clone(), Blocks::prepare_write))
}

/// Hands the blocks from [`reserve`] to the sequences.
fn extend(batch: &mut [(&mut Sequence, usize)], (new, copies): (Vec<u32>, Copies)) {
    let mut new = new.into_iter();
    for (&(shared, at), copy) in copies.iter().zip(&mut new) {
        let sequence = &mut *batch[at].0;
        sequence.table.entries.pop();
        sequence.table.entries.push(copy);
        sequence.release(&[shared]);
    }
    for (sequence, tokens) in batch.iter_mut().filter(|(_, tokens)| *tokens > 0) {
        let (block_tokens, own_from) = (sequence.block_tokens(), sequence.own_from.get_mut());
        *own_from = (sequence.len / block_tokens).min(*own_from);
        sequence.len += *tokens;
        let more = sequence.len.div_ceil(block_tokens) - sequence.table.end();
        sequence.table.entries.extend(new.by_ref().take(more));
    }
}
