//! The slow path of a heap: finding a range with the lender's help.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::shell::Heap;
use crate::device::Stream;
use crate::pool::fence::order_after;
use crate::pool::lender::{Ask, Need, Offer, Refusal, Site, Taker};
use crate::pool::ranges::NodeId;
use crate::sync::thread_id;

/// A request for a range.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub need: Need,
    pub stream: Option<&'a Stream>,
    /// Whether to pass the limit if there is no other way.
    pub exceed: bool,
}

/// A range that is being found. It stays taken, with all its new pages, until they are committed.
struct Search<'a> {
    heap: &'a Heap,
    need: Need,
    /// Whether the pages are to be ready for the heap's stream only.
    is_on_stream: bool,
    found: Option<(NodeId, Site)>,
}

impl Taker for Search<'_> {
    fn choose(&mut self, offer: &mut Offer<'_>) {
        let (need, state) = (self.need, &mut *self.heap.state.lock());
        let index = &mut state.index;
        if offer.allows_reuse()
            && let Some(last_start) = offer.space().ceiling.checked_sub(need.len)
            && let Some(node) = index.take_on(need.grid, need.size, last_start)
        {
            self.found = Some((node, Site { block: index.range(node), pages: 0..0 }));
            offer.accept(&[]);
            return;
        }
        let (space, widen) = (offer.space(), |run: Range<usize>| index.widen(run));
        let site = space.find(need, index.end(), widen);
        let site = site.or_else(|| offer.is_last_chance().then(|| space.search(need, widen))?);
        if let Some(site) = site.filter(|site| offer.accept(std::slice::from_ref(&site.pages))) {
            self.found = Some((index.adopt(site.pages.clone(), site.block.clone()), site));
            state.queued += u64::from(self.is_on_stream && offer.has_unfinished_work());
            state.last_thread = thread_id();
        }
    }

    fn undo(&mut self) {
        let index = &mut self.heap.state.lock().index;
        match self.found.take() {
            Some((node, site)) if site.pages.is_empty() => index.free(node),
            Some((node, site)) => {
                let pages = index.keep(node, site.pages);
                index.disown(pages);
            }
            None => {}
        }
    }
}

impl Heap {
    /// One attempt to take a range, with whatever pages it needs.
    pub fn serve(&self, Order { need, exceed, .. }: Order<'_>) -> Result<NodeId, Refusal> {
        let ask =
            Ask { stream: self.stream.as_ref(), exceed, ..Ask::new(self.account.id, need.size) };
        self.take(need, ask)
    }

    /// The same for a request that its own heap has refused, so that nothing is left to evict. New
    /// pages have to be ready for any stream, since the heap's own may be gone.
    pub fn serve_guest(&self, Order { need, stream, .. }: Order<'_>) -> Option<NodeId> {
        let ask = Ask { older_than: Some(0), ..Ask::new(self.account.id, need.size) };
        let node = self.take(need, ask).ok()?;
        if let (Some(guest), Some(own)) = (stream, &self.stream)
            && self.state.lock().has_unfinished_work()
        {
            order_after(guest, own).inspect_err(|_| self.state.lock().index.free(node)).ok()?;
        }
        Some(node)
    }

    fn take(&self, need: Need, ask: Ask<'_>) -> Result<NodeId, Refusal> {
        let (lender, mut state) = (&self.account.lender, self.state.lock());
        let is_waiting = !state.waiting.is_empty();
        let is_crowded = state.waiting.len() >= state.crowded_at;
        if state.index.is_full() {
            return Err(Refusal::Addresses);
        }
        let last_start = lender.ceiling().checked_sub(need.len).ok_or(Refusal::Addresses)?;
        let may_reuse = !is_crowded && !lender.is_exceeded.load(Relaxed);
        let own = may_reuse.then(|| state.index.take_on(need.grid, need.size, last_start));
        drop(state);

        if let Some(node) = own.flatten() {
            return Ok(node);
        }

        let ask = Ask { asker: Some(self), ..ask };
        let mut search =
            Search { heap: self, need, is_on_stream: ask.stream.is_some(), found: None };
        if is_waiting || !lender.lend_warm(ask, &mut search) {
            let turn = lender.turn()?;
            self.settle(false)?;
            turn.lend(ask, &mut search)?;
        }
        let (node, site) = search.found.ok_or(Refusal::Addresses)?;
        Ok(self.state.lock().index.keep(node, site.block))
    }
}
