//! Forgetting a sequence's earlier tokens, when it is told to or when its window slides.

#![forbid(unsafe_code)]

use super::handle::Sequence;
use super::moving::new_stamp;
use crate::error::{Result, error};
use crate::kv_cache::index::Stamp;

/// What a later `publish` has to know of the tokens that are forgotten.
#[derive(Clone, Default)]
pub(super) struct Forgotten {
    /// The index and the stamp of each block that went before it was published, in rising order. Until
    /// its memory is reused, it can still be found.
    pub unpublished: Vec<(usize, Stamp)>,
    /// The positions before this were skipped or lost, but for those that are kept for good. A block
    /// that has any is never published.
    pub written_from: usize,
    /// Whether the log has been told that a prefix was lost.
    pub has_warned: bool,
}

impl Forgotten {
    /// The sequence is cut to `len` tokens in so many `whole` blocks. The rest may be made `anew`.
    pub fn truncate(&mut self, len: usize, whole: usize, anew: bool) {
        self.unpublished.truncate(self.unpublished.partition_point(|&(index, _)| index < whole));
        self.written_from = if anew { len } else { self.written_from.min(len) };
    }
}

impl Sequence {
    /// Forgets the tokens before `position`, and frees the blocks that have no others. Positions stay
    /// as they are, and so do the blocks that the cache
    /// [keeps for good](crate::kv_cache::KvCacheBuilder::keep_first). A cache with a
    /// [window](crate::kv_cache::KvCacheBuilder::window) does this by itself.
    ///
    /// The tokens can still be [published](Self::publish), until their memory is reused.
    pub fn forget_before(&mut self, position: usize) {
        let position = position.clamp(self.start, self.len);
        if position <= self.kept_for_good() {
            return;
        }
        let (block_tokens, from) = (self.block_tokens(), self.table.gap().end);
        self.start = position;
        let freed = self.table.forget_before(position / block_tokens);
        if freed.is_empty() {
            return;
        }
        let Forgotten { unpublished, written_from, .. } = &mut self.forgotten;
        let first_wanted = self.member.valid.max(written_from.div_ceil(block_tokens));
        self.store.release_and(&freed, self.returning, |own| {
            if unpublished.len() + freed.len() > unpublished.capacity() {
                unpublished.retain(|&(_, stamp)| own.stamped(stamp).is_some());
                unpublished.reserve(unpublished.len());
            }
            for (index, &block) in (from..).zip(&freed).filter(|it| it.0 >= first_wanted) {
                unpublished.push((index, own.stamp(block, new_stamp())));
            }
        });
    }

    /// Adds `tokens` that are never written, as where a window's layers no longer have them. They take
    /// no memory and are never published. All earlier tokens are forgotten too.
    ///
    /// # Errors
    /// `InvalidInput` if some of them are to be [kept for
    /// good](crate::kv_cache::KvCacheBuilder::keep_first). `Overflow` if the length does.
    pub fn skip(&mut self, tokens: usize) -> Result<()> {
        if tokens == 0 {
            return Ok(());
        } else if self.len < self.kept_for_good() {
            let kept = self.kept_for_good();
            return Err(error!(
                InvalidInput,
                "cannot skip tokens: the first {kept} are kept for good"
            ));
        }
        let len = self.len.checked_add(tokens).filter(|&len| len <= isize::MAX as usize);
        let len = len.ok_or_else(|| error!(Overflow, "cannot skip {tokens} tokens of {self:?}"))?;
        self.forget_before(self.len);
        // The partly filled block that may be left has no token any more.
        let (whole, kept) = (len / self.block_tokens(), self.table.first);
        let freed = self.table.entries.split_off(kept);
        self.table.forgotten = whole - kept;
        self.release(&freed);
        *self.own_from.get_mut() = whole;
        (self.len, self.start, self.stale_until, self.forgotten.written_from) = (len, len, 0, len);
        Ok(())
    }

    /// Forgets the whole blocks that neither the next token nor the last few attend to.
    pub(super) fn slide(&mut self) {
        let (window, block_tokens) = (self.store.window, self.block_tokens());
        if window.slides() {
            let first_needed = (self.len / block_tokens).saturating_sub(window.last + 1);
            self.forget_before(first_needed * block_tokens);
        }
    }

    /// The block at `index`, unless it is forgotten or has slots that were never written.
    pub(super) fn whole_block(&self, index: usize) -> Option<u32> {
        let is_written = index * self.block_tokens() >= self.forgotten.written_from;
        let is_whole = index < self.table.first || (is_written && index >= self.table.gap().end);
        is_whole.then(|| self.table.entries[self.table.entry(index)])
    }
}
