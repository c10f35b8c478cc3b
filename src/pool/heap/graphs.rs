//! Reuse in a pool for graphs, between the streams of a capture.
//!
//! Inside a capture the driver answers no event, but the graph's edges say the same: memory that
//! was freed on one stream can serve another once that one has passed the point of the free.
//!
//! ```text
//! main   ──┬── alloc b ─────┬── alloc c      b cannot have a's memory, for they may run at once.
//! side     └── free a ──────┘                c can: main has waited for side.
//! ```
//!
//! Whole pages then move from heap to heap. They never leave the pool. Under PyTorch's rules none of
//! this happens, since there a stream may use a block without saying so.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::ranges::{Index, NodeId};
use super::reference::HeapRef;
use super::set::Heaps;
use super::shared::Heap;
use super::state::HeapState;
use crate::device::CapturePoint;
use crate::error::Result;
use crate::lender::{Grid, Need};
use crate::sync::Quiet;

impl Heap {
    /// If the heap's stream is being captured, finds it room for `need` within the pool: among its
    /// ranges that wait for other streams, or else in the free pages of the pool's other `heaps`.
    pub fn gather(&self, heaps: &Heaps, need: &Need<'_>) -> Result<()> {
        let Some(stream) = self.stream.as_ref().map(|stream| stream.raw()) else { return Ok(()) };
        let Some(now) = stream.capture_point() else { return Ok(()) };
        let is_current = |point: &CapturePoint| point.capture == now.capture;
        let (lender, all, _quiet) = (&self.pool.lender, heaps.all(), Quiet::new());
        let _moving = heaps.moving.lock();

        // Graphs that share a pool are replayed one at a time, so another's points are all past.
        let may_share = !lender.has_pytorch_rules();
        let is_past = |it: &CapturePoint| !is_current(it) || (may_share && stream.has_passed(it));
        let mut state = self.state.lock();
        for range in &mut state.waiting {
            range.fences.retain(|fence| !fence.point.as_ref().is_some_and(is_past));
        }
        self.note_capture_point(&mut state);
        drop(state);
        self.settle(&self.visit.lock(), false)?;
        if !may_share || self.has_room_for(need) {
            return Ok(());
        }

        let Some(size) = lender.page().round_up(need.size) else { return Ok(()) };
        for other in self.others(&all) {
            // Its stream may have work outside any graph. That can be waited for, unless the stream
            // is being captured too.
            let is_in_capture = other.state.lock().freed_until.as_ref().is_some_and(is_current);
            if !is_in_capture && other.finish_work().is_err() {
                continue;
            }
            let mut state = other.state.lock();
            let is_ready = match state.freed_until.as_ref().filter(|point| is_current(point)) {
                Some(point) => stream.has_passed(point),
                None => !state.has_unfinished_work(),
            };
            let grid = Grid::aligned(0, lender.page());
            if is_ready && let Some(node) = state.index.take_on(grid, size, usize::MAX) {
                let pages = give_up(&mut state.index, node);
                drop(state);
                self.receive(pages);
                break;
            }
        }
        Ok(())
    }

    /// Takes exactly `range`, if it is free anywhere in the pool. This may wait for its streams.
    pub fn take_at(&self, heaps: &Heaps, range: Range<usize>) -> Result<Option<NodeId>> {
        if let Some(node) = self.state.lock().index.take_at(range.clone()) {
            return Ok(Some(node));
        }
        let (page, all, _quiet) = (self.pool.lender.page(), heaps.all(), Quiet::new());
        let _moving = heaps.moving.lock();
        for heap in &all {
            heap.settle(&heap.visit.lock(), true)?;
        }
        let wanted = page.outward(range.clone());
        for other in self.others(&all) {
            other.finish_work()?;
            let mut state = other.state.lock();
            if state.has_unfinished_work() {
                continue;
            }
            let free = state.index.free_ranges(page.get()).map(|free| page.inward(free));
            let parts = free.map(|free| free.start.max(wanted.start)..free.end.min(wanted.end));
            let parts: Vec<_> = parts.filter(|it| !it.is_empty()).collect();
            let index = &mut state.index;
            let take = |part| index.take_at(part).map(|node| give_up(index, node));
            let moved: Vec<_> = parts.into_iter().filter_map(take).collect();
            drop(state);
            moved.into_iter().for_each(|pages| self.receive(pages));
        }
        Ok(self.state.lock().index.take_at(range))
    }

    /// Notes that memory has come free behind all that the heap's stream has captured so far. The
    /// driver is asked under the lock, so that an earlier point cannot replace a later one.
    pub(super) fn note_capture_point(&self, state: &mut HeapState) {
        if let Some(now) = self.stream.as_ref().and_then(|stream| stream.raw().capture_point()) {
            state.freed_until = Some(now);
        }
    }

    fn others<'a>(&self, heaps: &'a [HeapRef]) -> impl Iterator<Item = &'a HeapRef> {
        heaps.iter().filter(move |heap| !std::ptr::eq(&***heap, self))
    }

    fn has_room_for(&self, need: &Need<'_>) -> bool {
        let index = &mut self.state.lock().index;
        let Some(node) = need.grid.and_then(|grid| index.take_on(grid, need.size, usize::MAX))
        else {
            return false;
        };
        index.free(node);
        true
    }

    /// Adds another heap's pages as free ones.
    fn receive(&self, pages: Range<usize>) {
        let mut state = self.state.lock();
        let node = state.index.adopt(pages.clone(), pages);
        state.index.free(node);
    }
}

/// Takes a range out of its heap, and gives its addresses.
fn give_up(index: &mut Index, node: NodeId) -> Range<usize> {
    let pages = index.range(node);
    index.disown(node);
    pages
}
