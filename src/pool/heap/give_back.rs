//! A heap as a borrower: giving back its empty pages, and in the end all of them.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::ranges::NodeId;
use super::shared::Heap;
use super::state::{HeapState, Waiting};
use crate::error::Result;
use crate::lender::{Borrower, Change, Claim, Fence, State, Urge, User};
use crate::range_set::RangeSet;
use crate::sync::{Guard, Pace, Quiet, thread_id};

/// How many free ranges give up their pages before the lock is let go.
const RANGES_AT_ONCE: usize = 256;

impl Borrower for Heap {
    fn give_back(&self, urge: Urge) -> Result<()> {
        let _quiet = Quiet::new();
        let visit =
            if urge == Urge::Share { self.visit.try_lock() } else { Some(self.visit.lock()) };
        let Some(visit) = visit else { return Ok(()) };
        let mut state = self.state.lock();
        // Under PyTorch's rules, nobody could use a private pool's pages before a wait for the GPU.
        let is_private = self.pool.for_graphs && self.pool.lender.has_pytorch_rules();
        let mut declines = || is_private || !state.agrees_to_share(thread_id());
        if (urge == Urge::Share && declines()) || state.has_left {
            return Ok(());
        }
        if self.pool.has_graphs() {
            state.has_told = false;
            self.pool.lender.with(|lender| lender.unlist(self.ticket));
            return Ok(());
        }
        if self.stream.is_some() {
            drop(state);
            self.settle(&visit, matches!(urge, Urge::Need | Urge::Trim))?;
            if urge == Urge::Trim {
                self.finish_work()?;
            }
            state = self.state.lock();
        }
        self.give_empty_pages(state);
        Ok(())
    }

    fn empty_pages(&self) -> Vec<Range<usize>> {
        if self.pool.has_graphs() { Vec::new() } else { self.unused_pages() }
    }

    fn unused_pages(&self) -> Vec<Range<usize>> {
        let (page, _visit) = (self.pool.lender.page(), self.visit.lock());
        let mut state = self.state.lock();
        if state.has_left {
            return Vec::new();
        }
        // Short ranges make up whole pages once those that wait have merged with them.
        let shortest = if state.waiting.is_empty() { page.get() } else { 1 };
        let mut unused: Vec<_> = state.index.free_ranges(shortest).collect();
        unused.extend(state.waiting.iter().map(|it| state.index.range(it.node)));
        drop(state);
        let unused = RangeSet::from_iter(unused);
        unused.iter().map(|range| page.inward(range)).filter(|pages| !pages.is_empty()).collect()
    }

    #[cfg(any(test, feature = "invariants"))]
    fn check(&self) -> usize {
        let mut state = self.state.lock();
        state.index.check();
        if !state.has_told && !self.pool.has_graphs() {
            let page = self.pool.lender.page();
            let mut free = state.index.free_ranges(page.get());
            assert!(free.all(|free| page.inward(free).is_empty()), "empty pages are listed");
        }
        state.index.addresses().map(|range| range.len()).sum()
    }
}

impl Heap {
    /// The heap stays listed if a block is freed meanwhile, or if ranges wait for other streams.
    fn give_empty_pages<'a>(&'a self, mut state: Guard<'a, HeapState>) {
        let (page, mut pace) = (self.pool.lender.page(), None);
        let found = state.index.find_free_pages(page);
        state.has_told = false;
        let mut left: &[NodeId] = &found;
        loop {
            let nodes;
            (nodes, left) = left.split_at(left.len().min(RANGES_AT_ONCE));
            let disown = |&node| state.index.disown_free_pages(node, page);
            let pages: Vec<_> = nodes.iter().filter_map(disown).collect();
            let users = self.users(&state);
            self.pool.lender.with(|lender| {
                self.return_pages(lender, &pages, &users);
                if left.is_empty() && !state.has_told && state.waiting.is_empty() {
                    lender.unlist(self.ticket);
                }
            });
            if left.is_empty() {
                return;
            }
            drop(state);
            pace.get_or_insert_with(Pace::new).between_turns();
            state = self.state.lock();
            // A request may have cut up a range that was found, and so hidden its other pages.
            self.list(&mut state);
        }
    }

    fn return_pages(&self, lender: &mut State, pages: &[Range<usize>], users: &[User]) {
        let bytes: usize = pages.iter().map(Range::len).sum();
        lender.take_back(self.pool.id, pages, users);
        lender.claim(&[Claim::used(self.pool.id, -(bytes as isize))]);
    }

    /// Gives back every page, behind the work that may still use it. The result keeps the heap alive.
    #[must_use]
    pub(super) fn leave(&self) -> Option<Arc<dyn Borrower>> {
        let visit = self.visit.lock();
        let mut state = self.state.lock();
        state.has_left = true;
        self.report(&mut state);
        let waiting = std::mem::take(&mut state.waiting);
        for range in &waiting {
            self.pool.lender.watch.tell(Change::FreeCompleted, state.index.range(range.node));
        }
        let fences = waiting.iter().flat_map(|range| &range.fences);
        let others = fences.map(|fence| User::Stream(fence.stream.clone()));
        let users: Vec<_> = others.chain(self.users(&state)).collect();
        let pages: Vec<_> = state.index.addresses().collect();
        let itself = self.pool.lender.with(|lender| {
            self.return_pages(lender, &pages, &users);
            lender.leave(self.ticket)
        });
        drop((state, visit));
        if self.pool.is_root() {
            self.pool.counters.heaps.lock().retain(|heap| heap.ticket != self.ticket);
        }
        itself
    }

    /// Frees the waiting ranges that the device has finished with. With `wait`, the host waits for
    /// that. The caller is quiet.
    pub(super) fn settle(&self, _visit: &Guard<'_, ()>, wait: bool) -> Result<()> {
        let has_passed = |range: &mut Waiting| -> Result<bool> {
            for fence in &mut range.fences {
                if !fence.has_passed(wait)? {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let waiting = std::mem::take(&mut self.state.lock().waiting);
        let (mut left, mut result) = (Vec::new(), Ok(()));
        for mut range in waiting {
            match has_passed(&mut range) {
                Ok(true) => {
                    let state = &mut *self.state.lock();
                    let offsets = state.index.range(range.node);
                    self.pool.lender.watch.tell(Change::FreeCompleted, offsets);
                    state.index.free(range.node);
                    self.list(state);
                }
                Ok(false) => left.push(range),
                Err(error) => {
                    result = Err(error);
                    left.push(range);
                }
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
        let is_eager = !self.pool.has_graphs();
        if let Some(stream) = self.stream.clone().filter(|_| is_needed)
            && (Fence { is_eager, ..Fence::later(stream) }).has_passed(true)?
        {
            self.state.lock().finished = queued;
        }
        Ok(())
    }

    /// Whose work may still use the free ranges.
    fn users(&self, state: &HeapState) -> Vec<User> {
        let Some(stream) = &self.stream else { return Vec::new() };
        let mut users = if self.pool.for_graphs { self.pool.replays.users() } else { Vec::new() };
        if self.pool.lender.has_pytorch_rules() {
            users.push(User::Forks(stream.clone()));
        } else if state.has_unfinished_work() {
            users.push(User::Stream(stream.clone()));
        }
        if users.contains(&User::AnyStream) { vec![User::AnyStream] } else { users }
    }
}
