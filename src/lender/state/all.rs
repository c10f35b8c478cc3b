//! The parts of the lender's state, and the changes that concern several of them.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use super::borrowers::{Borrower, Borrowers, Ticket};
use super::budget::{Arrival, Budget, Claim, PoolId};
use super::sleep::Sleep;
use super::space::Space;
use super::unfinished::{Unfinished, User};
use super::waiters::Waiters;
use crate::device::SleepFlag;
use crate::lender::need::{Refusal, total};
use crate::range_set::RangeSet;
use crate::sync::{forks, survivor};

pub struct State {
    pub budget: Budget,
    pub(in crate::lender) space: Space,
    pub(in crate::lender) unfinished: Unfinished,
    /// Addresses whose pages have moved, and that queued work may still use. Nothing is mapped in
    /// their place until it has finished.
    pub(in crate::lender) left_behind: Unfinished,
    pub(in crate::lender) borrowers: Borrowers,
    pub(in crate::lender) waiters: Waiters,
    pub sleep: Sleep,
    /// The committed bytes: those that are lent, free, or on their way in or out.
    pub(in crate::lender) held: usize,
    pub(in crate::lender) held_peak: usize,
    /// The loans that are booked and not fulfilled yet.
    pub(in crate::lender) pending_loans: usize,
    /// The calls of `Lender::warm` that are committing pages.
    pub(in crate::lender) pending_warms: usize,
    /// Set while a thread has the turn, so that nobody else takes the room that it makes.
    pub(in crate::lender) is_making_room: bool,
    /// The pools in which a request was let past a limit, until all of their limits hold again.
    pub(in crate::lender) exceeded: Vec<PoolId>,
    /// Counts the times that pages came back.
    pub(in crate::lender) returns: u64,
    /// Counts the times that a user let go of something without a pool's figures showing it.
    pub(in crate::lender) releases: u64,
    /// The process that the waiters and reservations are in, as [`forks`] names it.
    process: usize,
}

impl State {
    pub(in crate::lender) fn new(budget: Budget, space: Space) -> Self {
        Self {
            budget,
            space,
            unfinished: Unfinished::default(),
            left_behind: Unfinished::default(),
            borrowers: Borrowers::default(),
            waiters: Waiters::default(),
            sleep: Sleep::default(),
            held: 0,
            held_peak: 0,
            pending_loans: 0,
            pending_warms: 0,
            is_making_room: false,
            exceeded: Vec::new(),
            returns: 0,
            releases: 0,
            process: forks(),
        }
    }

    /// The bound on the committed bytes.
    pub(in crate::lender) fn limit(&self) -> usize {
        self.budget.of(PoolId::ROOT).limit
    }

    pub(in crate::lender) fn room_to_commit(&self) -> usize {
        self.space.page().round_down(self.limit().saturating_sub(self.held))
    }

    /// The most that can be lent among `addresses`, which are set aside, before free pages elsewhere
    /// have to be released.
    pub fn room_without_trade(&self, addresses: Range<usize>) -> usize {
        self.room_to_commit() + self.space.free.count(addresses)
    }

    /// The addresses that no borrower has. During an offer, those that its terms allow.
    pub fn vacant(&self) -> &RangeSet {
        &self.space.vacant
    }

    /// Whether any queued work may still use free pages.
    pub fn has_unfinished_work(&self) -> bool {
        !self.unfinished.batches.is_empty()
    }

    /// Whether another thread has the turn, so that claims should not rise without it.
    pub fn is_making_room(&self) -> bool {
        self.is_making_room
    }

    /// Changes claims whatever the limits say.
    pub fn claim(&mut self, claims: &[Claim]) {
        for &claim in claims {
            self.budget.apply(claim);
        }
        self.wake_for(claims);
    }

    /// Makes all the changes, or none if they do not fit.
    pub fn try_claim(&mut self, claims: &[Claim], arrival: Arrival) -> Result<(), Refusal> {
        self.budget.try_apply(claims, arrival)?;
        self.wake_for(claims);
        Ok(())
    }

    /// The same for the claims that admit `request`, which waits its turn even if none rises.
    pub fn try_admit(
        &mut self,
        request: PoolId,
        claims: &[Claim],
        arrival: Arrival,
    ) -> Result<(), Refusal> {
        if self.sleep.is_asleep(request) {
            return Err(SleepFlag::error().into());
        }
        self.budget.try_admit(request, claims, arrival)?;
        self.wake_for(claims);
        Ok(())
    }

    fn wake_for(&mut self, claims: &[Claim]) {
        for claim in claims.iter().filter(|claim| claim.lets_go()) {
            self.wake(claim.pool);
        }
    }

    /// Room may have come free in `pool`. Wakes the first in each line that this could help.
    pub fn wake(&mut self, pool: PoolId) {
        if !self.waiters.is_empty() {
            for pool in self.budget.lineage(pool) {
                self.waiters.wake_first(pool);
            }
            self.wake_within_reservations(pool);
        }
    }

    /// Room within a reservation is of use only to those inside it, wherever they stand in line.
    fn wake_within_reservations(&mut self, pool: PoolId) {
        for pool in self.budget.lineage(pool) {
            if self.budget.of(pool).has_reserved_room() {
                self.waiters.wake_first_within(pool);
            }
        }
    }

    /// Puts a waiter of the pool `from` in the line of `pool`. Gives its earlier waker, to be dropped
    /// without the lock.
    pub fn join_line(
        &mut self,
        pool: PoolId,
        from: PoolId,
        arrival: Arrival,
        waker: Waker,
    ) -> Option<Waker> {
        let below = self.budget.lineage(from).take_while(|&it| it != pool).collect();
        let earlier = self.waiters.join(pool, arrival, below, waker);
        self.budget.of_mut(pool).first_waiter = self.waiters.first(pool).unwrap_or_default();
        earlier
    }

    /// Takes it out again. Gives its waker, to be dropped without the lock.
    pub fn leave_line(&mut self, pool: PoolId, from: PoolId, arrival: Arrival) -> Option<Waker> {
        let was_first = self.waiters.first(pool) == Some(arrival);
        let waker = self.waiters.leave(pool, arrival);
        self.budget.of_mut(pool).first_waiter = self.waiters.first(pool).unwrap_or_default();
        if was_first {
            self.waiters.wake_first(pool);
        }
        self.wake_within_reservations(from);
        waker
    }

    /// A forked child has only one of the threads. The others wait for nothing, and keep no room.
    pub(in crate::lender) fn follow_fork(&mut self) {
        if std::mem::replace(&mut self.process, forks()) == forks() {
            return;
        }
        for pool in self.waiters.keep_those_of(survivor()) {
            self.budget.of_mut(pool).first_waiter = self.waiters.first(pool).unwrap_or_default();
        }
        self.budget.keep_reservations_of(survivor());
        self.end_transits_but(survivor());
        self.waiters.wake_all();
    }

    /// Lowers what the user has reserved for `pool` to at most `bytes`.
    pub fn unreserve(&mut self, pool: PoolId, bytes: usize) {
        if let less @ 1.. = (self.budget.own_claim(pool).reserved as usize).saturating_sub(bytes) {
            self.claim(&[Claim::reserved(pool, -(less as isize))]);
            self.note_release();
        }
    }

    /// A user has let go of something, so a hook that did that has made progress.
    pub fn note_release(&mut self) {
        self.releases += 1;
    }

    /// Takes back pages and their addresses. Work that `users` have queued may still use them. The
    /// borrower lowers its claim itself.
    pub fn take_back(&mut self, pool: PoolId, pages: &[Range<usize>], users: &[User]) {
        self.take_back_pages(pool, pages, users);
        if self.is_in_transit(pool) {
            let pages = pages.to_vec();
            return self.after_transit(pool, move |state| state.space.vacant.extend(pages));
        }
        self.space.vacant.extend(pages.iter().cloned());
    }

    /// The same for pages whose addresses stay set aside.
    pub fn take_back_pages(&mut self, pool: PoolId, pages: &[Range<usize>], users: &[User]) {
        if self.sleep.is_asleep(pool) {
            self.take_back_sleeping(pool, pages, users);
        } else {
            self.make_free(pool, pages, users);
        }
    }

    /// Ends the loan of pages that have memory.
    pub(super) fn make_free(&mut self, pool: PoolId, pages: &[Range<usize>], users: &[User]) {
        if pages.is_empty() {
            return;
        }
        self.sleep.disown(pages);
        self.returns += 1;
        self.budget.take_back(pool, total(pages));
        self.space.free.extend(pages.iter().cloned());
        for user in users {
            self.unfinished.add(user, pages);
        }
    }

    /// The busy pages `from` are now at `to`, where the work of their users still matters.
    pub(in crate::lender) fn note_move(&mut self, from: &[Range<usize>], to: &[Range<usize>]) {
        let users: Vec<_> = self.unfinished.users(from).cloned().collect();
        for pages in from {
            self.unfinished.remove(pages);
            self.space.busy.remove(pages.clone());
        }
        for user in &users {
            self.left_behind.add(user, from);
            self.unfinished.add(user, to);
        }
    }

    /// Takes vacant `addresses` for a borrower that is lent the pages within them later.
    pub(in crate::lender) fn set_aside(&mut self, addresses: Range<usize>) -> Range<usize> {
        self.space.vacant.remove(addresses.clone());
        self.space.set_aside += addresses.len();
        addresses
    }

    /// Ends the setting aside of `addresses`. The first `kept` bytes of them stay with a heap.
    pub fn vacate(&mut self, pool: PoolId, addresses: Range<usize>, kept: usize) {
        if self.is_in_transit(pool) {
            return self.after_transit(pool, move |state| state.vacate(pool, addresses, kept));
        }
        self.space.set_aside -= addresses.len();
        self.space.vacant.insert(addresses.start + kept..addresses.end);
    }

    /// Ends a pool that has no pages and no children.
    pub(in crate::lender) fn close(&mut self, pool: PoolId) {
        self.unreserve(pool, 0);
        if self.close_after_transit(pool) {
            return;
        }
        self.exceeded.retain(|&exceeded| exceeded != pool);
        self.sleep.close(pool);
        self.budget.close(pool);
    }

    /// Says that a borrower of `pool` may have empty pages.
    pub fn list(&mut self, ticket: Ticket, pool: PoolId) {
        self.borrowers.list(ticket);
        self.wake(pool);
    }

    /// Says that it has none.
    pub fn unlist(&mut self, ticket: Ticket) {
        self.borrowers.unlist(ticket);
    }

    /// Says when the contents that a borrower would evict first were last used, by a clock that all
    /// borrowers share. `None` if it has no pages but those that it claims.
    pub fn set_oldest(&mut self, ticket: Ticket, oldest: Option<u64>) {
        self.borrowers.set_oldest(ticket, oldest, &self.budget);
    }

    /// Forgets a borrower that has given back all of its pages. It is to be dropped without the lock.
    #[must_use]
    pub fn leave(&mut self, ticket: Ticket) -> Option<Arc<dyn Borrower>> {
        self.borrowers.remove(ticket, &self.budget)
    }

    /// Counts as free the vacant pages of `committed`, a range that the device holds.
    pub(in crate::lender) fn adopt_committed(&mut self, committed: Range<usize>) {
        let Space { vacant, free, .. } = &mut self.space;
        let before = free.total();
        free.extend(vacant.present(committed));
        self.held += free.total() - before;
        self.held_peak = self.held_peak.max(self.held);
    }

    /// Forgets the pools whose limits, once exceeded, hold again.
    pub(in crate::lender) fn review_exceeded(&mut self) {
        if self.held <= self.limit() {
            self.exceeded.retain(|&pool| self.budget.excess(pool, 0).is_some());
        }
    }
}
