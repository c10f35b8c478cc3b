//! Changing the blocks' state, and the pool's budget in the same step.
//!
//! A cache claims the pages that its live blocks touch, and those that its promised blocks will add.
//! Whatever else it has borrowed, the lender may ask back.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::store::Store;
use crate::kv_cache::index::{Blocks, Locked, Report};
use crate::lender::{Arrival, Claim, Loan, Need, Refusal, State, Terms};
use crate::sync::Quiet;

/// Ticks at every change of any cache, so that the lender can tell whose blocks are oldest.
static CLOCK: AtomicU64 = AtomicU64::new(1);
/// The age of spare blocks, which go before any contents do.
const SPARE: u64 = 0;
/// The age of blocks that cannot go until another thread has finished with them.
const BUSY: u64 = u64::MAX;

impl Store {
    /// Changes the blocks' state, and keeps the budget and the pool's figures in step. Work that may
    /// raise the claim has to [ask](Self::try_report) for that.
    pub fn change<R>(&self, work: impl FnOnce(&mut Locked<'_>) -> R) -> R {
        let _quiet = Quiet::new();
        let mut own = self.blocks.lock();
        own.idle.clock = CLOCK.fetch_add(1, Relaxed);
        let live = own.counts.live;
        let result = work(&mut own);
        let report = self.report(&own);
        if report != own.reported {
            self.slab.lender().with(|state| self.tell(&mut own, state, report));
        }
        self.slab.count_live(own.counts.live as isize - live as isize);
        result
    }

    pub(super) fn report(&self, own: &Blocks) -> Report {
        let (claim, lent) = (own.footprint.bytes_with(own.promised), own.slots.lent().total());
        // A graph may replay on any block that the cache has had.
        let claim = if self.slab.pool.for_graphs { claim.max(lent) } else { claim };
        let oldest = if lent <= claim {
            None
        } else if own.spare().is_empty() {
            Some(own.idle.oldest().unwrap_or(BUSY))
        } else {
            Some(SPARE)
        };
        Report { claim, oldest }
    }

    /// Tells the lender how things stand, for a caller that has just changed its pages under its lock.
    pub(super) fn report_to(&self, own: &mut Blocks, state: &mut State) {
        let report = self.report(own);
        self.tell(own, state, report);
    }

    pub(super) fn tell(&self, own: &mut Blocks, state: &mut State, report: Report) {
        if report.claim != own.reported.claim {
            state.claim(&[self.claim_from(own, report)]);
        }
        if report.oldest != own.reported.oldest {
            state.set_oldest(self.ticket, report.oldest);
        }
        own.reported = report;
    }

    fn arrival(&self) -> Arrival {
        self.need(0).arrival
    }

    fn claim_from(&self, own: &Blocks, report: Report) -> Claim {
        Claim::used(self.slab.pool.id, report.claim as isize - own.reported.claim as isize)
    }

    /// If the claim has risen, tells the lender if that fits. If not, the caller undoes its change.
    pub(super) fn try_report(&self, own: &mut Blocks, terms: Terms) -> Result<(), Refusal> {
        let report = self.report(own);
        if report.claim <= own.reported.claim {
            return Ok(());
        }
        self.slab.lender().with(|state| {
            if state.is_making_room() && terms < Terms::Trade {
                return Err(Refusal::NotYet);
            }
            state.try_claim(&[self.claim_from(own, report)], self.arrival())?;
            own.reported.claim = report.claim;
            self.tell(own, state, report);
            Ok(())
        })
    }

    /// Makes a change that may raise the claim. If that is refused, it is tried again once heaps have
    /// given back their empty pages. No hook is asked.
    pub fn change_if_it_fits<R>(
        &self,
        mut work: impl FnMut(&mut Locked<'_>, Terms) -> Result<R, Refusal>,
    ) -> Option<R> {
        if let Ok(result) = self.change(|own| work(own, Terms::Free)) {
            return Some(result);
        }
        let mut result = None;
        let mut again = |_: &Need<'_>, terms: Terms| {
            result = Some(self.change(|own| work(own, terms))?);
            Ok(Loan::default())
        };
        self.slab.lender().lend_reclaimed_pages(&self.need(0), &mut again).ok()?;
        result
    }

    /// Gives each of these live or idle blocks one more user, if there is room for them to be live.
    pub fn try_share(
        &self,
        own: &mut Locked<'_>,
        blocks: &[u32],
        terms: Terms,
    ) -> Result<(), Refusal> {
        let live = own.counts.live;
        own.share(blocks);
        let fits = self.check_live_bytes(own.counts.live - live);
        let outcome = fits.and_then(|()| self.try_report(own, terms));
        if outcome.is_err() {
            own.release(blocks, false);
        }
        outcome
    }

    /// Whether the limits have room for these live or idle blocks, no two the same, to be live.
    pub fn has_room_to_share(&self, own: &mut Blocks, mut blocks: Vec<u32>) -> bool {
        blocks.retain(|&block| own[block].is_idle());
        own.pin(&blocks);
        let claim = self.report(own).claim;
        own.unpin(&blocks);
        let room = self.slab.lender().with(|state| self.room_to_claim(state));
        claim.saturating_sub(own.reported.claim) <= room
            && self.check_live_bytes(blocks.len()).is_ok()
    }

    /// Refuses `more` live blocks if their bytes alone would pass a limit. The claim does not always
    /// show that, since a limit that ends within a unit of lending may allow all of that unit.
    pub(super) fn check_live_bytes(&self, more: usize) -> Result<(), Refusal> {
        if more == 0 {
            return Ok(());
        }
        self.slab.pool.check_limit(more.saturating_mul(self.stride()))
    }

    pub(super) fn room_to_claim(&self, state: &State) -> usize {
        state.budget.room_to_claim(self.slab.pool.id, self.arrival())
    }

    /// Takes one user from each of a sequence's `blocks`.
    pub fn release(&self, blocks: &[u32], returning: bool) {
        if blocks.is_empty() {
            return;
        }
        self.change(|own| {
            let live = own.counts.live;
            own.release(blocks, returning);
            // No figure shows this, yet a hook that drops a fork may have saved a request its copy.
            if own.counts.live == live {
                self.slab.lender().with(State::note_release);
            }
        });
    }

    /// The blocks that sequences could take now.
    pub fn available(&self) -> usize {
        let (slab, pool) = (&self.slab, &self.slab.pool);
        loop {
            let backed = self.blocks.lock().slots.backed();
            let (room, addressable) = slab.lender().look_ahead(|budget, vacant| {
                (budget.room_to_claim(pool.id, self.arrival()), slab.addressable(vacant))
            });
            let own = self.blocks.lock();
            // The addresses of blocks that went back meanwhile would count twice, or not at all.
            if own.slots.backed() < backed && addressable < slab.max_blocks {
                continue;
            }
            let most = backed.saturating_add(addressable).min(slab.max_blocks);
            let by_number = most.saturating_sub(own.footprint.count());
            let by_limit = own.footprint.room_within(own.reported.claim.saturating_add(room));
            let by_bytes = pool.room_for_live_bytes() / self.stride();
            return by_number.min(by_limit).saturating_sub(own.promised).min(by_bytes);
        }
    }
}
