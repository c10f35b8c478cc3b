//! The lender's records, and making a loan in them. Nothing here calls the device.

#![forbid(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;

use super::borrower::Borrowers;
use super::budget::{Budget, PoolId};
use super::space::Space;
use super::unfinished::{Unfinished, User};
use crate::device::Stream;
use crate::error::Error;

pub struct Books {
    pub budget: Budget,
    pub space: Space,
    pub unfinished: Unfinished,
    pub borrowers: Borrowers,
    /// The committed bytes: those that are lent, free, or on their way in or out.
    pub held: usize,
    pub held_peak: usize,
    /// Set while a request makes room, so that nobody else takes it.
    pub making_room: bool,
    /// Counts the times that pages came back.
    pub returns: u64,
    /// Counts the times that a limit rose or a reservation fell.
    pub loosenings: u64,
    /// The bytes that were committed and released in this turn, for `tracing`.
    pub moved: (usize, usize),
}

/// Why a request cannot be served.
pub(crate) enum Refusal {
    /// The live bytes and the request alone pass this pool's limit.
    Hopeless(PoolId),
    /// With whole pages counted, `wanted` more bytes would pass the limit of `pool`.
    Limit {
        pool: PoolId,
        wanted: usize,
    },
    /// No range of addresses is long enough.
    Addresses,
    Other(Error),
}

impl Refusal {
    /// The pool whose limit is in the way. Addresses and the system's memory are the root's.
    pub fn pool(&self) -> PoolId {
        match *self {
            Self::Hopeless(pool) | Self::Limit { pool, .. } => pool,
            Self::Addresses | Self::Other(_) => PoolId::ROOT,
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// What a loan may involve, from the cheapest up.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Terms {
    /// Free pages that are ready for use.
    Warm,
    /// Committing pages, where the limit has room for them.
    Grow,
    /// Releasing free pages to make that room, and waiting for other streams.
    Trade,
    /// Passing the limit.
    Exceed,
}

/// Pages that are booked to a pool, and what has to be done before it can use them.
pub struct Loan {
    pub pages: SmallVec<[Range<usize>; 1]>,
    /// Those of them that have to be committed.
    pub cold: Vec<Range<usize>>,
    /// The others whose work has to be waited for.
    pub users: Vec<User>,
    /// Whether the addresses were vacant, and not set aside.
    pub with_addresses: bool,
}

/// One chance for a borrower to choose pages.
pub(crate) struct Offer<'a> {
    books: &'a mut Books,
    pool: PoolId,
    stream: Option<&'a Stream>,
    terms: Terms,
    outcome: Result<Loan, Refusal>,
}

impl Offer<'_> {
    pub fn space(&self) -> &Space {
        &self.books.space
    }

    /// Whether the request fails unless a site is found, so that a slow search is worth it.
    pub fn is_last_chance(&self) -> bool {
        self.terms >= Terms::Trade
    }

    /// Whether any queued work may still use free pages.
    pub fn has_unfinished_work(&self) -> bool {
        !self.books.unfinished.batches.is_empty()
    }

    /// Whether a block may be served from pages that the borrower has already.
    pub fn allows_reuse(&self) -> bool {
        self.check(0, 0).is_ok()
    }

    fn check(&self, wanted: usize, cold: usize) -> Result<(), Refusal> {
        if self.terms == Terms::Exceed {
            return Ok(());
        }
        self.books.check_room(self.pool, wanted)?;
        let most = if self.terms == Terms::Warm { 0 } else { self.books.room_to_commit() };
        let is_over = self.books.held > self.books.limit();
        match self.terms == Terms::Trade || (cold <= most && !is_over) {
            true => Ok(()),
            false => Err(Refusal::Limit { pool: PoolId::ROOT, wanted }),
        }
    }

    /// Books `pages` to the pool, if the terms allow. They are vacant, or set aside by the caller.
    pub fn accept(&mut self, pages: &[Range<usize>]) -> bool {
        let Books { space, unfinished, .. } = &*self.books;
        let cold: Vec<_> = pages.iter().flat_map(|pages| space.free.missing(pages)).collect();
        let others = || unfinished.users(pages).filter(|user| !user.is(self.stream));
        if self.terms == Terms::Warm && others().next().is_some() {
            return false;
        }
        if let Err(refusal) = self.check(total(pages), total(&cold)) {
            self.outcome = Err(refusal);
            return false;
        }
        let users = others().cloned().collect();
        let with_addresses =
            pages.first().is_some_and(|it| space.vacant.around(it.start).is_some());
        for pages in pages {
            self.books.space.vacant.remove(pages.clone());
            self.books.space.unfree(pages);
        }
        self.books.budget.lend(self.pool, total(pages));
        self.outcome = Ok(Loan { pages: pages.into(), cold, users, with_addresses });
        true
    }
}

impl Books {
    pub fn new(budget: Budget, space: Space) -> Self {
        let (unfinished, borrowers, held, held_peak, returns, moved) = Default::default();
        let (making_room, loosenings) = (false, 0);
        Self {
            budget,
            space,
            unfinished,
            borrowers,
            held,
            held_peak,
            making_room,
            loosenings,
            returns,
            moved,
        }
    }

    /// The bound on the committed bytes.
    pub fn limit(&self) -> usize {
        self.budget.line(PoolId::ROOT).limit
    }

    pub fn is_within_limits(&self) -> bool {
        self.held <= self.limit() && self.budget.is_within_limits()
    }

    pub fn room_to_commit(&self) -> usize {
        self.limit().saturating_sub(self.held)
    }

    /// Refuses `wanted` more bytes for `pool` if they would pass a limit.
    pub fn check_room(&self, pool: PoolId, wanted: usize) -> Result<(), Refusal> {
        let highest = self.budget.shortfalls(pool, wanted).last();
        highest.map_or(Ok(()), |short| Err(Refusal::Limit { pool: short.pool, wanted }))
    }

    /// Lets `choose` pick pages for `pool`, among all but those whose users it must `avoid`.
    pub fn offer(
        &mut self,
        (pool, stream): (PoolId, Option<&Stream>),
        terms: Terms,
        avoid: impl Fn(&User) -> bool,
        choose: impl FnOnce(&mut Offer<'_>),
    ) -> Result<Loan, Refusal> {
        let avoided = self.unfinished.pages_of(avoid);
        let hidden: Vec<_> = avoided.flat_map(|pages| self.space.vacant.present(pages)).collect();
        hidden.iter().for_each(|pages| self.space.vacant.remove(pages.clone()));
        let mut offer =
            Offer { books: self, pool, stream, terms, outcome: Err(Refusal::Addresses) };
        choose(&mut offer);
        let outcome = offer.outcome;
        self.space.vacant.extend(hidden);
        outcome
    }

    /// The loan's pages are ready for use.
    pub fn complete(&mut self, pool: PoolId, loan: &Loan) {
        loan.pages.iter().for_each(|pages| self.unfinished.remove(pages));
        self.budget.note_peaks(pool);
    }

    /// Undoes a loan, whose `cold` pages are those that were not committed.
    pub fn cancel(&mut self, pool: PoolId, loan: &Loan) {
        self.take_back(pool, &loan.pages, &[], loan.with_addresses);
        loan.cold.iter().for_each(|pages| self.space.free.remove(pages.clone()));
    }

    pub fn take_back(
        &mut self,
        pool: PoolId,
        pages: &[Range<usize>],
        users: &[User],
        vacate: bool,
    ) {
        if pages.is_empty() {
            return;
        }
        self.returns += 1;
        self.budget.take_back(pool, total(pages));
        self.space.free.extend(pages.iter().cloned());
        self.space.vacant.extend(pages.iter().filter(|_| vacate).cloned());
        users.iter().for_each(|user| self.unfinished.add(user, pages));
    }

    /// Counts as free the vacant pages of `committed`, a range that the device holds.
    pub fn adopt_committed(&mut self, committed: Range<usize>) {
        let Space { vacant, free, .. } = &mut self.space;
        let before = free.total();
        free.extend(vacant.present(committed));
        self.held += free.total() - before;
        self.held_peak = self.held_peak.max(self.held);
    }
}

pub fn total(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}
