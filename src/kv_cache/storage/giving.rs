//! Giving pages back to the lender: those of spare blocks, and then those of the oldest idle ones.
//!
//! Where several blocks share each page, the oldest lie all over the cache, so evicting them frees
//! few pages. The idle blocks of the last pages are therefore *packed* into their places. No table has
//! an idle block, so nobody can tell, and a tenth of the memory costs a tenth of the prefixes.
//!
//! ```text
//!  at first   [ a x b ][ L x c ][ d e x ]     three pages; x is oldest, L is live
//!  evicted    [ a _ b ][ L _ c ][ d e _ ]
//!  packed     [ a d b ][ L e c ]
//! ```

use std::ops::Range;

use super::copy::copy_blocks;
use super::store::Store;
use crate::kv_cache::index::{Blocks, Obstacle, Report, Victims};
use crate::lender::{Need, Priority, User};
use crate::sync::{Backoff, Pace};

/// Evicting takes so many bytes, or one block, before it lets lookups in.
const BYTES_AT_ONCE: usize = 8 << 20;
const BLOCKS_AT_ONCE: usize = 256;
/// Several threads may be evicting for the same excess. So of more than this, each frees a quarter
/// and then has the lender count again.
const BYTES_AT_A_CALL: usize = 32 << 20;

impl Store {
    /// Whose queued work may still use the pages that go back now.
    pub(super) fn users(&self) -> Vec<User> {
        let Some(streams) = &self.streams else { return Vec::new() };
        if self.slab.pool.for_graphs {
            return vec![User::AnyStream];
        }
        streams.all().into_iter().map(User::Stream).collect()
    }

    /// The bytes that the cache has and does not claim.
    fn surplus(&self, own: &Blocks) -> usize {
        own.slots.lent().total().saturating_sub(self.report(own).claim)
    }

    /// Makes the spare blocks bare, unless they are claimed. Gives the bytes of the pages that this
    /// frees, or `None` if no block went.
    pub(super) fn give_back_spare(&self, own: &mut Blocks) -> Option<usize> {
        let is_any_claimed = own.promised > 0 || self.slab.pool.for_graphs;
        let count =
            if is_any_claimed { self.surplus(own).div_ceil(self.stride()) } else { usize::MAX };
        let blocks = own.take_spare(count);
        if blocks.is_empty() {
            return None;
        }
        let (pages, users) = (own.slots.unback(&blocks), self.users());
        self.slab.lender().with(|state| {
            self.slab.give_back(state, &pages, &users);
            self.report_to(own, state);
        });
        Some(pages.total())
    }

    /// Evicts until the family's caches that have no limit keep to their share of the device. This
    /// cache's blocks stay spare, for its next sequence.
    pub(super) fn keep_to_share(&self, priority: Priority) {
        let (lender, mut backoff) = (self.slab.lender(), Backoff::default());
        while lender.unlimited_excess() > 0 {
            let Some(oldest) = self.blocks.lock().idle.oldest() else { return };
            lender.evict_unlimited(&Need { priority, ..self.need(0) }, oldest);
            let outcome = self.change(|own| {
                let due = lender.unlimited_excess().div_ceil(self.stride()).min(BLOCKS_AT_ONCE);
                own.evict_for(own.spare().len() + due, Victims::Any)
            });
            if let Err(obstacle) = outcome {
                self.overcome(obstacle, &mut backoff);
            }
        }
    }

    /// Gives back about `bytes`. False if it could do nothing towards that just now.
    pub(super) fn free_pages(&self, bytes: usize, may_spill: bool) -> bool {
        // The lender took the cache for the oldest because of these, and has to choose again.
        if self.change(|own| self.give_back_spare(own)).is_some() {
            return true;
        }
        let mut left = bytes.min(BYTES_AT_A_CALL.max(bytes / 4));
        let mut has_progress = false;
        while left > 0 {
            let packed = self.pack(left);
            left = left.saturating_sub(packed);
            has_progress |= packed > 0;
            let Some(freed) = self.evict_blocks(left.div_ceil(self.stride()), may_spill) else {
                break;
            };
            left = left.saturating_sub(freed);
            has_progress = true;
        }
        has_progress
    }

    /// Evicts the oldest `count` blocks, and gives the bytes of the pages that this frees. `None` if
    /// no block went.
    fn evict_blocks(&self, mut count: usize, may_spill: bool) -> Option<usize> {
        let at_once = (BYTES_AT_ONCE / self.stride()).clamp(1, BLOCKS_AT_ONCE);
        let (mut freed, mut pace) = (None, Pace::new());
        while count > 0 {
            let (gone, bytes, outcome) = self.change(|own| {
                let due = count.min(at_once).min(self.surplus(own).div_ceil(self.stride()));
                let (backed, outcome) = (own.slots.backed(), own.evict_for(due, Victims::Any));
                let bytes = self.give_back_spare(own);
                if bytes.is_some() {
                    own.put_off_trading();
                }
                (backed - own.slots.backed(), bytes, outcome)
            });
            if let Some(bytes) = bytes {
                *freed.get_or_insert(0) += bytes;
            }
            count = count.saturating_sub(gone);
            match outcome {
                Err(Obstacle::Unspilled(batch)) if may_spill => self.spill(batch),
                Ok(()) if gone > 0 => pace.between_turns(),
                _ => break,
            }
        }
        freed
    }

    /// Empties pages from the last one down, until `bytes` are free or no places are left to move
    /// blocks to. Gives the bytes that it freed.
    fn pack(&self, bytes: usize) -> usize {
        if !self.slab.geometry.has_holes() {
            return 0;
        }
        let (mut freed, mut pace) = (0, Pace::new());
        let (mut end, mut first_target) = (usize::MAX, 0);
        while freed < bytes {
            let Some(page) = self.blocks.lock().slots.page_before(end) else { break };
            end = page.start;
            let Some(more) = self.empty_page(page, &mut first_target) else { break };
            freed += more;
            pace.between_turns();
        }
        freed
    }

    /// Moves the blocks of `page` elsewhere if all are idle, and gives the bytes that this frees.
    /// `None` if there is no place for them from `first_target` on, or the copy fails.
    fn empty_page(&self, page: Range<usize>, first_target: &mut u32) -> Option<usize> {
        let mut own = self.blocks.lock();
        let sources = own.movable_on(page.clone());
        if sources.is_empty() {
            return Some(0);
        }
        let blocks = own.begin_move(sources, page, *first_target)?;
        drop(own);
        *first_target = blocks.targets[blocks.targets.len() - 1];

        let mut freed = None;
        let mut moving = scopeguard::guard((blocks, false), |(blocks, is_copied)| {
            self.change(|own| {
                own.end_move(&blocks, is_copied);
                freed = self.give_back_spare(own).or(Some(0)).filter(|_| is_copied);
            });
        });
        let (blocks, is_copied) = &mut *moving;
        // SAFETY: sources and targets are marked.
        let copied = unsafe { copy_blocks((self, &blocks.sources), (self, &mut blocks.targets)) };
        // The next lookup may find a target, and launch on any stream.
        *is_copied = copied.and_then(|()| self.synchronize()).is_ok();
        drop(moving);
        freed
    }

    /// Gives back every page and the cache's entry, in one step. No sequence is left.
    pub(super) fn leave(&self) {
        self.streams.iter().for_each(|streams| streams.evict_graphs());
        self.release_null_blocks();
        let (mut own, users) = (self.blocks.lock(), self.users());
        self.slab.lender().count_unlimited(-(own.unlimited as isize));
        let entry = self.slab.lender().with(|state| {
            self.slab.give_back(state, own.slots.lent(), &users);
            self.tell(&mut own, state, Report::default());
            state.leave(self.ticket)
        });
        drop(own);
        drop(entry);
    }
}
