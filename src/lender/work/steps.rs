//! Steps 2 to 5 of a request, from the cheapest way to get pages to the dearest.

#![forbid(unsafe_code)]

use super::ask_back::Turn;
use super::taker::Taker;
use crate::error::{Error, ErrorKind, Result};
use crate::lender::need::{Loan, Need, Priority, Refusal, Terms};
use crate::lender::shared::Lender;
use crate::lender::state::{PoolId, Urge};
use crate::sync::{Backoff, ForkDelay};

/// Step 3 asks so many borrowers at most. With thousands, asking all would cost more than it saves.
const SHARERS: usize = 32;

impl Lender {
    /// Step 2: lends pages that are free and ready. This never waits.
    pub fn lend_free_pages(&self, need: &Need<'_>, taker: &mut dyn Taker) -> bool {
        taker.book(need, Terms::Free).is_ok()
    }

    /// Step 3: the same with pages that other streams have finished with, and with those that other
    /// borrowers agree to give.
    pub fn lend_shared_pages(&self, need: &Need<'_>, taker: &mut dyn Taker) -> Result<bool> {
        let _no_fork = ForkDelay::new();
        if self.settle_for(need)? && self.lend_free_pages(need, taker) {
            return Ok(true);
        }
        // Others' pages cannot move into addresses that are set aside.
        if need.grid.is_none() {
            return Ok(false);
        }
        let others: Vec<_> = self.with(|state| {
            let others = state.borrowers.listed().filter(|it| Some(it.0) != need.asker);
            others.take(SHARERS).collect()
        });
        for (_, _, borrower) in others {
            let before = self.with(|state| state.returns);
            borrower.give_back(Urge::Share)?;
            if self.with(|state| state.returns) != before {
                self.settle_for(need)?;
                if self.lend_free_pages(need, taker) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Step 4: commits pages, if the limit has room for them.
    pub fn lend_new_pages(&self, need: &Need<'_>, taker: &mut dyn Taker) -> Result<bool> {
        let _no_fork = ForkDelay::new();
        let Ok(loan) = taker.book(need, Terms::Commit) else { return Ok(false) };
        match self.fulfil(need, loan, taker) {
            Ok(()) => Ok(true),
            Err(Refusal::Other(error)) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            Err(_) => Ok(false),
        }
    }

    /// Step 5: asks pages back, and lends the room that this makes.
    pub fn lend_reclaimed_pages(
        &self,
        need: &Need<'_>,
        taker: &mut dyn Taker,
    ) -> Result<(), Refusal> {
        let _no_fork = ForkDelay::new();
        let (mut must_trade, mut least_held) = (false, usize::MAX);
        loop {
            let turn = self.take_turn();
            let avoid = self.users_in_captures(need);
            let need = &Need { avoid: &avoid, must_trade, ..*need };
            let loan = self.book_with(turn, need, taker)?;
            match self.fulfil(need, loan, taker) {
                Err(Refusal::Other(error)) if error.kind() == ErrorKind::OutOfMemory => {
                    if std::mem::replace(&mut must_trade, true) {
                        self.relieve_the_system(need, error, &mut least_held)?;
                    }
                }
                done => return done,
            }
        }
    }

    /// For contents that are only cached: lends what `terms` allow, and never waits for the turn.
    pub fn lend_optional(&self, need: &Need<'_>, terms: Terms, taker: &mut dyn Taker) -> bool {
        debug_assert!(need.is_optional() && terms <= Terms::Trade);
        let _no_fork = ForkDelay::new();
        let avoid = self.users_in_captures(need);
        let need = Need { avoid: &avoid, ..*need };
        self.settle_for(&need).is_ok()
            && taker.book(&need, terms).and_then(|loan| self.fulfil(&need, loan, taker)).is_ok()
    }

    /// Decides whether the request fits. If it does, the booking keeps its room from then on.
    fn book_with(
        &self,
        _turn: Turn<'_>,
        need: &Need<'_>,
        taker: &mut dyn Taker,
    ) -> Result<Loan, Refusal> {
        // A heap finds a better site once its own empty pages are back. Other borrowers gain nothing.
        if need.grid.is_none()
            && let Ok(loan) = taker.book(need, Terms::Trade)
        {
            return Ok(loan);
        }
        let mut backoff = Backoff::default();
        loop {
            let pending = self.with(|state| state.pending_loans);
            let has_collected = self.collect_empty_pages(Urge::Need)?;
            let refusal = match taker.book(need, Terms::Evict) {
                Ok(loan) => return Ok(loan),
                Err(refusal) => refusal,
            };
            match refusal {
                Refusal::Other(_) | Refusal::Waiters(_) => return Err(refusal),
                _ if has_collected => {}
                Refusal::NotYet => backoff.pause(),
                Refusal::LeftBehind => self.wait_for_left_behind()?,
                _ if pending > 0 && self.could_share_a_page(need) => backoff.pause(),
                Refusal::Addresses if self.evict_for_addresses(need) => {}
                Refusal::Limit { .. } if need.priority == Priority::BeyondLimit => {
                    if pending == 0 {
                        return taker.book(need, Terms::Exceed);
                    }
                    // Other loans are releasing free pages, which would add to the excess.
                    backoff.pause();
                }
                _ => return Err(refusal),
            }
        }
    }

    /// Whether a refused block might fit once another thread's loan is fulfilled, in the rest of the
    /// pages at that one's ends.
    fn could_share_a_page(&self, need: &Need<'_>) -> bool {
        let room = self.with(|state| state.budget.room_to_claim(need.pool, need.arrival));
        need.grid.is_some() && need.size.saturating_sub(2 * self.page().get()) <= room
    }

    /// The system has refused memory. Gives it the free pages, and cached ones until less is held than
    /// after any earlier time: the loan that failed may have left free pages of its own. With nothing
    /// more to give, its `error` stands.
    fn relieve_the_system(
        &self,
        need: &Need<'_>,
        error: Error,
        least_held: &mut usize,
    ) -> Result<(), Refusal> {
        if !self.paging.can_release() {
            return Err(error.into());
        }
        self.collect_empty_pages(Urge::Need)?;
        loop {
            let has_free_pages = self.with(|state| state.space.free.total() > 0);
            self.release_down_to(0)?;
            let held = self.with(|state| state.held);
            if has_free_pages && held < *least_held {
                *least_held = held;
                return Ok(());
            }
            if !self.evict_oldest(PoolId::ROOT, need.size, need) {
                return Err(error.into());
            }
        }
    }
}
