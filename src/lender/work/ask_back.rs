//! Asking borrowers for pages, in one order: empty pages, and then cached contents, oldest first.

#![forbid(unsafe_code)]

use crate::error::Result;
use crate::lender::need::{Need, Priority};
use crate::lender::shared::Lender;
use crate::lender::state::{PoolId, Urge};
use crate::sync::{Backoff, First, ForkDelay};

/// Where several borrowers cache, the oldest is chosen again after this many bytes.
const EVICTION_STEP: usize = 4 << 20;

/// While a thread has the turn, no other is lent a page or promised room.
pub(super) struct Turn<'a> {
    lender: &'a Lender,
    _first: First<'a>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.lender.with(|state| state.is_making_room = false);
    }
}

impl Lender {
    /// Waits for the threads that came before.
    pub(super) fn take_turn(&self) -> Turn<'_> {
        let first = self.turns.join();
        self.with(|state| state.is_making_room = true);
        Turn { lender: self, _first: first }
    }

    /// Has every listed borrower give back its empty pages. False if no page came back meanwhile.
    pub fn collect_empty_pages(&self, urge: Urge) -> Result<bool> {
        let _no_fork = ForkDelay::new();
        let (before, listed) =
            self.with(|state| (state.returns, state.borrowers.listed().collect::<Vec<_>>()));
        for (_, _, borrower) in listed {
            borrower.give_back(urge)?;
        }
        Ok(self.with(|state| state.returns) != before)
    }

    /// Has the cache with the oldest contents within `pool` give back about `bytes`, or waits a
    /// moment if other threads are busy with it. False if nothing is cached there.
    pub(super) fn evict_oldest(&self, pool: PoolId, bytes: usize, need: &Need<'_>) -> bool {
        let Some(has_evicted) = self.evict_older(pool, bytes, None, need) else { return false };
        if !has_evicted {
            Backoff::long().pause();
        }
        true
    }

    /// `None` if no cache within `pool` has contents from before `time`.
    pub(super) fn evict_older(
        &self,
        pool: PoolId,
        bytes: usize,
        time: Option<u64>,
        need: &Need<'_>,
    ) -> Option<bool> {
        let (cache, bytes) = self.with(|state| {
            let is_eligible = |&(oldest, ticket): &(u64, _)| {
                time.is_none_or(|time| oldest < time && Some(ticket) != need.asker)
            };
            let mut caches = state.borrowers.caches(pool).take(3).filter(is_eligible);
            let (_, ticket) = caches.next()?;
            let bytes = if caches.next().is_some() { bytes.min(EVICTION_STEP) } else { bytes };
            Some((state.borrowers.get(ticket), bytes))
        })?;
        Some(cache.evict(bytes.max(1), need.priority != Priority::Spill))
    }

    /// Where addresses are the memory, evicts some cached contents to free theirs. The caller keeps
    /// the turn meanwhile, since no booking can keep addresses that are not known yet.
    pub(super) fn evict_for_addresses(&self, need: &Need<'_>) -> bool {
        !self.paging.has_spare_addresses() && self.evict_oldest(PoolId::ROOT, need.size, need)
    }

    /// For a cache whose oldest contents were last used at `time`: makes what room it can for
    /// `need`, out of empty pages and of other caches' older contents.
    pub fn make_room_for_newer(&self, need: &Need<'_>, time: u64) {
        debug_assert!(need.is_optional());
        let _no_fork = ForkDelay::new();
        let excess = || self.with(|state| state.budget.excess(need.pool, need.size));
        if excess().is_some() && self.collect_empty_pages(Urge::Look).is_err() {
            return;
        }
        while let Some((pool, bytes)) = excess()
            && self.evict_older(pool, bytes, Some(time), need) == Some(true)
        {}
    }
}
