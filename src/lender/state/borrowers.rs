//! All that the lender knows of those who have its pages.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::budget::{Budget, PoolId};
use crate::error::Result;

/// Whatever has pages that it may be able to do without, such as a heap or a KV cache.
///
/// Any thread may ask it, with no lock taken, also for a moment after it has left.
pub(crate) trait Borrower: Send + Sync {
    /// Gives back the pages that hold nothing.
    fn give_back(&self, urge: Urge) -> Result<()>;

    /// The pages that it would give back for a request, which may wait for streams.
    fn empty_pages(&self) -> Vec<Range<usize>> {
        Vec::new()
    }

    /// Evicts cached contents, to give back about `bytes`. Unless it `may_spill`, it keeps those
    /// that it would have to copy elsewhere first. False if it can evict nothing just now.
    fn evict(&self, _bytes: usize, _may_spill: bool) -> bool {
        false
    }

    /// The blocks and the bytes of the contents that it only caches.
    fn cached(&self) -> (usize, usize) {
        (0, 0)
    }

    /// Gives up cached contents, for its pool's sleep. False if it had none.
    fn shed(&self, _how: Shedding) -> bool {
        false
    }

    /// Its pool has just fallen asleep or woken. Once this returns, no copy of the borrower's own is
    /// under way on sleeping memory.
    fn follow_sleep(&self) {}

    /// The pages that no block touches, even if it keeps them as a graph's scratch memory.
    fn unused_pages(&self) -> Vec<Range<usize>> {
        Vec::new()
    }

    /// Whether it has memory that counts against one of `pools`, which are in order and not its own.
    fn bills_any(&self, _pools: &[PoolId]) -> bool {
        false
    }

    /// Panics unless its invariants hold. Gives how many addresses it has that are not set aside.
    #[cfg(any(test, feature = "invariants"))]
    fn check(&self) -> usize;
}

/// Why a borrower is asked for its empty pages.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urge {
    /// To spare the pool growth. The borrower may decline.
    Share,
    /// To see how many there are. That is not worth a wait for a stream.
    Look,
    /// A request would fail without them.
    Need,
    /// A trim, after which the pool uses no stream that has no blocks.
    Trim,
}

/// What becomes of cached contents around a sleep.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shedding {
    /// They go to a lower tier if there is one, unless they are to be saved.
    Spill,
    /// The oldest quarter of them is lost.
    Oldest,
    /// They are all lost, and so is all that the borrower knew of its live contents, which become zeros.
    Discard,
}

/// Names a borrower.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

struct Entry {
    pool: PoolId,
    borrower: Arc<dyn Borrower>,
    /// Its key among the listed ones.
    listing: Option<u64>,
    /// When the contents that it would evict first were last used, if it caches any.
    oldest: Option<u64>,
}

/// Dropping a borrower that comes out of here can end it, so that has to wait until after the lock.
#[derive(Default)]
pub struct Borrowers {
    entries: BTreeMap<Ticket, Entry>,
    /// Those that may have empty pages, in the order in which they said so.
    listed: BTreeMap<u64, Ticket>,
    /// Those that cache, oldest first, under their own pool and under each of its ancestors.
    caches: BTreeSet<(PoolId, u64, Ticket)>,
    /// The source of tickets and of keys.
    issued: u64,
}

impl Borrowers {
    pub fn issue_ticket(&mut self) -> Ticket {
        self.issued += 1;
        Ticket(self.issued)
    }

    pub fn add(&mut self, ticket: Ticket, pool: PoolId, borrower: Arc<dyn Borrower>) {
        self.entries.insert(ticket, Entry { pool, borrower, listing: None, oldest: None });
    }

    pub fn remove(&mut self, ticket: Ticket, budget: &Budget) -> Option<Arc<dyn Borrower>> {
        self.unlist(ticket);
        self.set_oldest(ticket, None, budget);
        self.entries.remove(&ticket).map(|entry| entry.borrower)
    }

    pub fn list(&mut self, ticket: Ticket) {
        if let Some(entry) = self.entries.get_mut(&ticket).filter(|it| it.listing.is_none()) {
            self.issued += 1;
            entry.listing = Some(self.issued);
            self.listed.insert(self.issued, ticket);
        }
    }

    pub fn unlist(&mut self, ticket: Ticket) {
        if let Some(key) = self.entries.get_mut(&ticket).and_then(|it| it.listing.take()) {
            self.listed.remove(&key);
        }
    }

    /// The listed borrowers, the latest first: their pages are likeliest to be in the processor's
    /// caches.
    pub fn listed(&self) -> impl Iterator<Item = (Ticket, PoolId, Arc<dyn Borrower>)> {
        self.listed.values().rev().map(|ticket| {
            let entry = &self.entries[ticket];
            (*ticket, entry.pool, entry.borrower.clone())
        })
    }

    /// Every borrower of `pool` and of its descendants.
    pub fn within(&self, pool: PoolId, budget: &Budget) -> Vec<Arc<dyn Borrower>> {
        self.of_pools(|it| budget.is_within(it, pool))
    }

    /// Every borrower of the `wanted` pools, the oldest first.
    pub fn of_pools(&self, wanted: impl Fn(PoolId) -> bool) -> Vec<Arc<dyn Borrower>> {
        let entries = self.entries.values().filter(|entry| wanted(entry.pool));
        entries.map(|entry| entry.borrower.clone()).collect()
    }

    pub fn set_oldest(&mut self, ticket: Ticket, oldest: Option<u64>, budget: &Budget) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let before = std::mem::replace(&mut entry.oldest, oldest);
        for pool in budget.lineage(entry.pool) {
            if let Some(before) = before {
                self.caches.remove(&(pool, before, ticket));
            }
            if let Some(oldest) = oldest {
                self.caches.insert((pool, oldest, ticket));
            }
        }
    }

    /// The caches of `pool` and of its descendants, each with the age of its oldest contents.
    pub fn caches(&self, pool: PoolId) -> impl Iterator<Item = (u64, Ticket)> {
        let all = (pool, 0, Ticket(0))..=(pool, u64::MAX, Ticket(u64::MAX));
        self.caches.range(all).map(|&(_, oldest, ticket)| (oldest, ticket))
    }

    pub fn pool_of(&self, ticket: Ticket) -> PoolId {
        self.entries[&ticket].pool
    }

    pub fn get(&self, ticket: Ticket) -> Arc<dyn Borrower> {
        self.entries[&ticket].borrower.clone()
    }
}
