//! A heap's lock and its fast path, and what it does when the lender asks for pages.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use crate::device::{Data, Stream};
use crate::error::Result;
use crate::pool::account::Account;
use crate::pool::fence::Fence;
use crate::pool::heap_state::HeapState;
use crate::pool::lender::{Borrower, Ticket, Urge, User};
use crate::pool::watch::Change;
use crate::range_set::RangeSet;
use crate::sync::{Guard, Lock, Pace, thread_id};

/// How many free ranges give up their pages before the lock is let go.
const RANGES_AT_ONCE: usize = 256;

pub struct Heap {
    pub state: Arc<Lock<HeapState>>,
    pub account: Arc<Account>,
    /// The stream on which every free range is usable at once.
    pub stream: Option<Stream>,
    /// The device's `data`, and its position.
    pub data: Data,
    pub base: usize,
    /// Whether the heap may keep changes in its tally. See `meter.rs`.
    reports_late: bool,
    ticket: Ticket,
}

impl Heap {
    pub fn new(account: &Arc<Account>, stream: Option<&Stream>) -> Arc<Self> {
        let (state, reports_late) = (Arc::new(Lock::new(HeapState::new())), account.is_root());
        if reports_late {
            account.meter.heaps.lock().push(state.clone());
        }
        let (account, stream, data) =
            (account.clone(), stream.cloned(), account.lender.device().data());
        Arc::<Self>::new_cyclic(|this| {
            let ticket = account.lender.register(account.id, this.clone());
            Self { state, account, stream, data, base: data.position(), reports_late, ticket }
        })
    }

    /// Counts a block of `len` bytes that may reach `end`, and unlocks.
    #[inline(always)]
    pub fn count_allocation(&self, mut state: Guard<'_, HeapState>, len: usize, end: usize) {
        let tally = &mut state.tally;
        tally.live_bytes += len as isize;
        tally.allocations += 1;
        tally.high_water = tally.high_water.max(end);
        if tally.live_bytes > 0 || !self.reports_late {
            self.report(&mut state);
            drop(state);
            self.account.note_peaks();
        }
    }

    #[inline(always)]
    pub(super) fn count_free(&self, state: &mut HeapState, len: usize) {
        state.tally.live_bytes -= len as isize;
        state.tally.frees += 1;
        if !self.reports_late {
            self.report(state);
        }
    }

    #[inline(never)]
    fn report(&self, state: &mut HeapState) {
        self.account.add(std::mem::take(&mut state.tally));
    }

    /// Frees the waiting ranges that the device has finished with. With `wait`, the host waits for
    /// that. The caller has the turn, so nobody else misses the ranges meanwhile.
    pub(super) fn settle(&self, wait: bool) -> Result<()> {
        let waiting = std::mem::take(&mut self.state.lock().waiting);
        let (mut left, mut result) = (Vec::new(), Ok(()));
        for mut range in waiting {
            let mut passes =
                |fence: &mut Fence| fence.has_passed(wait).map_err(|it| result = Err(it));
            match range.fences.iter_mut().all(|fence| passes(fence) == Ok(true)) {
                true => {
                    let index = &mut self.state.lock().index;
                    self.account.lender.watch.tell(Change::FreeCompleted, index.range(range.node));
                    index.free(range.node);
                }
                false => left.push(range),
            }
        }
        self.state.lock().keep_waiting(left);
        result
    }

    /// Waits for the heap's stream, so that its free ranges need not refer to that any more.
    pub(super) fn finish_work(&self) -> Result<()> {
        let state = self.state.lock();
        let (queued, is_needed) = (state.queued, state.has_unfinished_work());
        drop(state);
        if let Some(stream) = self.stream.clone().filter(|_| is_needed)
            && Fence::later(stream).has_passed(true)?
        {
            self.state.lock().finished = queued;
        }
        Ok(())
    }

    /// Whose work may still use the free ranges.
    fn user(&self, state: &HeapState) -> Option<User> {
        if self.account.for_graphs && self.stream.is_some() {
            return Some(User::AnyStream);
        }
        self.stream.clone().filter(|_| state.has_unfinished_work()).map(User::Stream)
    }
}

impl Borrower for Heap {
    fn give_back(&self, urge: Urge) -> Result<()> {
        let Account { lender, id, .. } = &*self.account;
        if self.account.has_graphs()
            || (urge == Urge::Share && !self.state.lock().agrees_to_share(thread_id()))
        {
            return Ok(());
        }
        if self.stream.is_some() {
            self.settle(matches!(urge, Urge::Need | Urge::Trim))?;
        }
        if urge == Urge::Trim {
            self.finish_work()?;
        }
        let (found, mut pace) = (self.state.lock().index.find_free_pages(lender.page), None);
        for (at, nodes) in found.chunks(RANGES_AT_ONCE).enumerate() {
            if at > 0 {
                pace.get_or_insert_with(Pace::new).between_turns();
            }
            let mut state = self.state.lock();
            let disown = |&node| state.index.disown_free_pages(node, lender.page);
            let pages: Vec<_> = nodes.iter().filter_map(disown).collect();
            let user = self.user(&state);
            drop(state);
            lender.take_back(*id, &pages, user.as_slice());
        }
        Ok(())
    }

    fn spare_bytes(&self) -> usize {
        let page = self.account.lender.page;
        self.free_ranges().into_iter().map(|range| page.inward(range).len()).sum()
    }

    fn free_ranges(&self) -> Vec<Range<usize>> {
        let (page, mut state) = (self.account.lender.page, self.state.lock());
        if self.account.has_graphs() {
            return Vec::new();
        }
        if state.waiting.is_empty() {
            return state.index.free_ranges(page.get()).collect();
        }
        // Short ranges make up whole pages once those that wait have merged with them.
        let waiting = state.waiting.iter().map(|waiting| state.index.range(waiting.node));
        let mut unused: Vec<_> = waiting.collect();
        unused.extend(state.index.free_ranges(1));
        drop(state);
        RangeSet::from_iter(unused).iter().collect()
    }

    fn check(&self) -> usize {
        let index = &self.state.lock().index;
        index.check();
        index.addresses().map(|range| range.len()).sum()
    }
}

impl Drop for Heap {
    /// Gives back every page, behind the work that may still use it.
    fn drop(&mut self) {
        let Account { lender, id, meter, .. } = &*self.account;
        let mut state = self.state.lock();
        self.report(&mut state);
        let pages: Vec<_> = state.index.addresses().collect();
        let (own, waiting) = (self.user(&state), std::mem::take(&mut state.waiting));
        for range in &waiting {
            lender.watch.tell(Change::FreeCompleted, state.index.range(range.node));
        }
        drop(state);
        meter.heaps.lock().retain(|state| !Arc::ptr_eq(state, &self.state));

        let fences = waiting.into_iter().flat_map(|waiting| waiting.fences);
        let users: Vec<_> = fences.map(|fence| User::Stream(fence.stream)).chain(own).collect();
        lender.take_back(*id, &pages, &users);
        lender.unregister(self.ticket);
    }
}
