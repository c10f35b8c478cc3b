//! The lender's part in putting pools to sleep and waking them. `pool/sleep` has the order of the steps.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::taker::Taker;
use crate::error::{Result, error};
use crate::lender::need::{Loan, Need, Refusal, Terms};
use crate::lender::shared::Lender;
use crate::lender::state::{Borrower, Claim, PoolId, Token, Urge};
use crate::range_set::RangeSet;
use crate::sync::{self, Backoff, ForkDelay};

/// One thread's right to put a pool and its descendants to sleep, or to wake them.
pub(crate) struct Transit<'a> {
    lender: &'a Lender,
    top: PoolId,
    /// Those of them that it concerns, in order.
    pools: Vec<PoolId>,
}

sync::thread_local!(
    /// How many transits this thread has. A hook that it calls in one may begin another.
    static TRANSITS: Cell<usize> = Cell::new(0)
);

impl<'a> Transit<'a> {
    /// Waits for another transit over the same pools, unless that could be waiting for this thread.
    fn begin(lender: &'a Lender, top: PoolId) -> Result<Self> {
        let mut backoff = Backoff::long();
        while !lender.with(|state| state.begin_transit(top)) {
            if TRANSITS.with(Cell::get) > 0 {
                let why = "it is in the middle of that, and a hook cannot wait for the end";
                return Err(error!(InvalidInput, "a pool cannot sleep or wake now: {why}"));
            }
            backoff.pause();
        }
        TRANSITS.with(|count| count.set(count.get() + 1));
        Ok(Self { lender, top, pools: Vec::new() })
    }

    /// Concerns the pools within `top` that still have room or memory.
    pub fn to_sleep(lender: &'a Lender, top: PoolId) -> Result<Self> {
        let mut transit = Self::begin(lender, top)?;
        transit.pools = lender.with(|state| state.not_fully_asleep(top));
        Ok(transit)
    }

    /// Concerns the pools within `top` that fell asleep with it. `None` if it is awake.
    pub fn to_wake(lender: &'a Lender, top: PoolId) -> Result<Option<(Self, Token)>> {
        let mut transit = Self::begin(lender, top)?;
        let nap = lender.with(|state| {
            let nap = state.sleep.nap(top)?;
            let within = state.sleep.within(top, &state.budget);
            transit.pools = within.filter(|&pool| state.sleep.nap(pool) == Some(nap)).collect();
            Some(nap.clone())
        });
        Ok(nap.map(|nap| (transit, nap)))
    }

    /// Fails if they pay for memory of another pool's borrower.
    pub fn check_bills(&self) -> Result<()> {
        let _no_fork = ForkDelay::new();
        let others = self.lender.with(|state| state.borrowers.of_pools(|pool| !self.has(pool)));
        if others.iter().any(|borrower| borrower.bills_any(&self.pools)) {
            return Err(error!(
                InvalidInput,
                "the pool has sequences in a KV cache of a pool above it, and sleeps and wakes only \
                 with that one; or drop them first"
            ));
        }
        Ok(())
    }

    fn has(&self, pool: PoolId) -> bool {
        self.pools.binary_search(&pool).is_ok()
    }

    /// Whether a pool within the top one has another's saved copy, or a block that is another's device.
    pub fn has_other_pools_memory(&self) -> bool {
        self.lender.with(|state| {
            state.sleep.within(self.top, &state.budget).any(|pool| state.sleep.hosts_another(pool))
        })
    }

    /// Visits their borrowers, the newest first. A KV cache thus comes before its lower tier.
    pub fn each_borrower(&self, mut visit: impl FnMut(&Arc<dyn Borrower>)) {
        let _no_fork = ForkDelay::new();
        let borrowers = self.lender.with(|state| state.borrowers.of_pools(|pool| self.has(pool)));
        borrowers.iter().rev().for_each(&mut visit);
    }

    /// The pages that each has, with memory or not.
    pub fn pages(&self) -> BTreeMap<PoolId, RangeSet> {
        self.lender.with(|state| state.sleep.pages_of(&self.pools))
    }

    /// From now on the pools are lent nothing, and their blocks refuse to be used.
    pub fn mark_asleep(&mut self, nap: &Token) {
        let (turn, mut backoff) = (self.lender.take_turn(), Backoff::default());
        while self.lender.with(|state| state.pending_loans > 0) {
            backoff.pause();
        }
        self.lender.with(|state| {
            // Children may have been made meanwhile.
            self.pools = state.not_fully_asleep(self.top);
            self.pools.iter().for_each(|&pool| state.sleep.set_nap(pool, Some(nap)));
            // Those who wait within the pools are refused now.
            state.waiters.wake_all();
        });
        drop(turn);
        self.each_borrower(|borrower| borrower.follow_sleep());
    }

    /// Has the pools that fell asleep in the `earlier` nap belong to this one, and concerns them too.
    pub fn merge(&mut self, earlier: &Token, nap: &Token) {
        self.lender.with(|state| {
            let within = state.sleep.within(self.top, &state.budget);
            let is_wanted =
                |pool: &PoolId| self.has(*pool) || state.sleep.nap(*pool) == Some(earlier);
            self.pools = within.filter(is_wanted).collect();
            self.pools.iter().for_each(|&pool| state.sleep.set_nap(pool, Some(nap)));
        });
    }

    pub fn mark_awake(&self) {
        self.lender.with(|state| {
            self.pools.iter().for_each(|&pool| state.sleep.set_nap(pool, None));
            // Nothing is held back from now on, and what was must come first.
            state.renew_transit(self.top);
            // Another thread may be waiting to wake them.
            state.waiters.wake_all();
        });
        self.each_borrower(|borrower| borrower.follow_sleep());
    }

    /// Takes back the pages of blocks that have been freed so far. No copy is under way.
    pub fn collect(&self) {
        // If the driver fails, they are only copied in vain.
        self.each_borrower(|borrower| _ = borrower.give_back(Urge::Look));
        self.lender.with(|state| state.renew_transit(self.top));
    }

    /// Returns the memory of `pages` to the system. Their contents are elsewhere.
    pub fn release(&self, pool: PoolId, pages: &RangeSet) -> Result<()> {
        let (lender, _no_fork) = (self.lender, ForkDelay::new());
        let taken = lender.with(|state| state.take_memory(pool, pages));
        let mut left = scopeguard::guard(taken, |left| {
            lender.with(|state| left.into_iter().for_each(|it| state.space.make_free(it)));
        });
        while let Some(pages) = left.pop() {
            lender.release(pages, 0)?;
        }
        Ok(())
    }

    /// Makes a stray access to the absent pages fault. The longest runs go first.
    pub fn seal(&self) {
        let _no_fork = ForkDelay::new();
        let absent: RangeSet = self.pages().values().flat_map(RangeSet::iter).collect();
        for pages in absent.at_least(0).rev() {
            let pages = pages.start..pages.end.min(self.lender.device().capacity());
            // SAFETY: all of them have been released, and only this thread can commit them again.
            unsafe { self.lender.device().seal(pages) };
        }
    }

    /// Gives up the pools' room.
    pub fn park(&self) {
        self.lender.with(|state| state.park(&self.pools));
    }

    /// The room that they need to be awake, and the bytes of their pages that
    /// lie outside of that, since they are only cached.
    pub fn room_needed(&self) -> (usize, usize) {
        let pages: usize = self.pages().values().map(RangeSet::total).sum();
        self.lender.with(|state| {
            let used: isize = self.pools.iter().map(|&it| state.budget.own_claim(it).used).sum();
            (state.budget.cost_of(self.top, &self.pools), pages.saturating_sub(used as usize))
        })
    }

    /// A request for the pools' room and `more`. It has to fit as if `credit` had been claimed too.
    pub fn room_taker(&self, more: Claim, credit: Claim) -> impl Taker {
        move |need: &Need<'_>, terms| {
            self.lender.offer(need, terms, |offer| {
                offer.state.try_unpark(&self.pools, more, credit, need.arrival)?;
                Ok(Loan::default())
            })
        }
    }

    /// A request for memory under absent `pages`.
    pub fn memory_taker<'p>(&'p self, pages: &'p [Range<usize>]) -> impl Taker + 'p {
        Refill { lender: self.lender, pages }
    }
}

impl Drop for Transit<'_> {
    fn drop(&mut self) {
        TRANSITS.with(|count| count.set(count.get() - 1));
        self.lender.with(|state| state.end_transit(self.top));
    }
}

struct Refill<'a> {
    lender: &'a Lender,
    pages: &'a [Range<usize>],
}

impl Taker for Refill<'_> {
    fn book(&mut self, need: &Need<'_>, terms: Terms) -> Result<Loan, Refusal> {
        self.lender.offer(need, terms, |offer| {
            let loan = offer.accept_unclaimed(self.pages)?;
            offer.state.note_present(need.pool, self.pages);
            Ok(loan)
        })
    }

    fn cancel(&mut self, lender: &Lender, need: &Need<'_>, loan: &Loan) {
        lender.with(|state| {
            state.cancel(need.pool, loan);
            state.note_absent(need.pool, self.pages);
        });
    }
}
