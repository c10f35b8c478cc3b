//! Letting other sequences find a sequence's blocks, and sharing theirs.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::handle::Sequence;
use crate::error::{Result, error};
use crate::kv_cache::index::{HOME, Locked, Text};
use crate::kv_cache::storage::Payer;
use crate::lender::{Arrival, Terms};
use crate::sync::defer;

/// Of the tokens that an earlier `publish` has compared, each compares the last so many again.
const COMPARED_AGAIN: usize = 4096;

/// The tokens that a sequence has been looked up with, or has published. It publishes no others in
/// their place until they are cut off.
#[derive(Clone)]
pub(in crate::kv_cache) struct Known {
    tokens: Arc<Vec<u32>>,
    /// How many of them `publish` has been given.
    compared: usize,
}

impl Known {
    pub fn new(prompt: &[u32]) -> Self {
        Self { tokens: Arc::new(prompt.to_vec()), compared: 0 }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(super) fn truncate(&mut self, len: usize) {
        if len < self.tokens.len() {
            Arc::make_mut(&mut self.tokens).truncate(len);
            self.compared = self.compared.min(len);
        }
    }

    /// Adds those of `tokens` that are new, unless the others differ.
    fn extend(&mut self, tokens: &[u32]) -> Result<()> {
        let common = tokens.len().min(self.tokens.len());
        let from = self.compared.min(common).saturating_sub(COMPARED_AGAIN);
        if tokens[from..common] != self.tokens[from..common] {
            let at = (from..common).find(|&at| tokens[at] != self.tokens[at]).unwrap_or(from);
            let (given, own) = (tokens[at], self.tokens[at]);
            return Err(error!(
                InvalidInput,
                "cannot publish token {given} at position {at}: the sequence was looked up or published with {own} there; truncate it first to change its tokens"
            ));
        }
        if tokens.len() > common {
            Arc::make_mut(&mut self.tokens).extend_from_slice(&tokens[common..]);
        }
        self.compared = self.compared.max(tokens.len());
        Ok(())
    }
}

impl Sequence {
    /// Lets later lookups find the whole blocks among the first `tokens.len()` positions, whose
    /// keys and values must have been written. Those blocks are read-only from now on, and outlive
    /// the sequence. Does nothing if the name space has been cleared since the sequence was made, or its
    /// contents [discarded](crate::Pool::sleep_discarding).
    ///
    /// It takes time only for the blocks that are new since the last call. Blocks that have been
    /// [forgotten](Self::forget_before) are published too, unless their memory has been reused.
    ///
    /// # Errors
    /// `InvalidInput` if there are more `tokens` than the sequence has, or if they differ from those
    /// that it was looked up with or has published, and has not [cut off](Self::truncate) since.
    pub fn publish(&mut self, tokens: &[u32]) -> Result<()> {
        if tokens.len() > self.len {
            let (given, len) = (tokens.len(), self.len);
            return Err(error!(
                InvalidInput,
                "cannot publish {given} tokens of a sequence of {len}"
            ));
        }
        self.store.check_awake()?;
        self.known.extend(tokens)?;
        if self.is_discarded() {
            return Ok(());
        }
        let (tokens, block_tokens) = (&self.known.tokens[..tokens.len()], self.block_tokens());
        let text = Text { tokens, keys: &self.keys, block_tokens };
        let (mut node, valid, blocks) = (self.member.node, self.member.valid, text.blocks());
        let forgotten = self.forgotten.unpublished.partition_point(|&(index, _)| index < blocks);
        let reached = self.store.change(|own| {
            own.index.prefixes.name(node)?;
            let (indices, recovered) = self.recover(own, forgotten);
            let recovered_at = |index| indices.binary_search(&index).ok().map(|at| recovered[at]);
            let from = own.resume(node, valid);
            let last =
                own.publish(from, text, |at| self.whole_block(at).or_else(|| recovered_at(at)));
            own.index.prefixes.repin(&mut node, last);
            own.release(&recovered, self.returning);
            let reached = own.index.prefixes[node].depth as usize;
            // A request that waits for room may need less now.
            if reached > valid {
                self.store.slab.lender().with(|state| state.wake(self.payer.pool.id));
            }
            Some(reached)
        });
        (self.member.node, self.member.valid) = (node, reached.unwrap_or(0));
        self.forgotten.unpublished.drain(..forgotten);
        let own_from = self.own_from.get_mut();
        *own_from = blocks.max(*own_from);

        let lost = reached.filter(|at| *at < blocks && self.table.gap().contains(at));
        if let Some(position) = lost.map(|index| index * block_tokens)
            && !std::mem::replace(&mut self.forgotten.has_warned, true)
        {
            let advice = "publish before forgetting, or give the cache a window";
            defer(move || tracing::warn!(position, "a prefix ends at a forgotten block: {advice}"));
        }
        Ok(())
    }

    /// Of the first `count` blocks that were forgotten before they were published, the indices of those
    /// that are still there, and the blocks. Each has one more user.
    fn recover(&self, own: &mut Locked<'_>, count: usize) -> (Vec<usize>, Vec<u32>) {
        let find = |&(index, stamp)| Some((index, own.stamped(stamp)?));
        let found = self.forgotten.unpublished[..count].iter().filter_map(find);
        let (indices, blocks): (Vec<_>, Vec<_>) =
            found.filter(|&(_, block)| !own[block].is_marked()).unzip();
        if !blocks.is_empty() {
            let (spare, used): (Vec<_>, Vec<_>) =
                blocks.iter().partition(|&&it| own[it].is_unused());
            own.remove_spare(&spare);
            own.pin(&spare);
            own.issue(&spare, HOME);
            own.borrow(&used);
        }
        (indices, blocks)
    }

    /// Where another sequence published the same prefix first, takes that one's blocks and frees
    /// its own. Gives the number of entries of the table that have changed.
    ///
    /// Requests that arrive together each compute their common prefix. Call this after publishing
    /// a prompt, and before the table is next given to a kernel. It takes time for each block.
    ///
    /// ```
    /// use device_arena::{CpuDevice, KvCache, Pool};
    ///
    /// let cache = KvCache::builder(&Pool::new(CpuDevice::new()?)?, 2, 64).build()?;
    /// let prompt = [7; 33];
    /// let mut batch = [cache.lookup(&prompt), cache.lookup(&prompt)];
    /// for sequence in &mut batch {
    ///     sequence.grow(33)?;
    ///     sequence.publish(&prompt)?;
    ///     sequence.deduplicate();
    /// }
    /// assert_eq!(batch[0].table()[..2], batch[1].table()[..2]);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    pub fn deduplicate(&mut self) -> usize {
        if self.store.is_asleep() {
            return 0;
        }
        let (store, payer, entries) = (&self.store, &self.payer, &mut self.table.entries);
        store.change(|own| {
            let oldest = |(entry, &block): (usize, &u32)| {
                let oldest = own.block_of(own[block].node?)?;
                (oldest != block).then_some((entry, oldest))
            };
            let (places, shared): (Vec<_>, Vec<_>) =
                entries.iter().enumerate().filter_map(oldest).unzip();
            // It frees as many blocks as it shares, so it passes no waiter and needs no turn.
            let payer = Payer { arrival: Arrival::RUNNING, ..payer.clone() };
            if store.try_share(own, &shared, &payer, Terms::Trade).is_err() {
                return 0;
            }
            let swap =
                |(&entry, &block): (&usize, &u32)| std::mem::replace(&mut entries[entry], block);
            let replaced: Vec<_> = places.iter().zip(&shared).map(swap).collect();
            let before = own.payers[payer.id].tally.blocks;
            own.release(&replaced, self.returning);
            if !store.window.slides() {
                own.payers.update(payer.id, |tally| {
                    tally.admitted = tally.admitted.saturating_sub(before - tally.blocks);
                });
            }
            replaced.len()
        })
    }

    /// As [`Prompt::key`](crate::kv_cache::Prompt::key), for tokens that come after the prompt. A key stays
    /// with its positions even if they are [cut off](Self::truncate) and grown again.
    ///
    /// # Errors
    /// `InvalidInput` if the first of `positions` has been published or was found by the lookup.
    pub fn add_key(&mut self, positions: Range<usize>, key: &[u8]) -> Result<()> {
        let published = self.members().map(|it| it.valid).max().unwrap_or(0) * self.block_tokens();
        if positions.start.min(positions.end) < published {
            return Err(error!(
                InvalidInput,
                "cannot give positions {positions:?} a key: the first {published} tokens are published"
            ));
        }
        self.keys.add(positions, key);
        Ok(())
    }
}
