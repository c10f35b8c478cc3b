//! What a family of pools shares: the device, and one short lock around the state.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::need::{Loan, Need, Refusal, Terms};
use super::paging::Paging;
use super::state::{Arrival, Borrower, Budget, Offer, PoolId, Space, State, Ticket};
use super::watch::{Change, Watch};
use super::work::Memory;
use crate::align::Alignment;
use crate::device::{Device, SleepFlag, poison};
use crate::error::Result;
use crate::sync::{Lock, Queue, Rank, defer};

pub(crate) struct Lender {
    device: Box<dyn Device>,
    pub paging: Paging,
    /// A copy of [`Space::ceiling`], for the heaps.
    pub(super) ceiling: AtomicUsize,
    /// How many reasons there are for every request to take the slow path: recordings, and a limit
    /// that has been passed.
    pub detours: AtomicUsize,
    /// Whether [`State::exceeded`] has a pool. That is one of the detours.
    is_exceeded: AtomicBool,
    /// How many requests have begun to wait.
    arrivals: AtomicU64,
    /// How many borrowers have a share of the addresses, for want of a size of their own.
    pub address_shares: AtomicUsize,
    /// See `Pool::use_pytorch_rules`.
    pub has_pytorch_rules: AtomicBool,
    pub watch: Watch,
    pub(super) memory: Memory,
    state: Lock<State>,
    /// The threads that have the turn, or wait for it.
    pub(super) turns: Queue,
    /// Keeps the ticks of `trim_after` out of a check.
    #[cfg(any(test, feature = "invariants"))]
    pub(super) checks: Queue,
    poisoned: poison::Regions,
}

impl Lender {
    /// Starts with the memory that the device has reserved, up to `limit`.
    pub fn new(mut device: Box<dyn Device>, limit: usize) -> Result<Self> {
        let paging = Paging::adopt(&mut *device, limit)?;
        let ceiling = paging.ceiling(limit);
        let state =
            State::new(Budget::new(paging.budget_for(limit)), Space::new(paging.page, ceiling));
        let lender = Self {
            paging,
            ceiling: AtomicUsize::new(ceiling),
            detours: AtomicUsize::new(0),
            is_exceeded: AtomicBool::new(false),
            arrivals: AtomicU64::new(0),
            address_shares: AtomicUsize::new(0),
            has_pytorch_rules: AtomicBool::new(false),
            watch: Watch::new(device.capacity()),
            memory: Memory::default(),
            state: Lock::new(Rank::Lender, state),
            turns: Queue::new(),
            #[cfg(any(test, feature = "invariants"))]
            checks: Queue::new(),
            poisoned: poison::Regions::of(&*device),
            device,
        };
        lender.device.sleep_flag().iter().for_each(|flag| flag.count_inner_pools(1));
        let committed = lender.committed_prefix(ceiling);
        lender.with(|state| state.adopt_committed(committed.clone()));
        lender.watch.tell(Change::Committed, committed);
        Ok(lender)
    }

    #[inline]
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// The unit of lending.
    #[inline]
    pub fn page(&self) -> Alignment {
        self.paging.page
    }

    /// The offset by which blocks end.
    #[inline(always)]
    pub fn ceiling(&self) -> usize {
        self.ceiling.load(Relaxed)
    }

    #[inline]
    pub fn has_pytorch_rules(&self) -> bool {
        self.has_pytorch_rules.load(Relaxed)
    }

    /// Whether a request has been let past a limit that does not hold again yet.
    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded.load(Relaxed)
    }

    /// Runs `work` under the lock. Waiters that it wakes hear of that afterwards, so a caller that
    /// has a lock of its own must be [quiet](crate::sync::Quiet).
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        state.follow_fork();
        let result = work(&mut state);
        let is_exceeded = !state.exceeded.is_empty();
        if is_exceeded != self.is_exceeded() {
            self.is_exceeded.store(is_exceeded, Relaxed);
            if is_exceeded {
                self.detours.fetch_add(1, Relaxed);
            } else {
                self.detours.fetch_sub(1, Relaxed);
            }
        }
        let woken = std::mem::take(&mut state.waiters.woken);
        let unwanted = std::mem::take(&mut state.sleep.unwanted);
        drop(state);
        for waker in woken {
            defer(move || waker.wake());
        }
        if !unwanted.is_empty() {
            defer(move || drop(unwanted));
        }
        result
    }

    /// Lets `choose` pick pages for `need`, and accept them.
    pub fn offer(
        &self,
        need: &Need<'_>,
        terms: Terms,
        choose: impl FnOnce(&mut Offer<'_>) -> Result<Loan, Refusal>,
    ) -> Result<Loan, Refusal> {
        self.with(|state| state.offer(need, terms, choose))
    }

    /// The arrival of work that begins now.
    pub fn now(&self) -> Arrival {
        Arrival(self.arrivals.load(Relaxed))
    }

    /// The arrival of a request that begins to wait now.
    pub fn begin_waiting(&self) -> Arrival {
        Arrival(self.arrivals.fetch_add(1, Relaxed))
    }

    pub(super) fn committed_prefix(&self, ceiling: usize) -> Range<usize> {
        match self.device.size() {
            size if size >= ceiling => self.page().outward(0..ceiling),
            size => self.page().inward(0..size),
        }
    }

    /// Gives the new pool's name, or the root's if there is no `parent`, and its flag.
    pub fn open_pool(&self, parent: Option<PoolId>, limit: usize) -> (PoolId, SleepFlag) {
        // A pool in another's block sleeps when that does.
        let flag = self.device.sleep_flag().cloned().unwrap_or_default();
        self.with(|state| {
            let open = |parent| state.budget.open(parent, self.paging.budget_for(limit));
            let pool = parent.map_or(PoolId::ROOT, open);
            state.sleep.open(pool, flag.clone());
            (pool, flag)
        })
    }

    /// Ends a pool that has no pages and no children.
    pub fn close_pool(&self, pool: PoolId) {
        self.with(|state| state.close(pool));
    }

    /// Keeps the borrower that `make` gives, and asks it for pages, until it [leaves](State::leave).
    pub fn register<B: Borrower + 'static>(
        &self,
        pool: PoolId,
        make: impl FnOnce(Ticket) -> B,
    ) -> Arc<B> {
        let ticket = self.with(|state| state.borrowers.issue_ticket());
        let borrower = Arc::new(make(ticket));
        self.with(|state| state.borrowers.add(ticket, pool, borrower.clone()));
        borrower
    }

    /// The held bytes of `pool`, and their peak.
    pub fn held(&self, pool: PoolId) -> (usize, usize) {
        self.with(|state| {
            if pool == PoolId::ROOT {
                let ceiling = state.space.ceiling;
                return (state.held.min(ceiling), state.held_peak.min(ceiling));
            }
            // A loan is booked before the evictions that make room for it.
            let sums = state.budget.of(pool);
            let lent =
                if state.exceeded.is_empty() { sums.lent.min(sums.limit) } else { sums.lent };
            (lent, sums.lent_peak.max(lent))
        })
    }

    /// The pages of `pool` that sleep without memory, or `None` if none ever did.
    pub fn absent(&self, pool: PoolId) -> Option<usize> {
        self.with(|state| Some(state.budget.of(pool)).filter(|it| it.has_slept).map(|it| it.absent))
    }

    pub fn reset_held_peak(&self, pool: PoolId) {
        self.with(|state| {
            state.budget.of_mut(pool).lent_peak = 0;
            if pool == PoolId::ROOT {
                state.held_peak = state.held;
            } else {
                state.budget.of_mut(pool).lent_peak = state.budget.of(pool).lent;
            }
        });
    }

    /// The room under the limit of `pool` that is reserved and not used.
    pub fn unused_reservations(&self, pool: PoolId) -> usize {
        self.with(|state| state.budget.of(pool).claimed - state.budget.of(pool).used)
    }

    /// The addresses that are set aside.
    pub fn addresses_set_aside(&self) -> usize {
        self.with(|state| state.space.set_aside)
    }

    /// A count that rises whenever room may have been made, other than by freeing a block.
    pub fn releases(&self) -> u64 {
        self.with(|state| state.releases)
    }

    /// Tells AddressSanitizer that the block at the start of `range` has changed its length.
    #[inline]
    pub fn poison(&self, range: Range<usize>, from: usize, to: usize) {
        /// Poison costs an eighth of the bytes that it covers, and a range can be vast.
        const GUARD: usize = 64 << 10;
        if poison::ENABLED {
            let (Range { start, end }, data) = (range, self.device.data());
            let end = end.min(self.device.capacity()).min(start + from.max(to) + GUARD);
            self.poisoned.forbid(data, start + to..end);
            poison::allow(data, start + from.min(to)..start + to);
        }
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        self.device.sleep_flag().iter().for_each(|flag| flag.count_inner_pools(-1));
        self.poisoned.allow_all(&*self.device);
    }
}
