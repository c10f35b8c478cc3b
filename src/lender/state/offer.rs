//! Booking a loan, and ending it.

use std::ops::Range;

use super::all::State;
use super::budget::{Claim, PoolId};
use super::space::{Site, Widen};
use super::unfinished::User;
use crate::device::SleepFlag;
use crate::device::pages::round_growth;
use crate::lender::need::{Loan, Need, Refusal, Terms, total};

/// With more batches of unfinished pages than this, a request first looks which have finished.
const MAX_BATCHES: usize = 16;

/// One chance for a borrower to choose pages, with the lender locked.
pub(crate) struct Offer<'a> {
    pub state: &'a mut State,
    need: &'a Need<'a>,
    terms: Terms,
}

impl State {
    /// Lets `choose` pick pages for `need`, among those that the terms allow.
    pub(in crate::lender) fn offer(
        &mut self,
        need: &Need<'_>,
        terms: Terms,
        choose: impl FnOnce(&mut Offer<'_>) -> Result<Loan, Refusal>,
    ) -> Result<Loan, Refusal> {
        if self.sleep.is_asleep(need.pool) && !need.is_waking {
            return Err(SleepFlag::error().into());
        }
        let has_turn = terms >= Terms::Trade && !need.is_optional();
        let should_settle = terms == Terms::Free && self.unfinished.batches.len() > MAX_BATCHES;
        if (self.is_making_room && !has_turn) || should_settle {
            return Err(Refusal::NotYet);
        }
        let is_avoided = |user: &User| match terms {
            Terms::Free | Terms::Commit => !user.precedes(need),
            _ => need.avoid.contains(user),
        };
        let unusable = self.unfinished.pages_of(is_avoided).chain(self.space.busy.iter());
        let unusable = unusable.chain(self.left_behind.pages_of(|_| true));
        let hidden: Vec<_> = unusable.flat_map(|pages| self.space.vacant.present(pages)).collect();
        for pages in &hidden {
            self.space.vacant.remove(pages.clone());
        }
        let outcome = choose(&mut Offer { state: self, need, terms });
        self.space.vacant.extend(hidden);
        match outcome {
            Err(Refusal::Addresses) if self.space.busy.total() > 0 => Err(Refusal::NotYet),
            Err(Refusal::Addresses) if !self.left_behind.batches.is_empty() => {
                Err(Refusal::LeftBehind)
            }
            outcome => outcome,
        }
    }

    /// Finds room under the root's limit for the loan's cold pages: room that is left, and then free
    /// pages to trade. Changes nothing if that is not enough, unless the loan `may_exceed`.
    pub(in crate::lender) fn fund(&mut self, need: &Need<'_>, loan: &mut Loan, may_exceed: bool) {
        let (cold, free) = (total(&loan.cold), self.space.free.total());
        let lacking = (self.held + cold).saturating_sub(self.limit());
        if lacking <= free || may_exceed {
            let bytes = if need.must_trade { lacking.max(cold) } else { lacking };
            loan.traded = self.take_to_trade(need, bytes);
            loan.room = cold.saturating_sub(total(&loan.traded));
            loan.is_funded = true;
            self.held += loan.room;
        }
    }

    /// Makes about `bytes` of free pages busy. Those that cannot move come last.
    fn take_to_trade(&mut self, need: &Need<'_>, bytes: usize) -> Vec<Range<usize>> {
        let fixed = self.unfinished.pages_of(|user| user.holds_pages_in_place(need));
        let fixed: Vec<_> = fixed.flat_map(|pages| self.space.free.present(pages)).collect();
        for pages in &fixed {
            self.space.free.remove(pages.clone());
        }
        let mut traded = self.space.take_to_release(bytes, usize::MAX);
        self.space.free.extend(fixed);
        traded.extend(self.space.take_to_release(bytes.saturating_sub(total(&traded)), usize::MAX));
        traded
    }

    /// The loan's pages are ready for use.
    pub(in crate::lender) fn complete(&mut self, pool: PoolId, loan: &Loan) {
        for pages in &loan.pages {
            self.unfinished.remove(pages);
        }
        self.budget.note_peaks(pool, !self.exceeded.is_empty());
        self.pending_loans -= usize::from(loan.is_pending);
        self.review_exceeded();
    }

    /// Undoes a pending loan, whose `cold` pages are those that were not committed.
    pub fn cancel(&mut self, pool: PoolId, loan: &Loan) {
        self.make_free(pool, &loan.pages, &[]);
        if loan.has_addresses {
            self.space.vacant.extend(loan.pages.iter().cloned());
        }
        for pages in &loan.cold {
            self.space.free.remove(pages.clone());
        }
        for pages in &loan.traded {
            self.space.make_free(pages.clone());
        }
        self.space.busy.remove(loan.slack.clone());
        self.held -= loan.room;
        self.pending_loans -= 1;
        self.claim(&[Claim::used(pool, -(loan.claimed as isize))]);
        self.review_exceeded();
    }
}

impl Offer<'_> {
    /// The offset by which blocks end.
    pub fn ceiling(&self) -> usize {
        self.state.space.ceiling
    }

    /// A site for the block, in a heap that ends at `heap_end`.
    pub fn find_site(&self, heap_end: usize, widen: impl Widen) -> Result<Site, Refusal> {
        let space = &self.state.space;
        let mut site = space.find(self.need, heap_end, &widen);
        // The request fails unless a site is found, so a slow search is worth it.
        if site.is_none() && self.terms >= Terms::Trade {
            site = space.search(self.need, &widen);
        }
        site.ok_or_else(|| self.why_no_site())
    }

    /// A site for a borrower that has no heap.
    pub fn find_site_alone(&self) -> Result<Site, Refusal> {
        self.state.space.find_alone(self.need).ok_or(Refusal::Addresses)
    }

    /// Sets addresses aside for a block that grows from its start, where pages are free if it can.
    pub fn set_aside(&mut self) -> Result<Range<usize>, Refusal> {
        let site = match self.state.space.find_warm_start(self.need) {
            Some(site) => site,
            None if self.terms == Terms::Free => return Err(Refusal::NotYet),
            None => self.find_site_alone()?,
        };
        Ok(self.state.set_aside(site.block))
    }

    /// If a limit is in the way too, there is no point in evicting for addresses.
    fn why_no_site(&self) -> Refusal {
        let budget = &self.state.budget;
        let least = self.need.size.saturating_sub(2 * self.state.space.page().get());
        let is_too_low = |pool: &PoolId| budget.of(*pool).used + least > budget.of(*pool).limit;
        let children = budget.lineage(self.need.pool).filter(|&pool| pool != PoolId::ROOT);
        children.filter(is_too_low).last().map_or(Refusal::Addresses, Refusal::limit_of)
    }

    /// Books `pages`, which are vacant or set aside by the caller, and claims them.
    pub fn accept(&mut self, pages: &[Range<usize>]) -> Result<Loan, Refusal> {
        let bytes = total(pages);
        self.book(pages, Some(bytes))
    }

    /// The same for a borrower that keeps its claim up to date itself.
    pub fn accept_unclaimed(&mut self, pages: &[Range<usize>]) -> Result<Loan, Refusal> {
        self.book(pages, None)
    }

    fn book(&mut self, pages: &[Range<usize>], claim: Option<usize>) -> Result<Loan, Refusal> {
        let (Need { pool, .. }, space) = (*self.need, &self.state.space);
        let users = self.state.unfinished.users(pages).filter(|user| !user.precedes(self.need));
        let mut loan = Loan {
            pages: pages.into(),
            cold: pages.iter().flat_map(|pages| space.free.missing(pages)).collect(),
            users: users.cloned().collect(),
            has_addresses: pages.first().is_some_and(|it| space.vacant.around(it.start).is_some()),
            claimed: claim.unwrap_or(0),
            ..Loan::default()
        };
        self.check_terms(&loan)?;
        if claim.is_some() {
            self.claim(loan.claimed)?;
        }

        let state = &mut *self.state;
        for pages in pages {
            state.space.vacant.remove(pages.clone());
            state.space.unfree(pages);
        }
        state.budget.lend(pool, total(pages));
        state.sleep.own(pool, pages);
        if self.terms == Terms::Exceed || state.budget.excess(pool, 0).is_none() {
            state.fund(self.need, &mut loan, self.terms == Terms::Exceed);
        }
        let has_work = !(loan.cold.is_empty() && loan.traded.is_empty() && loan.users.is_empty());
        loan.is_pending = has_work || !loan.is_funded;
        if loan.is_pending {
            state.pending_loans += 1;
            self.add_slack(&mut loan);
        } else {
            state.complete(pool, &loan);
        }
        Ok(loan)
    }

    fn check_terms(&self, loan: &Loan) -> Result<(), Refusal> {
        let state = &*self.state;
        let is_busy = |pages: &Range<usize>| state.space.busy.count(pages.clone()) > 0;
        let needs_eviction = state.budget.excess(self.need.pool, total(&loan.pages)).is_some();
        let needs_trade = state.held + total(&loan.cold) > state.limit();
        let least = if needs_eviction {
            Terms::Evict
        } else if needs_trade {
            Terms::Trade
        } else if !loan.cold.is_empty() || !loan.users.is_empty() {
            Terms::Commit
        } else {
            Terms::Free
        };
        if self.terms < least || loan.pages.iter().any(is_busy) {
            return Err(Refusal::NotYet);
        }
        if state.left_behind.users(&loan.cold).next().is_some() {
            return Err(Refusal::LeftBehind);
        }
        Ok(())
    }

    fn claim(&mut self, bytes: usize) -> Result<(), Refusal> {
        let (Need { pool, arrival, .. }, state) = (*self.need, &mut *self.state);
        let claim = [Claim::used(pool, bytes as isize)];
        if self.terms == Terms::Exceed {
            state.claim(&claim);
            if !state.exceeded.contains(&pool) {
                state.exceeded.push(pool);
            }
            return Ok(());
        }
        // Beyond a limit, even a block that needs no page is refused.
        if !state.exceeded.is_empty() {
            let budget = &state.budget;
            let is_over = |pool: &PoolId| budget.of(*pool).used > budget.of(*pool).limit;
            if let Some(over) = budget.lineage(pool).filter(is_over).last() {
                return Err(Refusal::limit_of(over));
            }
        }
        state.try_claim(&claim, arrival)
    }

    /// Adds the vacant pages that complete the loan's last huge page, if the limit has room.
    fn add_slack(&mut self, loan: &mut Loan) {
        let state = &mut *self.state;
        let Some(end) = loan.cold.first().map(|pages| pages.end) else { return };
        let Some(vacant) = state.space.vacant.around(end) else { return };
        let ample = state.space.page().outward(0..round_growth(end)).end;
        let slack = end..ample.min(vacant.end);
        if loan.has_addresses
            && loan.is_funded
            && loan.traded.is_empty()
            && slack.len() <= state.room_to_commit()
            && state.space.free.count(slack.clone()) == 0
        {
            state.space.busy.insert(slack.clone());
            state.held += slack.len();
            loan.room += slack.len();
            loan.slack = slack;
        }
    }
}
