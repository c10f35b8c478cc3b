//! Changing the blocks' state, and the pool's budget in the same step.
//!
//! A cache claims the pages that its live blocks touch, and those that its promised and its admitted
//! blocks will add. Each [payer](Payer) is billed for its blocks, and the cache's own pool for the
//! rest. Whatever else the cache has borrowed, the lender may ask back.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::store::Store;
use crate::kv_cache::index::{Bill, Blocks, HOME, Locked, PayerId, Report};
use crate::lender::{Arrival, Claim, Loan, Need, PoolId, Priority, Refusal, State, Terms};
use crate::pool::PoolState;
use crate::sync::Quiet;

/// Ticks at every change of any cache, so that the lender can tell whose blocks are oldest.
static CLOCK: AtomicU64 = AtomicU64::new(1);
/// The age of spare blocks, which go before any contents do.
const SPARE: u64 = 0;
/// The age of blocks that cannot go until another thread has finished with them.
const BUSY: u64 = u64::MAX;

/// For whom a sequence takes its blocks.
#[derive(Clone)]
pub struct Payer {
    pub id: PayerId,
    pub pool: Arc<PoolState>,
    /// When its work began. Those who were waiting by then go first.
    pub arrival: Arrival,
}

impl Store {
    /// The payer of plain lookups.
    pub fn home(&self, arrival: Arrival) -> Payer {
        Payer { id: HOME, pool: self.slab.pool.clone(), arrival }
    }

    /// The payer of one more running sequence, which belongs to `pool`. That is the cache's own pool
    /// unless `pool` is within that.
    pub fn join(&self, own: &mut Blocks, pool: Option<&Arc<PoolState>>) -> Payer {
        let home = &self.slab.pool;
        let pool = pool.filter(|pool| pool.is_within(home)).unwrap_or(home);
        let id = own.payers.open(pool, home.id);
        own.payers.join(id);
        Payer { id, pool: pool.clone(), arrival: Arrival::RUNNING }
    }

    /// Changes the blocks' state, and keeps the budget and the pools' figures in step. Work that may
    /// raise a claim has to [ask](Self::try_report) for that.
    pub fn change<R>(&self, work: impl FnOnce(&mut Locked<'_>) -> R) -> R {
        let _quiet = Quiet::new();
        let mut own = self.begin_change();
        let result = work(&mut own);
        if self.is_asleep() {
            self.drop_unused(&mut own);
        }
        self.end_change(&mut own);
        result
    }

    /// The first half of a [`change`](Self::change). The thread is quiet.
    pub fn begin_change(&self) -> Locked<'_> {
        let mut own = self.blocks.lock();
        own.idle.clock = CLOCK.fetch_add(1, Relaxed);
        own.payers.follow_fork();
        own
    }

    pub fn end_change(&self, own: &mut Blocks) {
        let report = self.report(own);
        if report.home.due() > own.reported.home.due() || !own.payers.keepers.is_empty() {
            self.slab.lender().with(|state| {
                self.share_out(own, state);
                self.report_to(own, state);
            });
        } else if report != own.reported || self.claims(own, report).next().is_some() {
            self.slab.lender().with(|state| self.tell(own, state, report));
        }
        // Falls come first, so that a block which changes its payer sets no peak.
        for rises in [false, true] {
            for at in 0..own.payers.changed.len() {
                let payer = own.payers.changed[at];
                let account = &mut own.payers[payer];
                let more = account.tally.blocks as isize - account.counted as isize;
                if (more > 0) == rises {
                    account.counted = account.tally.blocks;
                    self.slab.count_live(account.pool.as_ref().unwrap_or(&self.slab.pool), more);
                }
            }
        }
        own.payers.settle();
        own.guests_pay_null &= own.payers.guests.rounding > 0;
        let unlimited = if self.slab.is_unlimited() { own.idle.len * self.stride() } else { 0 };
        if unlimited != own.unlimited {
            self.slab.lender().count_unlimited(unlimited as isize - own.unlimited as isize);
            own.unlimited = unlimited;
        }
    }

    pub(super) fn report(&self, own: &Blocks) -> Report {
        let (claim, lent) = (own.footprint.bytes_with(own.promised), own.slots.lent().total());
        // A graph may replay on any block that the cache has had.
        let claim = if self.slab.pool.for_graphs { claim.max(lent) } else { claim };
        let oldest = if lent <= claim || self.is_asleep() {
            None
        } else if own.spare().is_empty() {
            Some(own.idle.oldest().unwrap_or(BUSY))
        } else {
            Some(SPARE)
        };
        Report { claim, oldest, home: self.home_bill(own, claim), blocks: own.spoken_for() }
    }

    /// A guest that lets go of blocks may free no page. The cache's pool then pays for those pages if
    /// it has room. It may have none if the guest is within a reservation, and the guest then pays on.
    fn share_out(&self, own: &mut Blocks, state: &mut State) {
        own.payers.lower_kept(usize::MAX);
        own.payers.keepers.clear();
        let claims = SmallVec::<[_; 4]>::from_iter(self.claims(own, self.report(own)));
        if !state.budget.would_fit(&claims, Arrival::RUNNING) {
            let (total, covered) = self.coverage(own);
            own.payers.keep(total.saturating_sub(covered), self.stride());
        }
    }

    /// The bytes that the cache needs, and those that are paid for unless whole pages raise the bill
    /// of its own pool.
    fn coverage(&self, own: &Blocks) -> (usize, usize) {
        let (total, paid) = self.total_and_paid(own, self.report(own).claim);
        (total, paid + own.reported.home.due().max(own.least_home_bill()))
    }

    /// The bytes that the cache needs if all blocks in use take `claim`, and those that guests pay.
    fn total_and_paid(&self, own: &Blocks, claim: usize) -> (usize, usize) {
        let (guests, mut total) = (own.payers.guests, claim);
        if guests.admitted > 0 {
            let bound = own.footprint.bound_with(own.to_come());
            total = total.max(bound + own.geometry.margin());
        }
        (total, (guests.blocks + guests.credit) * self.stride() + guests.rounding)
    }

    /// What is left for the cache's own pool to pay, if all blocks in use take `claim` bytes.
    fn home_bill(&self, own: &Blocks, claim: usize) -> Bill {
        let (guests, stride) = (own.payers.guests, self.stride());
        let (total, paid) = self.total_and_paid(own, claim);
        let due = total.saturating_sub(paid).max(own.least_home_bill());
        let used = claim.saturating_sub(guests.blocks * stride).min(due);
        Bill { used, promised: due - used, admitted: 0 }
    }

    /// How the payers' bills differ from what the lender was last told.
    fn claims(&self, own: &Blocks, report: Report) -> impl Iterator<Item = Claim> {
        let guests = own.payers.changed.iter().filter_map(move |&payer| {
            let account = &own.payers[payer];
            let pool = account.pool.as_ref()?.id;
            difference(pool, account.billed, account.tally.bill(own.geometry.stride))
        });
        guests.chain(difference(self.slab.pool.id, own.reported.home, report.home))
    }

    /// Tells the lender how things stand, for a caller that has just changed its pages under its lock.
    pub(super) fn report_to(&self, own: &mut Blocks, state: &mut State) {
        let report = self.report(own);
        self.tell(own, state, report);
    }

    pub(super) fn tell(&self, own: &mut Blocks, state: &mut State, report: Report) {
        state.claim(&SmallVec::<[_; 4]>::from_iter(self.claims(own, report)));
        self.note_claimed(own, state, report);
    }

    /// The lender has the claims of `report`. Tells it the rest.
    fn note_claimed(&self, own: &mut Blocks, state: &mut State, report: Report) {
        for at in 0..own.payers.changed.len() {
            let payer = own.payers.changed[at];
            own.payers[payer].billed = own.payers[payer].tally.bill(self.stride());
        }
        if report.oldest != own.reported.oldest {
            state.set_oldest(self.ticket, report.oldest);
        }
        // Somebody may be waiting for `max_blocks`.
        if report.blocks < own.reported.blocks {
            state.wake(self.slab.pool.id);
        }
        own.reported = report;
    }

    /// If a claim has risen, tells the lender if that fits. If not, the caller undoes its change.
    pub(super) fn try_report(
        &self,
        own: &mut Blocks,
        arrival: Arrival,
        terms: Terms,
    ) -> Result<(), Refusal> {
        Self::try_report_all(&mut [(self, own, HOME)], None, arrival, terms)
    }

    /// The same for caches of one family, each with the payer of its change, and for a reservation
    /// that is to be made in the same step.
    fn try_report_all(
        parts: &mut [(&Self, &mut Blocks, PayerId)],
        reservation: Option<Claim>,
        arrival: Arrival,
        terms: Terms,
    ) -> Result<(), Refusal> {
        let mut claims = SmallVec::<[_; 4]>::from_iter(reservation);
        let mut reports = SmallVec::<[_; 2]>::new();
        for (store, own, _) in &*parts {
            let report = store.report(own);
            claims.extend(store.claims(own, report));
            reports.push(report);
        }
        if !claims.iter().any(Claim::asks_for_more) {
            return Ok(());
        }
        let store = parts[0].0;
        store.slab.lender().with(|state| {
            if state.is_making_room() && terms < Terms::Trade {
                return Err(Refusal::NotYet);
            }
            match reservation {
                Some(request) => state.try_admit(request.pool, &claims, arrival)?,
                None => state.try_claim(&claims, arrival)?,
            }
            for ((store, own, _), report) in parts.iter_mut().zip(reports) {
                store.note_claimed(own, state, report);
            }
            Ok(())
        })
    }

    /// As [`try_report_all`](Self::try_report_all). If the caches' pools have no room for what whole
    /// pages add, the payers are billed for that, since they may be within a reservation. And nobody
    /// pays on for holes that the change fills.
    pub fn try_bill(
        parts: &mut [(&Self, &mut Blocks, PayerId)],
        reservation: Option<Claim>,
        arrival: Arrival,
        terms: Terms,
    ) -> Result<(), Refusal> {
        let refusal = match Self::try_report_all(parts, reservation, arrival, terms) {
            Err(refusal @ (Refusal::Limit { .. } | Refusal::Waiters(_))) => refusal,
            other => return other,
        };
        let before = SmallVec::<[_; 2]>::from_iter(parts.iter().map(|it| it.1.payers[it.2].tally));
        let (mut has_moved, mut keepers) = (false, SmallVec::<[_; 2]>::new());
        for (store, own, _) in parts.iter_mut() {
            let (total, covered) = store.coverage(own);
            has_moved |= covered > total && !own.payers.keepers.is_empty();
            keepers.push(own.payers.lower_kept(covered.saturating_sub(total)));
        }
        for (store, own, payer) in parts.iter_mut().filter(|it| it.2 != HOME) {
            let rise = store.report(own).home.due().saturating_sub(own.reported.home.due());
            let is_admission = reservation.is_some();
            own.payers.update(*payer, |tally| {
                tally.rounding += rise;
                tally.admitted_rounding += if is_admission { rise } else { 0 };
            });
            has_moved |= rise > 0;
        }
        if has_moved && Self::try_report_all(parts, reservation, arrival, terms).is_ok() {
            return Ok(());
        }
        for (((_, own, payer), before), keepers) in parts.iter_mut().zip(before).zip(keepers) {
            for (payer, before) in keepers.into_iter().chain([(*payer, before)]) {
                own.payers.update(payer, |tally| *tally = before);
            }
        }
        Err(refusal)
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
        own: &mut Blocks,
        blocks: &[u32],
        payer: &Payer,
        terms: Terms,
    ) -> Result<(), Refusal> {
        let charge = own.charge(blocks, payer.id, self.window.slides());
        let outcome = self.check_share(own, payer, blocks, charge.pinned.len()).and_then(|()| {
            Self::try_bill(&mut [(self, own, payer.id)], None, payer.arrival, terms)
        });
        match outcome {
            Ok(()) => own.share_charged(blocks),
            Err(_) => own.uncharge(charge, payer.id),
        }
        outcome
    }

    /// Whether the limits have room for these live or idle blocks to be a plain lookup's.
    pub fn has_room_to_share(&self, own: &mut Blocks, blocks: &[u32], payer: &Payer) -> bool {
        let charge = own.charge(blocks, payer.id, self.window.slides());
        let claims = SmallVec::<[_; 4]>::from_iter(self.claims(own, self.report(own)));
        let fits = self.check_share(own, payer, blocks, charge.pinned.len()).is_ok()
            && self.slab.lender().with(|state| state.budget.would_fit(&claims, payer.arrival));
        own.uncharge(charge, payer.id);
        fits
    }

    /// As [`check_room`](Self::check_room) for shared `blocks`, of which so many were `idle`. Live ones
    /// take no room, but one more user would keep them from a waiter for longer.
    fn check_share(
        &self,
        own: &Blocks,
        payer: &Payer,
        blocks: &[u32],
        idle: usize,
    ) -> Result<(), Refusal> {
        if idle == 0 && !blocks.is_empty() {
            return self.check_line(payer);
        }
        self.check_room(own, payer, idle)
    }

    /// Refuses `more` blocks, which have just been counted, if they pass `max_blocks`, or if their
    /// bytes alone would pass a limit. The claim does not always show that, since a limit that ends
    /// within a unit of lending may allow all of that unit. Nor does it show blocks on pages that are
    /// claimed already, which would keep those from whoever waits for them.
    pub(super) fn check_room(
        &self,
        own: &Blocks,
        payer: &Payer,
        more: usize,
    ) -> Result<(), Refusal> {
        if more == 0 {
            return Ok(());
        }
        payer.pool.check_limit(more.saturating_mul(self.stride()))?;
        if own.spoken_for() > self.slab.max_blocks {
            return Err(Refusal::Other(self.slab.too_many_blocks()));
        }
        self.check_line(payer)
    }

    fn check_line(&self, payer: &Payer) -> Result<(), Refusal> {
        self.line_before(payer).map_or(Ok(()), |line| Err(Refusal::Waiters(line)))
    }

    /// The pool at which somebody waits who comes before `payer`.
    fn line_before(&self, payer: &Payer) -> Option<PoolId> {
        if payer.arrival == Arrival::RUNNING {
            return None;
        }
        self.slab.lender().with(|state| state.budget.line_before(payer.pool.id, payer.arrival))
    }

    /// The bytes that the cache would claim for so many admitted `blocks` and its own, less the margin.
    pub fn bytes_alone(&self, blocks: usize) -> usize {
        let geometry = self.slab.geometry;
        let blocks = blocks.saturating_add(usize::from(self.null_blocks() == 0));
        if geometry.is_uniform() || blocks > self.slab.max_blocks {
            return blocks.saturating_add(self.null_blocks()).saturating_mul(self.stride());
        }
        self.null_footprint().bound_with(blocks)
    }

    /// Whether a sequence of `payer` could have so many `blocks` if nobody else had anything.
    pub fn could_fit(&self, payer: &Payer, blocks: usize) -> bool {
        let all = blocks.saturating_add(self.null_blocks());
        let fits_beside_other_caches = |pool: &PoolState| {
            let others = pool.null_bytes().saturating_sub(self.null_block.bytes());
            all.saturating_mul(self.stride()).saturating_add(others) <= pool.limit()
        };
        all <= self.slab.max_blocks
            && self.slab.pool.lineage().all(fits_beside_other_caches)
            && blocks.saturating_mul(self.stride()) <= payer.pool.tightest_limit()
            && self.slab.pool.could_fit(all.saturating_mul(self.stride()))
    }

    pub(super) fn room_to_claim(&self, state: &State) -> usize {
        state.budget.room_to_claim(self.slab.pool.id, Arrival::RUNNING)
    }

    /// Takes one user from each of a sequence's `blocks`.
    pub fn release(&self, blocks: &[u32], returning: bool) {
        if !blocks.is_empty() {
            self.release_and(blocks, returning, |_| ());
        }
    }

    /// The same, in one step with `first`.
    pub fn release_and(&self, blocks: &[u32], returning: bool, first: impl FnOnce(&mut Blocks)) {
        let has_unlimited = self.change(|own| {
            let live = own.counts.live;
            first(own);
            own.release(blocks, returning);
            // No figure shows this, yet a hook that drops a fork may have saved a request its copy.
            if own.counts.live == live {
                self.slab.lender().with(State::note_release);
            }
            own.idle.len > 0 && self.slab.is_unlimited()
        });
        if has_unlimited {
            self.keep_to_share(Priority::Optional);
        }
    }

    /// The blocks that sequences of `payer` could take now.
    pub fn available(&self, payer: &Payer) -> usize {
        if self.line_before(payer).is_some() {
            return 0;
        }
        let (slab, stride) = (&self.slab, self.stride());
        if self.is_asleep() {
            return 0;
        }
        loop {
            let backed = self.blocks.lock().slots.backed();
            let ([room_at_home, room], addressable) = slab.lender().look_ahead(|budget, vacant| {
                let room = |pool: &Arc<PoolState>| budget.room_to_claim(pool.id, payer.arrival);
                ([&slab.pool, &payer.pool].map(room), slab.addressable(vacant))
            });
            let own = self.blocks.lock();
            // The addresses of blocks that went back meanwhile would count twice, or not at all.
            if own.slots.backed() < backed && addressable < slab.max_blocks {
                continue;
            }
            let (guests, home) = (own.payers.guests, own.reported.home);
            let paid = (guests.blocks + guests.credit) * stride + guests.rounding;
            let bytes = (home.used + home.promised + paid).saturating_add(room.max(room_at_home));
            let by_pages = if guests.admitted == 0 {
                own.footprint.room_within(bytes)
            } else {
                own.footprint.room_within_bound(bytes.saturating_sub(slab.geometry.margin()))
            };
            let most = backed.saturating_add(addressable).min(slab.max_blocks);
            let by_number = most.saturating_sub(own.footprint.count());
            let free = by_number.min(by_pages).saturating_sub(own.to_come());
            // A hole costs its payer a block, unless the cache's pool has paid for it already.
            let unused = home.due().saturating_sub(own.least_home_bill());
            let free =
                free.min(room.saturating_add(if payer.id == HOME { unused } else { 0 }) / stride);
            let credit = own.payers[payer.id].tally.credit();
            return (free + credit).min(payer.pool.room_for_live_bytes() / stride);
        }
    }
}

/// The claim that takes `pool` from one bill to another.
fn difference(pool: PoolId, old: Bill, new: Bill) -> Option<Claim> {
    (old != new).then(|| Claim {
        pool,
        used: new.used as isize - old.used as isize,
        promised: new.promised as isize - old.promised as isize,
        reserved: 0,
        admitted: new.admitted as isize - old.admitted as isize,
    })
}
