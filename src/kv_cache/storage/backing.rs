//! Borrowing pages for bare blocks.

#![forbid(unsafe_code)]

use super::store::Store;
use crate::kv_cache::index::{Blocks, Locked};
use crate::lender::{Lender, Loan, Need, Offer, Priority, Refusal, State, Taker, Terms};
use crate::range_set::RangeSet;

/// Blocks that count as backed, and the pages that have been booked for them.
#[derive(Default)]
pub(super) struct Booking {
    pub blocks: Vec<u32>,
    pages: RangeSet,
}

impl Store {
    /// Books the pages that these bare `blocks` lack.
    pub(super) fn book(
        &self,
        own: &mut Blocks,
        offer: &mut Offer<'_>,
        blocks: Vec<u32>,
    ) -> Result<(Loan, Booking), Refusal> {
        let pages = own.slots.new_pages_for(&blocks);
        let loan = offer.accept_unclaimed(&self.slab.offsets(&pages))?;
        own.slots.back(&blocks, &pages);
        own.enter(&blocks);
        self.report_to(own, offer.state);
        Ok((loan, Booking { blocks, pages }))
    }

    pub(super) fn finish_booking(&self, own: &mut Blocks, booking: &Booking) {
        own.slots.note_ready(&booking.pages);
        self.slab.note_ready(&booking.pages);
    }

    /// Makes the booked blocks bare again. They are neither pinned, marked nor spare.
    pub(super) fn cancel_booking(&self, own: &mut Blocks, booking: &Booking, loan: &Loan) {
        // They may have been the last blocks on a page that the cache had before.
        let mut others = own.slots.unback(&booking.blocks);
        for pages in booking.pages.iter() {
            others.remove(pages);
        }
        let users = self.users();
        self.slab.lender().with(|state| {
            state.cancel(self.slab.pool.id, loan);
            self.slab.give_back(state, &others, &users);
            self.report_to(own, state);
        });
    }

    /// Lets the lender evict for the system's sake, before blocks are backed until `count` are spare.
    pub(super) fn stay_within_memory(&self, count: usize, priority: Priority) {
        let missing = count.saturating_sub(self.blocks.lock().spare().len());
        self.slab.lender().stay_within_memory(&Need { priority, ..self.need(missing) });
    }

    /// Backs blocks until `count` are spare, as far as that costs nothing newer than the cache's own
    /// oldest prefix. It waits for no other thread.
    pub(super) fn back_some(&self, count: usize, priority: Priority) {
        while self.back_with(count, priority, Room::AtHand) {}

        let own = self.blocks.lock();
        let missing = self.missing(&own, count);
        // With too few blocks to evict, there is no other way.
        let may_trade = own.may_trade() || own.idle.len < missing;
        if missing == 0 || !may_trade {
            return;
        }
        let oldest = own.idle.oldest().unwrap_or(u64::MAX);
        let size = own.slots.new_pages_for(&own.slots.lowest_bare(missing, usize::MAX)).total();
        drop(own);

        self.slab.collect_addresses();
        self.slab
            .lender()
            .make_room_for_newer(&Need { size, priority, ..self.need(missing) }, oldest);
        while self.back_with(count, priority, Room::Traded) {}
        let mut own = self.blocks.lock();
        if own.spare().len() < count {
            own.put_off_trading();
        }
    }

    /// How many blocks may be backed so that `count` are spare.
    fn missing(&self, own: &Blocks, count: usize) -> usize {
        count.saturating_sub(own.spare().len()).min(self.slab.max_blocks - own.slots.backed())
    }

    /// Makes one loan towards `count` spare blocks. False if there are so many, or it got none.
    fn back_with(&self, count: usize, priority: Priority, room: Room) -> bool {
        let mut spares = Spares { store: self, count, room, booking: Booking::default() };
        // A full cache comes here for every block, and a loan may call the driver even if it fails.
        let own = self.blocks.lock();
        let missing = self.missing(&own, count);
        if missing == 0 || self.slab.lender().with(|state| spares.choose(&own, state, 1).is_empty())
        {
            return false;
        }
        drop(own);
        let need = Need { priority, ..self.need(missing) };
        self.slab.lender().lend_optional(&need, Terms::Trade, &mut spares)
    }
}

/// How much an optional loan may take.
#[derive(Clone, Copy)]
enum Room {
    /// What the pool does not hold yet, and the cache's own free pages.
    AtHand,
    /// Other free pages too.
    Traded,
}

/// An optional request for spare blocks. They are marked until their pages are ready.
struct Spares<'a> {
    store: &'a Store,
    /// How many are to be spare in all.
    count: usize,
    room: Room,
    booking: Booking,
}

impl Spares<'_> {
    fn choose(&self, own: &Blocks, state: &State, count: usize) -> Vec<u32> {
        let (store, slab) = (self.store, &self.store.slab);
        let mut bytes = match self.room {
            Room::AtHand => slab.room_at_hand(state),
            Room::Traded => state.budget.room_to_lend(slab.pool.id),
        };
        if slab.pool.for_graphs {
            let promised = own.reported.claim - own.slots.lent().total();
            bytes = bytes.min(store.room_to_claim(state).saturating_add(promised));
        }
        slab.choose_bare(&own.slots, state, count, bytes)
    }

    fn make_spare(&self, own: &mut Locked<'_>) {
        self.store.finish_booking(own, &self.booking);
        own.unmark(&self.booking.blocks);
    }
}

impl Taker for Spares<'_> {
    fn book(&mut self, need: &Need<'_>, terms: Terms) -> Result<Loan, Refusal> {
        let store = self.store;
        store.change(|own| {
            let loan = store.slab.lender().offer(need, terms, |offer| {
                let blocks = self.choose(own, offer.state, store.missing(own, self.count));
                if blocks.is_empty() {
                    return Err(Refusal::NotYet);
                }
                let (loan, booking) = store.book(own, offer, blocks)?;
                self.booking = booking;
                Ok(loan)
            })?;
            own.mark(&self.booking.blocks);
            if !loan.is_pending() {
                self.make_spare(own);
            }
            Ok(loan)
        })
    }

    fn finish(&mut self) {
        self.store.change(|own| self.make_spare(own));
    }

    fn cancel(&mut self, _: &Lender, _: &Need<'_>, loan: &Loan) {
        self.store.change(|own| {
            own.unmark(&self.booking.blocks);
            own.remove_spare(&self.booking.blocks);
            self.store.cancel_booking(own, &self.booking, loan);
        });
    }
}
