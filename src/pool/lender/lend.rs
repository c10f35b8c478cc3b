//! Getting a borrower its pages by the cheapest means that works: pages that are free already, other
//! borrowers' free pages, growth, and at last whatever can be asked back.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::books::{Books, Loan, Offer, Refusal, Terms, total};
use super::borrower::Urge;
use super::reclaim::Ask;
use super::shared::Lender;
use super::space::Need;
use super::turn::Turn;
use super::unfinished::User;
use crate::device::pages::{HUGE_PAGE, round_growth};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::fence::order_after;

/// With more batches of unfinished pages than this, a request first looks which have finished.
const MAX_BATCHES: usize = 16;

/// A borrower's side of one request.
pub(crate) trait Taker {
    /// Picks pages, and tries to [`accept`](Offer::accept) them. The books are locked.
    fn choose(&mut self, offer: &mut Offer<'_>);

    /// Forgets the pages that were accepted, because they could not be committed.
    fn undo(&mut self) {}
}

/// These very pages, in addresses that the borrower has set aside.
impl Taker for &[Range<usize>] {
    fn choose(&mut self, offer: &mut Offer<'_>) {
        offer.accept(self);
    }
}

impl Lender {
    /// Lends pages that are free and ready, if there are such. This never waits.
    pub fn lend_warm(&self, ask: Ask<'_>, taker: &mut dyn Taker) -> bool {
        let mut books = self.books.lock();
        if books.making_room || books.unfinished.batches.len() > MAX_BATCHES {
            return false;
        }
        let loan = offer_without_waits(&mut books, ask, Terms::Warm, taker);
        loan.map(|loan| books.complete(ask.pool, &loan)).is_ok()
    }
}

/// Offers all pages but those that another stream may still use.
fn offer_without_waits(
    books: &mut Books,
    ask: Ask<'_>,
    terms: Terms,
    taker: &mut dyn Taker,
) -> Result<Loan, Refusal> {
    let is_foreign = |user: &User| !user.is(ask.stream);
    books.offer((ask.pool, ask.stream), terms, is_foreign, |offer| taker.choose(offer))
}

impl Turn<'_> {
    /// Lends `taker` the pages that it chooses, committed and ready for use on the stream.
    pub fn lend(&self, ask: Ask<'_>, taker: &mut dyn Taker) -> Result<(), Refusal> {
        if let Some(loan) = self.arrange_politely(ask, taker)? {
            match self.fulfil(ask, loan, taker) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                done => return Ok(done?),
            }
        }
        loop {
            let loan = self.arrange_by_force(ask, taker)?;
            match self.fulfil(ask, loan, taker) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => self.relieve(ask, error)?,
                done => return Ok(done?),
            }
        }
    }

    /// A loan that makes no stream wait, and needs nothing released or evicted.
    fn arrange_politely(&self, ask: Ask<'_>, taker: &mut dyn Taker) -> Result<Option<Loan>> {
        let mut offer = |terms| offer_without_waits(&mut self.books.lock(), ask, terms, taker).ok();
        let settle = || self.settle(|user| !user.is(ask.stream), false);
        settle()?;
        if let Some(loan) = offer(Terms::Warm) {
            return Ok(Some(loan));
        }
        // Others' free pages cannot move into addresses that are set aside.
        if !ask.keeps_own {
            let group = self.books.lock().borrowers.next_group();
            for visit in group.iter().filter(|visit| !ask.is_from(visit)) {
                let before = self.books.lock().returns;
                visit.1.give_back(Urge::Share)?;
                if self.books.lock().returns != before {
                    settle()?;
                    if let Some(loan) = offer(Terms::Warm) {
                        return Ok(Some(loan));
                    }
                }
            }
        }
        Ok(offer(Terms::Grow))
    }

    fn arrange_by_force(&self, ask: Ask<'_>, taker: &mut dyn Taker) -> Result<Loan, Refusal> {
        // No stream can wait for one that is being captured into another graph.
        let mut captured: Vec<_> =
            self.books.lock().unfinished.batches.iter().map(|it| it.user.clone()).collect();
        captured.retain(|user| !user.is(ask.stream) && user.is_capturing());
        let mut offer = |books: &mut Books, terms| {
            let avoid = |user: &User| captured.contains(user);
            books.offer((ask.pool, ask.stream), terms, avoid, |offer| taker.choose(offer))
        };
        if ask.keeps_own
            && let Ok(loan) = offer(&mut self.books.lock(), Terms::Trade)
        {
            return Ok(loan);
        }
        match self.reclaim(ask, |books| offer(books, Terms::Trade)) {
            Err(Refusal::Limit { .. }) if ask.exceed => {
                self.detours.fetch_add(usize::from(!self.is_exceeded.swap(true, Relaxed)), Relaxed);
                offer(&mut self.books.lock(), Terms::Exceed)
            }
            other => other,
        }
    }

    /// Makes the loan's pages ready, or else cancels it.
    fn fulfil(&self, ask: Ask<'_>, loan: Loan, taker: &mut dyn Taker) -> Result<()> {
        let mut loan = scopeguard::guard(loan, |loan| {
            taker.undo();
            self.books.lock().cancel(ask.pool, &loan);
        });
        for user in &loan.users {
            match (user, ask.stream) {
                (User::Stream(earlier), Some(stream)) => order_after(stream, earlier)?,
                _ => self.device().synchronize()?,
            }
        }
        let most = self.books.lock().limit().saturating_sub(total(&loan.cold));
        self.release_down_to(most)?;
        while let Some(pages) = loan.cold.last().cloned() {
            let is_last = loan.cold.len() == 1;
            if !(is_last && loan.with_addresses && self.commit_with_slack(pages.clone())) {
                self.commit(pages.clone())?;
            }
            if !loan.with_addresses {
                self.consolidate(pages);
            }
            loan.cold.pop();
        }
        self.books.lock().complete(ask.pool, &scopeguard::ScopeGuard::into_inner(loan));
        Ok(())
    }

    /// Commits `pages` together with the vacant ones that complete their huge page, if the limit has
    /// room for those. They stay free.
    fn commit_with_slack(&self, pages: Range<usize>) -> bool {
        let books = self.books.lock();
        let ample = pages.start..self.page.outward(0..round_growth(pages.end)).end;
        let vacant = books.space.vacant.around(pages.end).unwrap_or_default();
        let slack = pages.end..ample.end.min(vacant.end).max(pages.end);
        let is_possible = books.space.free.count(slack.clone()) == 0
            && pages.len() + slack.len() <= books.room_to_commit();
        drop(books);
        let done = is_possible && !slack.is_empty() && self.commit(pages.start..slack.end).is_ok();
        if done {
            self.books.lock().space.free.insert(slack);
        }
        done
    }

    /// If `pages` complete a huge page that was first touched as small ones, has the device make it
    /// one.
    fn consolidate(&self, pages: Range<usize>) {
        let start = HUGE_PAGE.round_down(pages.start);
        let huge = start..start + HUGE_PAGE.get();
        if start < pages.start && huge.end <= pages.end {
            self.device().consolidate(huge);
        }
    }

    /// The system has refused memory. Gives it the free pages or, failing those, cached ones. With
    /// nothing left to give, its `error` stands.
    fn relieve(&self, ask: Ask<'_>, error: Error) -> Result<(), Refusal> {
        let has_free_pages = |books: &mut Books| match books.space.free.total() {
            0 => Err(Refusal::Other(error.clone())),
            _ => Ok(()),
        };
        if !self.paged {
            return Err(error.into());
        }
        self.reclaim(ask, has_free_pages)?;
        Ok(self.release_down_to(0)?)
    }

    /// Sets addresses aside for a block that grows from its start, where pages are free if it can.
    pub fn set_aside(&self, ask: Ask<'_>, need: Need) -> Result<Range<usize>, Refusal> {
        let take = |books: &mut Books, only_warm: bool| {
            let space = &mut books.space;
            let any = || space.find(need, 0, |run| run).or_else(|| space.search(need, |run| run));
            let site = space.find_warm_start(need).or_else(|| (!only_warm).then(any)?);
            let block = site.ok_or(Refusal::Addresses)?.block;
            space.vacant.remove(block.clone());
            space.set_aside += block.len();
            Ok(block)
        };
        let warm = take(&mut self.books.lock(), true);
        warm.or_else(|_| {
            let group = self.books.lock().borrowers.next_group();
            group.into_iter().try_for_each(|(_, borrower)| borrower.give_back(Urge::Share))?;
            let any = take(&mut self.books.lock(), false);
            any.or_else(|_| self.reclaim(ask, |books| take(books, false)))
        })
    }

    /// Sets aside the far end of the longest vacant range, so that heaps can go on growing in one
    /// piece. `len` is told that range's length, and gives how much of it to take.
    pub fn set_aside_at_end(
        &self,
        ask: Ask<'_>,
        wish: usize,
        len: impl FnOnce(usize) -> Result<usize>,
    ) -> Result<Range<usize>> {
        let longest = |books: &Books| {
            let longest = books.space.vacant.longest();
            self.page.inward(longest.start..longest.end.min(books.space.ceiling))
        };
        let is_enough = |books: &mut Books| match longest(books).len() >= wish {
            true => Ok(()),
            false => Err(Refusal::Addresses),
        };
        // Free pages may be all that is in the way.
        let at_once = is_enough(&mut self.books.lock());
        if let Err(Refusal::Other(error)) = at_once.or_else(|_| self.reclaim(ask, is_enough)) {
            return Err(error);
        }
        let mut books = self.books.lock();
        let usable = longest(&books);
        let addresses = usable.end - len(usable.len())?..usable.end;
        books.space.vacant.remove(addresses.clone());
        books.space.set_aside += addresses.len();
        Ok(addresses)
    }
}
