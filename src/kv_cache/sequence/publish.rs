//! Letting other sequences find a sequence's blocks, and sharing theirs.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::handle::Sequence;
use crate::error::{Result, error};
use crate::kv_cache::index::Text;

impl Sequence {
    /// Lets later lookups find the whole blocks among the first `tokens.len()` positions, whose
    /// keys and values must have been written. Those blocks are read-only from now on, and outlive
    /// the sequence. Does nothing if the name space has been cleared since the sequence was made.
    ///
    /// It takes time only for the blocks that are new since the last call. A block that is partly
    /// forgotten is not published, so publish before [`forget_before`](Self::forget_before).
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
        let text = Text { tokens, keys: &self.keys, block_tokens: self.block_tokens() };
        let (mut node, valid) = (self.member.node, self.member.valid);
        self.member.valid = self.store.change(|own| {
            if own.index.prefixes.name(node).is_none() {
                return 0;
            }
            let from = own.resume(node, valid, text);
            let reached = own.publish(from, text, |index| self.whole_block(index));
            own.index.prefixes.repin(&mut node, reached);
            own.index.prefixes[node].depth as usize
        });
        self.member.node = node;
        let own_from = self.own_from.get_mut();
        *own_from = text.blocks().max(*own_from);
        Ok(())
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
        let kept = self.table.kept();
        self.store.change(|own| {
            let mut replaced = Vec::new();
            for block in &mut self.table.entries[kept] {
                let oldest = own[*block].node.and_then(|node| own.block_of(node));
                if let Some(oldest) = oldest.filter(|oldest| oldest != block) {
                    own.share(&[oldest]);
                    replaced.push(std::mem::replace(block, oldest));
                }
            }
            own.release(&replaced, self.returning);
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
