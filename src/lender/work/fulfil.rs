//! Making a booked loan's pages ready: evicting, moving and committing, with no lock and no turn.

#![forbid(unsafe_code)]

use std::ops::Range;

use scopeguard::ScopeGuard;

use super::taker::Taker;
use crate::device::pages::HUGE_PAGE;
use crate::error::Result;
use crate::lender::need::{Loan, Need, Refusal, total};
use crate::lender::shared::Lender;
use crate::lender::state::{Urge, User};
use crate::lender::watch::Change;
use crate::sync::{Backoff, defer};

impl Lender {
    /// Makes the loan's pages ready, or else cancels it.
    pub(super) fn fulfil(
        &self,
        need: &Need<'_>,
        loan: Loan,
        taker: &mut dyn Taker,
    ) -> Result<(), Refusal> {
        if !loan.is_pending {
            return Ok(());
        }
        let mut loan = scopeguard::guard(loan, |loan| taker.cancel(self, need, &loan));
        self.evict_until_funded(need, &mut loan)?;
        self.order_after_all(need, &loan.users, &loan.pages)?;
        self.move_traded(need, &mut loan)?;
        self.release_traded(&mut loan)?;
        self.commit_cold(&mut loan)?;

        let loan = ScopeGuard::into_inner(loan);
        taker.finish();
        self.with(|state| state.complete(need.pool, &loan));
        Ok(())
    }

    /// Makes the work on the request's stream follow what `users` have queued on `pages`.
    pub(super) fn order_after_all(
        &self,
        need: &Need<'_>,
        users: &[User],
        pages: &[Range<usize>],
    ) -> Result<()> {
        for user in users.iter().filter(|user| !user.precedes(need)) {
            match (user, need.stream) {
                (User::Stream(earlier), Some(stream)) => {
                    let Err(error) = stream.follow_outside_captures(earlier) else { continue };
                    // A capture that has begun since the booking has waited for that work itself.
                    if self.with(|state| state.unfinished.users(pages).any(|it| it == user)) {
                        user.capture_with(need).ok_or(error)?.wait_at_end(earlier);
                    }
                }
                _ => {
                    self.device().synchronize()?;
                    // Now that this is cheap, it spares the next request the same wait.
                    self.settle(|user| !matches!(user, User::Stream(_)), true)?;
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Evicts until no pool has more lent than its limit. The pages that this frees then pay for the
    /// loan's cold ones.
    fn evict_until_funded(&self, need: &Need<'_>, loan: &mut Loan) -> Result<(), Refusal> {
        let mut backoff = Backoff::default();
        while !loan.is_funded {
            let (excess, has_caches) = self.with(|state| {
                let excess = state.budget.excess(need.pool, 0);
                if excess.is_none() {
                    state.fund(need, loan, false);
                }
                (excess, excess.is_some_and(|it| state.borrowers.caches(it.0).next().is_some()))
            });
            match excess {
                _ if loan.is_funded => {}
                _ if need.is_optional() => return Err(Refusal::NotYet),
                Some((pool, bytes)) if has_caches => _ = self.evict_oldest(pool, bytes, need),
                // The claim fitted, so this takes live blocks that are strewn over shared pages.
                Some((pool, _)) => {
                    let is_as_before = || self.with(|it| it.budget.excess(need.pool, 0)) == excess;
                    if !self.collect_empty_pages(Urge::Need)? && is_as_before() {
                        return Err(Refusal::limit_of(pool));
                    }
                }
                // The free pages that it needs are being released by another thread.
                None => backoff.pause(),
            }
        }
        Ok(())
    }

    /// Releases the traded pages. The room that each leaves stays the loan's.
    fn release_traded(&self, loan: &mut Loan) -> Result<()> {
        let mut released = 0;
        while let Some(pages) = loan.traded.pop() {
            let kept = (total(&loan.cold) - loan.room).min(pages.len());
            released += pages.len();
            self.release(pages, kept)?;
            loan.room += kept;
        }
        self.trace_release(released);
        Ok(())
    }

    /// Commits the cold pages, from the last range to the first, which may have slack after it.
    fn commit_cold(&self, loan: &mut Loan) -> Result<()> {
        let mut added = 0;
        while let Some(pages) = loan.cold.last().cloned() {
            let slack = if loan.cold.len() == 1 { loan.slack.clone() } else { 0..0 };
            if !slack.is_empty() && self.commit(pages.start..slack.end).is_ok() {
                self.with(|state| state.space.make_free(slack.clone()));
                loan.room -= slack.len();
                loan.slack = 0..0;
                added += slack.len();
            } else {
                self.commit(pages.clone())?;
            }
            if !loan.has_addresses {
                self.consolidate(pages.clone());
            }
            loan.room -= pages.len();
            loan.cold.pop();
            added += pages.len();
        }
        let held = self.with(|state| {
            // Whatever is left is slack that the system refused.
            state.space.busy.remove(std::mem::take(&mut loan.slack));
            state.held -= std::mem::take(&mut loan.room);
            state.held_peak = state.held_peak.max(state.held);
            state.held.min(state.space.ceiling)
        });
        if added > 0 {
            let device = self.device().id();
            defer(move || tracing::debug!(%device, added, held, "pool grew"));
        }
        Ok(())
    }

    /// Backs pages that count as held already.
    pub(super) fn commit(&self, pages: Range<usize>) -> Result<()> {
        self.device().commit(self.paging.to_commit(pages.clone(), self.ceiling()))?;
        self.watch.tell(Change::Committed, pages);
        Ok(())
    }

    /// If `pages` complete a huge page that was first touched as small ones, has the device make it
    /// one.
    fn consolidate(&self, pages: Range<usize>) {
        let start = HUGE_PAGE.round_down(pages.start);
        let huge = start..start + HUGE_PAGE.get();
        if start < pages.start && huge.end <= pages.end.min(self.device().capacity()) {
            self.device().consolidate(huge);
        }
    }
}
