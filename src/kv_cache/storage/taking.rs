//! Getting blocks for a sequence, in two phases.
//!
//! First the blocks are *promised*, which only raises the cache's claim. That is where a request is
//! refused, with nothing changed. Then they are taken:
//!
//! 1. spare blocks, of which there are more if the pool has room or older contents to give up;
//! 2. the oldest idle blocks;
//! 3. if those are too few, or would keep more pages than fit, the blocks that the promise was priced
//!    at. Others' contents are evicted for their pages, whatever their age.

use scopeguard::ScopeGuard;

use super::backing::Booking;
use super::claim::Payer;
use super::store::Store;
use crate::error::Result;
use crate::kv_cache::index::{Locked, Obstacle, PayerId, Victims};
use crate::lender::{Arrival, Lender, Loan, Need, Priority, Refusal, Taker, Terms};
use crate::pool::{Hooks, Refused};
use crate::sync::Backoff;

/// What has come of a promise.
enum Promise {
    /// There were enough spare blocks to keep it at once.
    Kept(Vec<u32>),
    /// So many blocks are still to be taken.
    Open(usize),
}

impl Store {
    /// Gives `count` live blocks with one user each, or none. They hold left-overs. The pool's hook
    /// may drop a sequence that shared a block, which then needs no copy, so each further attempt
    /// asks `recount`.
    pub fn acquire(
        &self,
        payer: &Payer,
        count: usize,
        recount: impl FnMut() -> usize,
    ) -> Result<Vec<u32>> {
        self.check_awake()?;
        payer.pool.sleep.check()?;
        let promise =
            self.ask(payer, count, recount, |need, taker| payer.pool.serve(need, taker))?;
        self.take(promise, payer)
    }

    /// Gets a promise of `count` blocks, from `serve` unless there is room at once.
    fn ask<E>(
        &self,
        payer: &Payer,
        count: usize,
        recount: impl FnMut() -> usize,
        serve: impl Fn(&Need<'_>, &mut dyn Taker) -> Result<(), E>,
    ) -> Result<Promise, E> {
        if let Ok(promise) = self.change(|own| self.promise(own, payer, count, Terms::Free)) {
            return Ok(promise);
        }
        let mut asking = Asking { store: self, payer, recount, promise: None };
        let need = Need { pool: payer.pool.id, arrival: payer.arrival, ..self.need(count) };
        serve(&need, &mut asking)?;
        Ok(asking.promise.expect("a request that is served has booked"))
    }

    /// Gives the null block, in the room that admissions keep for it, if they do. No hook is asked.
    pub(super) fn acquire_null(&self, payer: &Payer) -> Result<u32, Refused> {
        let promise = self.change(|own| {
            if own.null_room() == 0 {
                return None;
            }
            own.awaits_null = false;
            own.guests_pay_null = own.payers.guests.rounding > 0;
            let promise = self.promise(own, payer, 1, Terms::Trade).ok();
            own.awaits_null = promise.is_none();
            promise
        });
        let serve = |need: &Need<'_>, taker: &mut dyn Taker| {
            self.slab.pool.try_serve("allocate", need, taker, Hooks::none())
        };
        let promise = promise.map_or_else(|| self.ask(payer, 1, || 1, serve), Ok)?;
        Ok(self.keep(promise, payer.id, serve)?[0])
    }

    fn take(&self, promise: Promise, payer: &Payer) -> Result<Vec<u32>> {
        let taken =
            self.keep(promise, payer.id, |need, taker| self.slab.pool.serve(need, taker))?;
        // Their new use comes after their earlier one.
        if let Some(Err(error)) = self.streams.as_ref().map(|streams| streams.join()) {
            self.change(|own| own.release(&taken, false));
            return Err(error);
        }
        Ok(taken)
    }

    /// Gives up to `count` live blocks, for contents that could be computed again. No hook is asked.
    pub(super) fn acquire_some(&self, payer: &Payer, count: usize) -> Vec<u32> {
        let lender = self.slab.lender();
        let (mut taken, mut step) = (Vec::new(), count);
        while step > 0 {
            let promise =
                self.change_if_it_fits(|own, terms| self.promise(own, payer, step, terms));
            let lend =
                |need: &Need<'_>, taker: &mut dyn Taker| lender.lend_reclaimed_pages(need, taker);
            match promise.and_then(|promise| self.keep(promise, payer.id, lend).ok()) {
                Some(more) => taken.extend(more),
                None => step /= 2,
            }
            step = step.min(count - taken.len());
        }
        taken
    }

    fn promise(
        &self,
        own: &mut Locked<'_>,
        payer: &Payer,
        count: usize,
        terms: Terms,
    ) -> Result<Promise, Refusal> {
        // More than this is refused all the same, and could overflow the sums.
        let counted = count.min(self.slab.max_blocks + 1);
        own.promised += counted;
        own.payers.update(payer.id, |tally| tally.promised += counted);
        let outcome = self.check_room(own, payer, count).and_then(|()| {
            Self::try_bill(&mut [(self, own, payer.id)], None, payer.arrival, terms)
        });
        if let Err(refusal) = outcome {
            withdraw(own, payer.id, counted);
            return Err(refusal);
        }
        Ok(self.take_spare(own, payer.id, count).map_or(Promise::Open(count), Promise::Kept))
    }

    /// Takes the promised blocks. That fails only if `lend` does, as when the system has no memory or
    /// a device without pages has no range left. The promise is then withdrawn.
    fn keep<E>(
        &self,
        promise: Promise,
        payer: PayerId,
        lend: impl Fn(&Need<'_>, &mut dyn Taker) -> Result<(), E>,
    ) -> Result<Vec<u32>, E> {
        let count = match promise {
            Promise::Kept(taken) => return Ok(taken),
            Promise::Open(count) => count,
        };
        let withdrawal = scopeguard::guard((), |()| self.change(|own| withdraw(own, payer, count)));
        let mut backoff = Backoff::default();
        self.stay_within_memory(count, Priority::Optional);
        loop {
            self.back_some(count, Priority::Optional);
            let mut outcome = self.change(|own| self.take_oldest(own, payer, count)).transpose();
            if outcome.is_none() {
                let (backed, booking) = (Vec::new(), Booking::default());
                let mut priced =
                    Priced { store: self, payer, count, backed, booking, outcome: None };
                lend(&self.need(count), &mut priced)?;
                outcome = priced.outcome;
            }
            match outcome.expect("a request that is served has booked") {
                Ok(taken) => {
                    ScopeGuard::into_inner(withdrawal);
                    return Ok(taken);
                }
                Err(obstacle) => self.overcome(obstacle, &mut backoff),
            }
        }
    }

    /// Makes `count` promised blocks of spare ones, if there are so many and their pages fit.
    fn take_spare(&self, own: &mut Locked<'_>, payer: PayerId, count: usize) -> Option<Vec<u32>> {
        if own.spare().len() < count {
            return None;
        }
        let taken = own.take_spare(count);
        own.pin(&taken);
        own.promised -= count;
        // The request has been granted, so it does not wait for the turn again.
        if self.try_report(own, Arrival::RUNNING, Terms::Trade).is_err() {
            own.promised += count;
            own.unpin(&taken);
            own.add_spare(&taken);
            return None;
        }
        issue(own, payer, &taken);
        Some(taken)
    }

    /// The same with the oldest idle blocks too.
    fn take_oldest(
        &self,
        own: &mut Locked<'_>,
        payer: PayerId,
        count: usize,
    ) -> Result<Option<Vec<u32>>, Obstacle> {
        if own.spare().len() + own.idle.len >= count {
            own.evict_for(count, Victims::Any)?;
        }
        Ok(self.take_spare(own, payer, count))
    }
}

fn withdraw(own: &mut Locked<'_>, payer: PayerId, count: usize) {
    own.promised -= count;
    own.payers.update(payer, |tally| tally.promised -= count);
}

/// Makes pinned blocks those that `payer` was promised.
fn issue(own: &mut Locked<'_>, payer: PayerId, blocks: &[u32]) {
    own.payers.update(payer, |tally| tally.promised -= blocks.len());
    own.issue(blocks, payer);
}

/// A request for a promise, which takes room and no pages.
struct Asking<'a, F> {
    store: &'a Store,
    payer: &'a Payer,
    recount: F,
    promise: Option<Promise>,
}

impl<F: FnMut() -> usize> Taker for Asking<'_, F> {
    fn live_bytes(&mut self) -> usize {
        (self.recount)().saturating_mul(self.store.stride())
    }

    fn book(&mut self, _: &Need<'_>, terms: Terms) -> Result<Loan, Refusal> {
        let count = (self.recount)();
        self.promise =
            Some(self.store.change(|own| self.store.promise(own, self.payer, count, terms))?);
        Ok(Loan::default())
    }
}

/// A request for the very blocks that a promise was priced at. They are pinned from the booking on,
/// so nobody can ask their pages back.
struct Priced<'a> {
    store: &'a Store,
    payer: PayerId,
    count: usize,
    /// Those of the blocks that had memory already.
    backed: Vec<u32>,
    booking: Booking,
    /// The result, unless an obstacle was in the way.
    outcome: Option<Result<Vec<u32>, Obstacle>>,
}

impl Priced<'_> {
    fn blocks(&self) -> Vec<u32> {
        [&self.backed[..], &self.booking.blocks].concat()
    }

    fn issue(&mut self, own: &mut Locked<'_>) {
        let blocks = self.blocks();
        self.store.finish_booking(own, &self.booking);
        issue(own, self.payer, &blocks);
        self.outcome = Some(Ok(blocks));
    }

    /// Ends the request with no loan, so that the obstacle can be cleared without the turn.
    fn give_way(&mut self, obstacle: Obstacle) -> Result<Loan, Refusal> {
        self.outcome = Some(Err(obstacle));
        Ok(Loan::default())
    }
}

impl Taker for Priced<'_> {
    fn book(&mut self, need: &Need<'_>, terms: Terms) -> Result<Loan, Refusal> {
        let (store, slab) = (self.store, &self.store.slab);
        store.change(|own| {
            let choice = match own.choose_as_priced(self.count) {
                Ok(choice) => choice,
                Err(obstacle) => return self.give_way(obstacle),
            };
            let booked = slab.lender().offer(need, terms, |offer| {
                let more = slab.choose_bare(&own.slots, offer.state, choice.lacking, usize::MAX);
                if more.len() < choice.lacking {
                    return Err(Refusal::Addresses);
                }
                let (loan, booking) = store.book(own, offer, [choice.bare, more].concat())?;
                self.booking = booking;
                Ok(loan)
            });
            let loan = match booked {
                // The blocks that are marked will be idle or spare.
                Err(Refusal::Addresses) if own.has_marks() => return self.give_way(Obstacle::Busy),
                booked => booked?,
            };
            self.backed = choice.backed;
            for &block in &self.backed {
                own.evict(block);
            }
            own.remove_spare(&self.backed);
            own.pin(&self.blocks());
            own.promised -= self.count;
            if !loan.is_pending() {
                self.issue(own);
            }
            Ok(loan)
        })
    }

    fn finish(&mut self) {
        self.store.change(|own| self.issue(own));
    }

    fn cancel(&mut self, _: &Lender, _: &Need<'_>, loan: &Loan) {
        self.store.change(|own| {
            own.promised += self.count;
            own.unpin(&self.blocks());
            own.add_spare(&self.backed);
            self.store.cancel_booking(own, &self.booking, loan);
        });
    }
}
