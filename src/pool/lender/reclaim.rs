//! Asking borrowers for pages, in one order: free pages, and then cached contents, oldest first.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::books::{Books, Refusal};
use super::borrower::{Borrower, Urge, Visit};
use super::budget::{Budget, PoolId};
use super::turn::Turn;
use crate::device::Stream;
use crate::error::Result;
use crate::sync::{Backoff, forks};

/// Where several borrowers cache, the oldest is chosen again after this many bytes.
const EVICTION_STEP: usize = 4 << 20;
/// How long to wait for borrowers that are being dropped.
const LEAVING_WAIT: Duration = Duration::from_secs(1);

/// Who wants room, and what may be done to make it.
#[derive(Clone, Copy)]
pub(crate) struct Ask<'a> {
    pub pool: PoolId,
    /// The stream that the pages are for.
    pub stream: Option<&'a Stream>,
    /// The bytes of the request, which are evicted at a time where no limit says how many to.
    pub len: usize,
    /// The borrower that asks. It is not asked to share or to evict.
    pub asker: Option<&'a dyn Borrower>,
    /// Whether the asker keeps its free pages too, because the request counts on them.
    pub keeps_own: bool,
    /// For a request that can do without: only contents older than this are evicted for it.
    pub older_than: Option<u64>,
    /// Whether to pass the limit if there is no other way.
    pub exceed: bool,
}

impl Ask<'_> {
    pub fn new(pool: PoolId, len: usize) -> Self {
        let (stream, asker, older_than) = (None, None, None);
        Self { pool, stream, len, asker, keeps_own: false, older_than, exceed: false }
    }

    pub(super) fn is_from(&self, (_, borrower): &Visit) -> bool {
        self.asker.is_some_and(|asker| std::ptr::addr_eq(asker, &**borrower))
    }
}

impl Turn<'_> {
    /// Asks for pages until `attempt` succeeds. Nobody else is lent any meanwhile, so this ends, and
    /// the room that it makes goes to the request.
    pub(super) fn reclaim<T>(
        &self,
        ask: Ask<'_>,
        mut attempt: impl FnMut(&mut Books) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.books.lock().making_room = true;
        let _end =
            scopeguard::guard((), |()| self.books.lock().making_room = self.is_within_reclaim());
        loop {
            let mut refusal = match self.take_free_pages(ask, &mut attempt) {
                Err(refusal) => refusal,
                done => return done,
            };
            let (caches, mut has_evicted) = (self.caches_for(ask, &refusal), false);
            while self.evict_oldest(ask, &caches, &refusal)? {
                match attempt(&mut self.books.lock()) {
                    Err(again) => (refusal, has_evicted) = (again, true),
                    done => return done,
                }
            }
            // Evictions can leave more pages free, or fill a lower tier in the same pool.
            if !has_evicted {
                // A cache whose drop has begun meanwhile was not among the `caches`.
                self.wait_for_leavers();
                return attempt(&mut self.books.lock());
            }
        }
    }

    /// Goes round all borrowers, a group at a time, until a whole round brings nothing.
    fn take_free_pages<T>(
        &self,
        ask: Ask<'_>,
        attempt: &mut impl FnMut(&mut Books) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut fruitless = 0;
        loop {
            let mut books = self.books.lock();
            let (before, group) = (books.returns, books.borrowers.next_group());
            drop(books);
            for visit in group.into_iter().filter(|it| !(ask.keeps_own && ask.is_from(it))) {
                visit.1.give_back(Urge::Need)?;
            }
            let mut books = self.books.lock();
            fruitless = if books.returns == before { fruitless + 1 } else { 0 };
            match attempt(&mut books) {
                Err(_) if fruitless < books.borrowers.groups() => {}
                Err(refusal) => {
                    let before = books.returns;
                    drop(books);
                    self.wait_for_leavers();
                    if self.books.lock().returns == before {
                        return Err(refusal);
                    }
                }
                done => return done,
            }
        }
    }

    /// Waits until the borrowers that other threads are dropping have given back their pages.
    fn wait_for_leavers(&self) {
        let leaving = self.books.lock().borrowers.leaving();
        let (deadline, mut backoff) = (Instant::now() + LEAVING_WAIT, Backoff::default());
        for ticket in leaving {
            while self.books.lock().borrowers.is_leaving(ticket) {
                if Instant::now() > deadline {
                    // A fork may have left the thread behind, and then no later request waits.
                    if forks() > 0 {
                        self.unregister(ticket);
                    }
                    break;
                }
                backoff.pause();
            }
        }
    }

    /// The borrowers that have something cached. None if evicting all of it would not do: a cache
    /// is not emptied for a request that would fail anyway.
    fn caches_for(&self, ask: Ask<'_>, refusal: &Refusal) -> Vec<Visit> {
        let mut caches = self.books.lock().borrowers.all();
        caches.retain(|visit| !ask.is_from(visit) && visit.1.oldest().is_some());
        let would_do = match *refusal {
            // One eviction must not start another.
            _ if self.is_within_reclaim() => false,
            _ if caches.is_empty() || ask.older_than.is_some() => true,
            Refusal::Limit { wanted, .. } => {
                self.budget_after_reclaim(ask).shortfalls(ask.pool, wanted).next().is_none()
            }
            // With pages, a cache keeps its addresses.
            Refusal::Addresses => !self.paged,
            Refusal::Hopeless(_) => false,
            Refusal::Other(_) => true,
        };
        if would_do { caches } else { Vec::new() }
    }

    /// False if none of the `caches` has anything to evict that would help.
    fn evict_oldest(&self, ask: Ask<'_>, caches: &[Visit], refusal: &Refusal) -> Result<bool> {
        let mut by_age: Vec<_> =
            caches.iter().filter_map(|it| Some((it.1.oldest()?, it))).collect();
        by_age.retain(|&(age, _)| ask.older_than.is_none_or(|than| age < than));
        by_age.sort_by_key(|&(age, _)| age);
        let mut bytes = ask.len;
        if let Refusal::Limit { wanted, .. } = *refusal {
            let budget = &mut self.books.lock().budget;
            by_age.retain(|(_, (pool, _))| budget.would_help(*pool, ask.pool, wanted));
            bytes = budget.shortfalls(ask.pool, wanted).map(|it| it.bytes).max().unwrap_or(0);
        }
        if by_age.len() > 1 {
            bytes = bytes.min(EVICTION_STEP);
        }
        for (_, (_, cache)) in by_age {
            if cache.evict(bytes.max(1))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The budget as it would be if everyone but the asker gave back all that they can.
    fn budget_after_reclaim(&self, ask: Ask<'_>) -> Budget {
        let mut givers = self.books.lock().borrowers.all();
        self.wait_for_leavers();
        givers.retain(|visit| !(ask.keeps_own && ask.is_from(visit)));
        let spare: Vec<_> = givers.iter().map(|(pool, it)| (*pool, it.spare_bytes())).collect();
        let mut budget = self.books.lock().budget.clone();
        spare.into_iter().for_each(|(pool, bytes)| budget.take_back(pool, bytes));
        budget
    }

    /// Asks for pages until the pool has room for `bytes` more.
    pub fn make_room(&self, ask: Ask<'_>, bytes: usize) -> Result<(), Refusal> {
        let has_room = |books: &mut Books| books.check_room(ask.pool, bytes);
        let at_once = has_room(&mut self.books.lock());
        at_once.or_else(|_| self.reclaim(ask, has_room))
    }

    /// The bytes that the pool could be lent if everyone but the asker gave back all that they can.
    pub fn room_after_reclaim(&self, ask: Ask<'_>) -> usize {
        self.budget_after_reclaim(ask).room(ask.pool)
    }
}
