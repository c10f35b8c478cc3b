//! Growing sequences, all or nothing, and asking what would fit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::handle::Sequence;
use crate::error::Result;
use crate::kv_cache::index::{Blocks, PayerId};
use crate::kv_cache::storage::{Owner, Payer, Store, copy_blocks};

/// Shared blocks that are to be copied, each with the place in its batch of the sequence that has
/// it.
pub type Copies = SmallVec<[(u32, usize); 4]>;
/// A number of new blocks, and the copies among them.
pub type Demand = (usize, Copies);
/// The blocks that have been taken for a demand. The copies come first.
type Taken = (Vec<u32>, Copies);
/// Sequences that have one cache and one payer, each with the tokens that it grows by.
type Part<'a> = [(&'a mut Sequence, usize)];

impl Sequence {
    /// Adds `tokens` that are this sequence's alone, all or none. They read as zeros.
    ///
    /// In a cache with a [window](crate::kv_cache::KvCacheBuilder::window), the sequence first forgets
    /// what has slid out of that, even if it is then refused.
    ///
    /// # Errors
    /// `OutOfMemory` only if that is more than [`room`](Self::room); `Asleep`, `Capturing` or `System`.
    #[inline]
    pub fn grow(&mut self, tokens: usize) -> Result<()> {
        // The subtraction cannot overflow: the table falls short of `len` only after a cut or a skip
        // among forgotten blocks, and `own_from` is then at least its length.
        if *self.own_from.get_mut() < self.table.end()
            && tokens <= self.table.end() * self.block_tokens() - self.len
            && self.table.entries.len() <= self.store.window.most_blocks()
            && !self.store.is_asleep()
        {
            self.len += tokens;
            return Ok(());
        }
        self.grow_slowly(tokens)
    }

    #[cold]
    fn grow_slowly(&mut self, tokens: usize) -> Result<()> {
        Self::grow_all(&mut [(self, tokens)])
    }

    /// Grows each sequence by its number of tokens, or none of them. Unlike
    /// [`KvCache::grow`](crate::kv_cache::KvCache::grow) it takes sequences of any caches, such as those from
    /// [`Prompt::lookup_all`](crate::kv_cache::Prompt::lookup_all).
    ///
    /// # Errors
    /// As [`grow`](Self::grow). Prefixes may have been evicted for one cache or request before
    /// another was refused.
    pub fn grow_all(batch: &mut [(&mut Sequence, usize)]) -> Result<()> {
        batch.iter().try_for_each(|(sequence, _)| sequence.store.check_awake())?;
        let growing = batch.iter_mut().filter(|(_, tokens)| *tokens > 0);
        let mut batch: SmallVec<[_; 8]> =
            growing.map(|(it, tokens)| (&mut **it, *tokens)).collect();
        batch.iter_mut().for_each(|(sequence, _)| sequence.slide());
        batch.sort_by_key(|(sequence, _)| sequence.account());

        let mut ready = SmallVec::<[_; 2]>::new();
        let mut parts = batch.chunk_by_mut(|a, b| a.0.account() == b.0.account());
        let outcome = parts.try_for_each(|part| {
            let taken = take_blocks(part)?;
            ready.push((part, taken));
            Ok(())
        });
        if let Err(error) = outcome.and_then(|()| clear(&ready)) {
            ready.iter().for_each(|(part, (new, _))| part[0].0.release(new));
            return Err(error);
        }
        ready.into_iter().for_each(|(part, taken)| extend(part, taken));
        Ok(())
    }

    /// Equal for sequences that have one cache and one payer.
    fn account(&self) -> (*const Owner, PayerId) {
        (Arc::as_ptr(&self.store), self.payer.id)
    }

    /// The most tokens that [`grow`](Self::grow) would add now. On a device without pages it may
    /// add more, since this leaves out what other caches could give up. So it may with a window, since
    /// this leaves out what is about to be forgotten.
    pub fn room(&self) -> usize {
        let (store, block_tokens) = (self.store(), self.block_tokens());
        if store.is_asleep() {
            return 0;
        }
        let (_, copy) = demand(store, [(self, 1)].into_iter(), |it, tail, n| it.copies(tail, n));
        let copies = copy.len().saturating_sub(own_published_tails([(self, 1)].into_iter()).len());
        let blocks = store.available(&self.payer).checked_sub(copies);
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
    payer: &Payer,
    demand: impl Fn() -> Demand,
) -> Result<Taken> {
    let (count, mut copies) = demand();
    if count == 0 {
        return Ok((Vec::new(), copies));
    } else if !copies.is_empty() {
        store.refuse_capture()?;
    }
    let new = store.acquire(payer, count, || {
        let count;
        (count, copies) = demand();
        count
    })?;
    for (&target, &(source, _)) in new.iter().zip(&copies) {
        // SAFETY: the new block is nobody's yet, and nobody writes the shared one.
        if let Err(error) = unsafe { copy_blocks((store, &[source]), (store, &mut [target])) } {
            store.release(&new, false);
            return Err(error);
        }
    }
    Ok((new, copies))
}

/// The blocks that a batch takes in order to grow. `copies_of` is [`Blocks::copies`] if that is only
/// a question, and otherwise [`Blocks::prepare_write`].
fn demand<'a>(
    store: &Store,
    batch: impl Iterator<Item = (&'a Sequence, usize)>,
    copies_of: fn(&mut Blocks, u32, usize) -> usize,
) -> Demand {
    let (mut count, mut tails) = (0usize, SmallVec::<[_; 4]>::new());
    for (at, (sequence, tokens)) in batch.enumerate().filter(|(_, (_, tokens))| *tokens > 0) {
        let blocks = sequence.len.saturating_add(tokens).div_ceil(store.layout.block_tokens);
        count = count.saturating_add(blocks - sequence.table.end());
        tails.extend(sequence.doubtful_tail().map(|block| (block, sequence.len, at)));
    }
    let mut copies = SmallVec::new();
    if !tails.is_empty() {
        // If all who share a block are in the batch, the longest keeps it. That one clears no token
        // of the others, who still have the block if the growth fails.
        tails.sort_unstable();
        let mut blocks = store.blocks.lock();
        for writers in tails.chunk_by(|a, b| a.0 == b.0) {
            let copying = &writers[..copies_of(&mut blocks, writers[0].0, writers.len())];
            copies.extend(copying.iter().map(|&(block, _, at)| (block, at)));
        }
    }
    (count.saturating_add(copies.len()), copies)
}

/// The blocks that a batch in `store` would take, besides those that it was admitted with.
pub fn blocks_needed(store: &Store, batch: &[(&Sequence, usize)]) -> usize {
    let mut batch = batch.to_vec();
    batch.sort_by_key(|(sequence, _)| sequence.payer.id);
    let needed = |part: &[(&Sequence, usize)]| {
        let (blocks, _) = demand(store, part.iter().copied(), |it, tail, n| it.copies(tail, n));
        let blocks = blocks.saturating_sub(own_published_tails(part.iter().copied()).len());
        blocks.saturating_sub(store.blocks.lock().payers[part[0].0.payer.id].tally.credit())
    };
    batch.chunk_by(|a, b| a.0.payer.id == b.0.payer.id).map(needed).fold(0, usize::saturating_add)
}

/// The blocks that admitted sequences would grow into, and share with the prefix cache alone.
fn own_published_tails<'a>(batch: impl Iterator<Item = (&'a Sequence, usize)>) -> Vec<u32> {
    let admitted = batch.filter(|(sequence, tokens)| *tokens > 0 && sequence.request.is_some());
    let tail = |(sequence, _): (&Sequence, usize)| {
        let block = sequence.doubtful_tail()?;
        sequence.store.blocks.lock()[block].is_sole_users_replica().then_some(block)
    };
    admitted.filter_map(tail).collect()
}

/// An admission has no room for copies of those blocks. If the batch fits into that, or into the pool,
/// only without the copies, takes the blocks back from the prefix cache.
fn take_back_tails<'a>(
    store: &Store,
    payer: &Payer,
    batch: impl Iterator<Item = (&'a Sequence, usize)> + Clone,
) {
    let tails = own_published_tails(batch.clone());
    if tails.is_empty() {
        return;
    }
    let (count, _) = demand(store, batch, |it, tail, n| it.copies(tail, n));
    let credit = store.blocks.lock().payers[payer.id].tally.credit();
    if count <= credit {
        return;
    }
    // Growth within the admission counts on no other room, which another thread could take first.
    let room = if count - credit <= tails.len() { credit } else { store.available(payer) };
    let Some(tails) = tails.get(..count.saturating_sub(room)) else { return };
    store.change(|own| {
        for &block in tails {
            if own[block].is_sole_users_replica() {
                own.evict(block);
            }
        }
    });
}

/// Takes the blocks that some sequences need in order to grow, and changes none of them.
fn take_blocks(part: &Part<'_>) -> Result<Taken> {
    let store = part[0].0.store();
    let batch = part.iter().map(|(sequence, tokens)| (&**sequence, *tokens));
    // Running work can finish, and no later sequence passes a waiter by joining its batch.
    let is_growing = |(it, tokens): &(&Sequence, usize)| {
        it.len.saturating_add(*tokens) > it.table.end() * it.block_tokens()
    };
    let payers = batch.clone().filter(is_growing).map(|(sequence, _)| &sequence.payer);
    let payer = payers.max_by_key(|payer| payer.arrival).unwrap_or(&part[0].0.payer);
    take_back_tails(store, payer, batch.clone());
    let demanded = || demand(store, batch.clone(), Blocks::prepare_write);
    acquire_copies(store, payer, demanded).map_err(|error| {
        let blocks = |(it, tokens): (&Sequence, usize)| {
            it.len.saturating_add(tokens).div_ceil(it.block_tokens()) - it.table.forgotten
        };
        error.final_unless(store.could_fit(payer, batch.clone().map(blocks).max().unwrap_or(0)))
    })
}

/// Fills with zeros all that the sequences are about to grow into.
fn clear(ready: &[(&mut Part<'_>, Taken)]) -> Result<()> {
    for parts in ready.chunk_by(|a, b| Arc::ptr_eq(&a.0[0].0.store, &b.0[0].0.store)) {
        let store = parts[0].0[0].0.store();
        if store.zeroed {
            let new = parts.iter().flat_map(|(_, (new, copies))| &new[copies.len()..]);
            store.zero_blocks(&Vec::from_iter(new.copied()))?;
        }
    }
    for (part, (new, copies)) in ready {
        let stale = part.iter().enumerate().filter(|(_, (it, _))| it.stale_until > it.len);
        for (at, (sequence, _)) in stale {
            let copy = copies.iter().position(|&(_, owner)| owner == at).map(|at| new[at]);
            if let Some(last) = copy.or(sequence.table.entries.last().copied()) {
                // SAFETY: a last block that needs no copy is shared only within the borrowed batch.
                unsafe { sequence.clear_stale_slots_in(last)? };
            }
        }
    }
    Ok(())
}

/// Hands the blocks from [`take_blocks`] to the sequences.
fn extend(batch: &mut Part<'_>, (new, copies): Taken) {
    let mut new = new.into_iter();
    for (&(shared, at), copy) in copies.iter().zip(&mut new) {
        let sequence = &mut *batch[at].0;
        sequence.table.entries.pop();
        sequence.table.entries.push(copy);
        sequence.release(&[shared]);
    }
    for (sequence, tokens) in batch {
        sequence.stale_until = 0;
        let (block_tokens, own_from) = (sequence.block_tokens(), sequence.own_from.get_mut());
        *own_from = (sequence.len / block_tokens).min(*own_from);
        sequence.len += *tokens;
        let more = sequence.len.div_ceil(block_tokens) - sequence.table.end();
        sequence.table.entries.extend(new.by_ref().take(more));
    }
}
