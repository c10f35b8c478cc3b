//! Returning free pages to the system.

use std::ops::Range;

use crate::error::Result;
use crate::lender::need::total;
use crate::lender::shared::Lender;
use crate::lender::state::{PoolId, State, Urge};
use crate::lender::watch::Change;
use crate::sync::{Backoff, ForkDelay, defer};

/// A trim takes so many runs of free pages at a time. Requests can have the others meanwhile.
const RUNS_AT_ONCE: usize = 64;

impl Lender {
    /// Releases free pages until `pool` holds at most `keep` bytes, or has none left.
    pub fn trim(&self, pool: PoolId, keep: usize) -> Result<()> {
        let _no_fork = ForkDelay::new();
        let (held, held_by_all) = (self.held(pool).0, self.held(PoolId::ROOT).0);
        for borrower in self.with(|state| state.borrowers.within(pool, &state.budget)) {
            borrower.give_back(Urge::Trim)?;
        }
        self.settle(|_| true, true)?;
        self.settle_left_behind(true)?;
        let keep = self.page().outward(0..keep.min(held)).end;
        // Free pages are nobody's, so a child releases as many as it has just given back.
        let given_back = || held.saturating_sub(keep.max(self.held(pool).0));
        let most =
            if pool == PoolId::ROOT { keep } else { held_by_all.saturating_sub(given_back()) };
        self.wait_for_busy_pages();
        self.release_down_to(most)?;
        self.wait_for_busy_pages();
        Ok(())
    }

    /// Releases the pages that are lent to nobody.
    pub fn release_free_pages(&self) -> Result<()> {
        let _no_fork = ForkDelay::new();
        self.release_down_to(0)
    }

    /// Waits until other threads have done with the pages that they are releasing now.
    fn wait_for_busy_pages(&self) {
        let (mut left, mut backoff) = (self.with(|it| it.space.busy.clone()), Backoff::default());
        while left.total() > 0 {
            backoff.pause();
            left = self.with(|it| left.iter().flat_map(|run| it.space.busy.present(run)).collect());
        }
    }

    /// One tick of `trim_after`: releases the pages that were free at the last two as well, and
    /// have not been lent in between.
    pub fn tick(&self) -> Result<()> {
        let _no_fork = ForkDelay::new();
        #[cfg(any(test, feature = "invariants"))]
        let _no_check = self.checks.join();
        let caches: Vec<_> = self.with(|state| {
            let tickets = state.borrowers.caches(PoolId::ROOT);
            tickets.map(|(_, ticket)| state.borrowers.get(ticket)).collect()
        });
        for cache in caches {
            cache.give_back(Urge::Look)?;
        }
        self.collect_empty_pages(Urge::Look)?;
        let released = self.release_in_batches(|state| {
            let leaving: Vec<_> = state.space.idle[1].iter().take(RUNS_AT_ONCE).collect();
            state.space.make_busy(&leaving);
            leaving
        });
        self.with(|state| {
            let space = &mut state.space;
            space.idle[1] = std::mem::replace(&mut space.idle[0], space.free.clone());
        });
        released
    }

    /// Releases free pages until at most `most` bytes are held, or those that are free now are gone.
    pub(super) fn release_down_to(&self, most: usize) -> Result<()> {
        let mut left = self.with(|state| state.space.free.total());
        self.release_in_batches(|state| {
            let excess = state.held.saturating_sub(most).min(left);
            let leaving = state.space.take_to_release(excess, RUNS_AT_ONCE);
            left = left.saturating_sub(total(&leaving));
            leaving
        })
    }

    /// Releases the pages that `next` makes busy, until it gives none.
    fn release_in_batches(
        &self,
        mut next: impl FnMut(&mut State) -> Vec<Range<usize>>,
    ) -> Result<()> {
        if !self.paging.can_release() {
            return Ok(());
        }
        let mut released = 0;
        let mut batch = scopeguard::guard(Vec::new(), |left| {
            self.with(|state| left.into_iter().for_each(|pages| state.space.make_free(pages)));
        });
        loop {
            if batch.is_empty() {
                *batch = self.with(&mut next);
            }
            let Some(pages) = batch.pop() else { break };
            released += pages.len();
            self.release(pages, 0)?;
        }
        self.with(State::review_exceeded);
        self.trace_release(released);
        Ok(())
    }

    /// Returns busy pages to the system. `kept` bytes of the room that they leave go on counting as
    /// held, for the caller to commit. After an error none do, and the pages are free again or gone.
    pub(super) fn release(&self, pages: Range<usize>, kept: usize) -> Result<()> {
        let range = pages.start..pages.end.min(self.device().capacity());
        let still_held = scopeguard::guard(pages.clone(), |pages| {
            self.with(|state| state.space.make_free(pages));
        });
        // SAFETY: busy pages are not lent, and cannot be.
        let released = unsafe { self.device().release(range.clone()) };
        // Some may have gone before an error. They count as held only if all can be had back.
        if released.is_ok() || self.device().commit(range).is_err() {
            scopeguard::ScopeGuard::into_inner(still_held);
            self.note_gone(pages, if released.is_ok() { kept } else { 0 });
        }
        released
    }

    /// The device holds these busy pages no more. `kept` bytes go on counting as held.
    pub(super) fn note_gone(&self, pages: Range<usize>, kept: usize) {
        self.watch.tell(Change::Released, pages.clone());
        self.with(|state| {
            state.unfinished.remove(&pages);
            state.space.busy.remove(pages.clone());
            state.held -= pages.len() - kept;
        });
    }

    pub(super) fn trace_release(&self, returned: usize) {
        if returned > 0 {
            let (device, (held, _)) = (self.device().id(), self.held(PoolId::ROOT));
            defer(move || tracing::debug!(%device, returned, held, "pool trimmed"));
        }
    }
}
