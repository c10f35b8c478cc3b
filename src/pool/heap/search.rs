//! A heap's side of a request that did not take the fast path.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::ranges::NodeId;
use super::reference::HeapRef;
use super::set::Heaps;
use super::state::HeapState;
use crate::device::Stream;
use crate::lender::{Lender, Loan, Need, Offer, Priority, Refusal, Site, Taker, Terms};
use crate::sync::thread_id;

/// The search for one block's range.
pub struct Search<'a> {
    need: &'a Need<'a>,
    heaps: &'a Heaps,
    heap: HeapRef,
    /// The range that is taken. While a loan is pending, that includes all of its pages.
    node: NodeId,
    site: Site,
    /// Whether the heap's stream may have work on the pages that it is lent.
    may_have_work: bool,
}

impl<'a> Search<'a> {
    /// A search that starts in `heap`, which is one of `heaps`.
    pub fn new(need: &'a Need<'a>, heaps: &'a Heaps, heap: HeapRef) -> Self {
        let site = Site { block: 0..0, pages: 0..0 };
        Self { need, heaps, heap, node: NodeId::NONE, site, may_have_work: false }
    }

    /// The heap that has served the request, and the range that is taken in it.
    pub fn found(self) -> (HeapRef, NodeId, Range<usize>) {
        (self.heap, self.node, self.site.block)
    }

    /// The best fit among the heap's free ranges.
    fn best_fit(&self, state: &mut HeapState, ceiling: usize) -> Option<(NodeId, Site)> {
        let last_start = ceiling.checked_sub(self.need.len).filter(|_| !state.index.is_full())?;
        let node = state.index.take_on(self.need.grid?, self.need.size, last_start)?;
        Some((node, Site { block: state.index.range(node), pages: 0..0 }))
    }

    /// Takes a range that has come free since step 1, or else one with pages that are on offer.
    fn choose(
        &self,
        state: &mut HeapState,
        offer: &mut Offer<'_>,
    ) -> Result<(NodeId, Site, Loan), Refusal> {
        if let Some((node, site)) = self.best_fit(state, offer.ceiling()) {
            return match offer.accept(&[]) {
                Ok(loan) => Ok((node, site, loan)),
                Err(refusal) => {
                    state.index.free(node);
                    Err(refusal)
                }
            };
        }
        if state.index.is_full() {
            return Err(Refusal::Addresses);
        }
        let site = offer.find_site(state.index.end(), |run| state.index.widen(run))?;
        let loan = offer.accept(std::slice::from_ref(&site.pages))?;
        state.last_thread = thread_id();
        Ok((state.index.adopt(site.pages.clone(), site.block.clone()), site, loan))
    }

    /// Frees what the block leaves of its new pages.
    fn keep_block(&self, state: &mut HeapState, node: NodeId) -> NodeId {
        state.queued += u64::from(self.may_have_work);
        state.index.keep(node, self.site.block.clone())
    }

    /// Serves the request from `host`, another heap of the pool. New pages have to be ready for any
    /// stream, since the host's own may be gone.
    fn take_as_guest(&mut self, host: HeapRef) -> bool {
        let need = Need { stream: None, asker: Some(host.ticket), ..*self.need };
        let (lender, mut guest) = (&self.heap.pool.lender, Search::new(&need, self.heaps, host));
        if !guest.take_own() && lender.lend_reclaimed_pages(&need, &mut guest).is_err() {
            return false;
        }
        let Search { heap: host, node, site, .. } = guest;
        let has_work = host.state.lock().has_unfinished_work();
        // Only a graph's own memory is ordered by an edge in that graph.
        let follow =
            if self.need.is_for_graph { Stream::follow } else { Stream::follow_outside_captures };
        if let (Some(own), Some(hosts), true) = (self.need.stream, &host.stream, has_work)
            && follow(own, hosts).is_err()
        {
            host.end_with(|_, state| state.index.free(node));
            return false;
        }
        (self.heap, self.node, self.site) = (host, node, site);
        true
    }
}

impl Taker for Search<'_> {
    fn live_bytes(&mut self) -> usize {
        if self.need.priority == Priority::BeyondLimit { 0 } else { self.need.len }
    }

    fn take_own(&mut self) -> bool {
        let (heap, lender) = (&self.heap, &self.heap.pool.lender);
        // Beyond a limit, the lender decides even about a free range.
        if lender.is_exceeded() {
            return false;
        }
        let mut state = heap.state.lock();
        let mut found = None;
        if !state.is_crowded() {
            found = self.best_fit(&mut state, lender.ceiling());
        }
        let should_settle = found.is_none() && !state.waiting.is_empty();
        drop(state);
        if should_settle {
            // If this fails or has to be left out, step 5 does it again.
            if let Some(visit) = heap.visit.try_lock() {
                let _ = heap.settle(&visit, false);
            }
            found = self.best_fit(&mut heap.state.lock(), lender.ceiling());
        }
        let Some(found) = found else { return false };
        (self.node, self.site) = found;
        true
    }

    fn book(&mut self, need: &Need<'_>, terms: Terms) -> Result<Loan, Refusal> {
        let state = &mut *self.heap.state.lock();
        let (mut chosen, mut has_work) = (None, false);
        let loan = self.heap.pool.lender.offer(need, terms, |offer| {
            let (node, site, loan) = self.choose(state, offer)?;
            has_work = need.stream.is_some() && offer.state.has_unfinished_work();
            chosen = Some((node, site));
            Ok(loan)
        })?;
        (self.node, self.site) = chosen.expect("a loan has its site");
        self.may_have_work = has_work;
        if !loan.is_pending() {
            self.node = self.keep_block(state, self.node);
        }
        Ok(loan)
    }

    fn finish(&mut self) {
        // The pages may have moved here from a cache that has evicted since the booking.
        let has_work = || self.heap.pool.lender.with(|state| state.has_unfinished_work());
        self.may_have_work |= self.need.stream.is_some() && has_work();
        self.node = self.keep_block(&mut self.heap.state.lock(), self.node);
    }

    fn cancel(&mut self, lender: &Lender, need: &Need<'_>, loan: &Loan) {
        let state = &mut *self.heap.state.lock();
        if self.site.pages.is_empty() {
            state.index.free(self.node);
        } else {
            let pages = state.index.keep(self.node, self.site.pages.clone());
            state.index.disown(pages);
        }
        lender.with(|lender| lender.cancel(need.pool, loan));
        self.heap.list(state);
    }

    fn take_elsewhere(&mut self) -> bool {
        let mut others = self.heaps.all();
        let keeps_apart = self.need.stream.is_some() && self.heap.pool.lender.has_pytorch_rules();
        others.retain(|heap| *heap != self.heap && !keeps_apart);
        others.into_iter().any(|host| self.take_as_guest(host))
    }
}
