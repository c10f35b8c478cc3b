//! All that the lender knows of those who have its pages.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::budget::PoolId;
use crate::error::Result;

/// Whatever has pages that it may be able to do without, such as a heap or a KV cache.
///
/// It is asked by the thread whose turn it is, with no lock taken, and gives pages with
/// [`Lender::take_back`](super::Lender::take_back).
pub(crate) trait Borrower: Send + Sync {
    /// Gives back the pages that hold nothing.
    fn give_back(&self, urge: Urge) -> Result<()>;

    /// When the contents that it would evict first were last used, by a clock that all borrowers
    /// share. `None` if it caches nothing.
    fn oldest(&self) -> Option<u64> {
        None
    }

    /// Evicts cached contents to give back about `bytes`. False if there was nothing to evict.
    fn evict(&self, _bytes: usize) -> Result<bool> {
        Ok(false)
    }

    /// The bytes that it would give back if it were asked for all that is free or cached.
    fn spare_bytes(&self) -> usize;

    /// Its free ranges, whose addresses it would give back with their pages.
    fn free_ranges(&self) -> Vec<Range<usize>> {
        Vec::new()
    }

    /// A count that rises whenever a user lets go of memory without the pool's figures showing it.
    fn releases(&self) -> u64 {
        0
    }

    /// Panics unless its invariants hold. Gives how many addresses it has that are not set aside.
    fn check(&self) -> usize;
}

/// Why free pages are asked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urge {
    /// To spare the pool growth. The borrower may decline.
    Share,
    /// To see whether they stay unused. It is not worth a wait for a stream.
    Watch,
    /// A request would fail without them.
    Need,
    /// A trim, after which the pool uses no stream that has no blocks.
    Trim,
}

/// A borrower's entry in the list.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// A borrower that is kept alive for a moment, and its pool. Dropping this can end the borrower, so
/// no lock may be taken then.
pub type Visit = (PoolId, Arc<dyn Borrower>);

#[derive(Default)]
pub struct Borrowers {
    list: BTreeMap<Ticket, (PoolId, Weak<dyn Borrower>)>,
    issued: u64,
    /// Where the next group starts.
    cursor: Ticket,
}

impl Borrowers {
    /// With thousands of child pools, asking them all would cost more than it saves.
    const GROUP: usize = 32;
    /// The first borrowers are the root's own, which tend to have the most, and the last are those
    /// of the latest requests.
    const AT_EACH_END: usize = 8;

    pub fn add(&mut self, pool: PoolId, borrower: Weak<dyn Borrower>) -> Ticket {
        self.issued += 1;
        self.list.insert(Ticket(self.issued), (pool, borrower));
        Ticket(self.issued)
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.list.remove(&ticket);
    }

    pub fn all(&self) -> Vec<Visit> {
        self.list.values().filter_map(visit).collect()
    }

    /// The borrowers that are being dropped. They cannot be asked, and stay listed until they have
    /// given back their pages.
    pub fn leaving(&self) -> Vec<Ticket> {
        let leaving = self.list.iter().filter(|(_, (_, borrower))| borrower.strong_count() == 0);
        leaving.map(|(&ticket, _)| ticket).collect()
    }

    pub fn is_leaving(&self, ticket: Ticket) -> bool {
        self.list.get(&ticket).is_some_and(|(_, borrower)| borrower.strong_count() == 0)
    }

    /// How many calls of [`next_group`](Self::next_group) reach every borrower.
    pub fn groups(&self) -> usize {
        if self.list.len() <= 2 * Self::AT_EACH_END + Self::GROUP {
            1
        } else {
            self.list.len() / Self::GROUP + 2
        }
    }

    /// The first and last few borrowers, and the next few in a round of all.
    pub fn next_group(&mut self) -> Vec<Visit> {
        if self.groups() == 1 {
            return self.all();
        }
        let mut rest = self.list.range(self.cursor..);
        let round = rest.by_ref().take(Self::GROUP).map(|(_, entry)| entry);
        let first = self.list.values().take(Self::AT_EACH_END);
        let last = self.list.values().rev().take(Self::AT_EACH_END);
        let group = first.chain(last).chain(round).filter_map(visit).collect();
        self.cursor = rest.next().map_or(Ticket::default(), |(&ticket, _)| ticket);
        group
    }
}

fn visit((pool, borrower): &(PoolId, Weak<dyn Borrower>)) -> Option<Visit> {
    Some((*pool, borrower.upgrade()?))
}
