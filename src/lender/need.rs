//! A request as the lender sees it, and the two answers that it can get.

#![forbid(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;

use super::grid::Grid;
use super::state::{Arrival, PoolId, Ticket, User};
use crate::device::Stream;
use crate::error::Error;

/// Who wants room, and for what.
#[derive(Clone, Copy)]
pub(crate) struct Need<'a> {
    pub pool: PoolId,
    /// The bytes that were asked for.
    pub len: usize,
    /// The bytes to take: `len`, rounded up.
    pub size: usize,
    /// Where a block may start. `None` if the borrower has the addresses already, or needs none.
    pub grid: Option<Grid>,
    /// The stream that the pages are for.
    pub stream: Option<&'a Stream>,
    /// Whether graphs will replay on them.
    pub is_for_graph: bool,
    pub priority: Priority,
    /// When the work that makes this request began.
    pub arrival: Arrival,
    /// The borrower that asks, which is not asked to share.
    pub asker: Option<Ticket>,
    /// The users whose pages must not be lent, since no stream can wait for them now.
    pub avoid: &'a [User],
    /// Whether free pages are to be traded even where the limit has room, since the system has none.
    pub must_trade: bool,
    /// Whether it is made to wake the pool. A sleeping pool is refused any other.
    pub is_waking: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Priority {
    /// For contents that are only cached. Such a request never waits for the turn or for a loan.
    Optional,
    /// The same for a spill, which makes no other cache spill in turn.
    Spill,
    Ordinary,
    /// Passes the limit if there is no other way.
    BeyondLimit,
}

impl Need<'_> {
    /// An ordinary need for room, with no addresses and no stream.
    pub fn new(pool: PoolId, arrival: Arrival, len: usize) -> Self {
        Self {
            pool,
            len,
            size: len,
            grid: None,
            stream: None,
            is_for_graph: false,
            priority: Priority::Ordinary,
            arrival,
            asker: None,
            avoid: &[],
            must_trade: false,
            is_waking: false,
        }
    }

    pub fn is_optional(&self) -> bool {
        matches!(self.priority, Priority::Optional | Priority::Spill)
    }
}

/// What a loan may involve. Each allows all that those before it do.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Terms {
    /// Free pages that are ready for use.
    Free,
    /// Committing pages, where the limit has room for them.
    Commit,
    /// Moving or releasing free pages to make that room, and waiting for other streams.
    Trade,
    /// Evicting cached contents.
    Evict,
    /// Passing the limit.
    Exceed,
}

/// Pages that are booked to a pool, and what has to be done before it can use them.
#[derive(Default)]
pub(crate) struct Loan {
    pub(super) pages: SmallVec<[Range<usize>; 1]>,
    /// Those of them that have to be committed.
    pub(super) cold: Vec<Range<usize>>,
    /// Vacant pages after them, which are worth committing in the same call. They will be free.
    pub(super) slack: Range<usize>,
    /// Free pages that are moved to the cold ones, or else released to make room for those.
    pub(super) traded: Vec<Range<usize>>,
    /// Whether there is room for the cold pages once those are released.
    pub(super) is_funded: bool,
    /// The bytes that count as held for it already, and are not committed yet.
    pub(super) room: usize,
    /// The others whose work on the pages has to be waited for.
    pub(super) users: Vec<User>,
    /// Whether the addresses were vacant, and not set aside.
    pub(super) has_addresses: bool,
    /// What it has added to the pool's claim.
    pub(super) claimed: usize,
    /// False if the pages can be used at once.
    pub(super) is_pending: bool,
}

impl Loan {
    /// Whether there is work to do before the pages can be used.
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }
}

/// Why a request is not served.
#[derive(Clone)]
pub(crate) enum Refusal {
    /// The request would pass the limits of these pools, which may be one and the same.
    Limit {
        nearest: PoolId,
        highest: PoolId,
    },
    /// It would take room that an earlier request is waiting for.
    Waiters(PoolId),
    /// No range of addresses is long enough.
    Addresses,
    /// The addresses that would serve are those of moved pages, which queued work may still use.
    LeftBehind,
    /// Not on these terms, or not until another thread has finished with some pages.
    NotYet,
    Other(Error),
}

impl Refusal {
    pub fn limit_of(pool: PoolId) -> Self {
        Self::Limit { nearest: pool, highest: pool }
    }

    /// The pool in whose line the request could wait: the nearest whose limit is in the way.
    pub fn line(&self) -> Option<PoolId> {
        match *self {
            Self::Limit { nearest: pool, .. } | Self::Waiters(pool) => Some(pool),
            _ => None,
        }
    }

    /// The highest pool that is in the way. Addresses and the system's memory are the root's.
    pub fn highest_pool(&self) -> PoolId {
        match *self {
            Self::Limit { highest: pool, .. } | Self::Waiters(pool) => pool,
            _ => PoolId::ROOT,
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub(super) fn total(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}
