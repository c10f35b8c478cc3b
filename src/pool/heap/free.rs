//! Returning a block to its heap.

#![forbid(unsafe_code)]

use std::sync::Weak;

use super::ranges::NodeId;
use super::reference::HeapRef;
use super::shared::Heap;
use super::state::Waiting;
use crate::device::Streams;
use crate::lender::Fence;
use crate::pool::diagnostics::EntryId;
use crate::sync::Lock;

/// What a block has if freeing it is more than giving its range back.
pub struct Extra {
    /// What the pool counts as live.
    pub len: usize,
    pub streams: Option<Streams>,
    pub entry: Option<EntryId>,
    /// Where the block is kept if it is dropped while a graph that uses it is being captured.
    pub parking: Weak<Lock<Vec<Freed>>>,
    /// Whether it is kept there in any case.
    pub parked: bool,
}

/// A dropped block that its heap has yet to take back.
pub struct Freed {
    pub heap: HeapRef,
    /// `NONE` if the block has no range.
    pub node: NodeId,
    pub extra: Box<Extra>,
}

impl HeapRef {
    /// Frees a block that has nothing but its range, which is `padding` longer than it.
    #[inline]
    pub fn free_plain(self, node: NodeId, padding: u32) {
        self.end_with(|heap, state| {
            let len = state.index.size(node) - padding as usize;
            state.index.free_lazily(node);
            heap.count_free(state, len);
        });
    }
}

impl Freed {
    /// Whether any of its streams is being captured into a graph.
    pub fn is_being_captured(&mut self) -> bool {
        self.extra.streams.as_mut().is_some_and(|Streams { own, others }| {
            others.get_mut().iter().chain([&*own]).any(|stream| stream.raw().is_capturing())
        })
    }

    /// Frees the block, or parks it if a graph that is being captured uses it.
    pub fn free(mut self) {
        let pool = &self.heap.pool;
        let may_park = !pool.has_graphs() && !pool.announced.rules_out_captures();
        let is_captured = may_park && self.is_being_captured();
        if std::mem::take(&mut self.extra.parked) || is_captured {
            // Once the root pool is gone, nobody can get the range anyway.
            if let Some(parking) = self.extra.parking.upgrade() {
                parking.lock().push(self);
            }
            return;
        }

        let Self { heap, node, mut extra } = self;
        if let Some(entry) = extra.entry {
            heap.pool.each_log(|log| log.close(entry));
        }
        let streams = extra.streams.take();
        let (mut fences, was_on_heaps) = streams.map(|it| fences(it, &heap)).unwrap_or_default();
        heap.end_with(|heap, state| {
            heap.count_free(state, extra.len);
            if node == NodeId::NONE {
                return;
            }
            heap.pool.lender.poison(state.index.range(node), extra.len, 0);
            state.queued += u64::from(was_on_heaps);
            if heap.pool.has_graphs() {
                heap.note_capture_point(state);
            }
            if fences.is_empty() {
                state.index.free(node);
            } else {
                state.waiting.push(Waiting { node, fences: std::mem::take(&mut fences) });
            }
        });
    }
}

/// Marks the end of the work on each of a block's streams but its heap's, and says whether that one
/// is among them.
fn fences(Streams { own, others }: Streams, heap: &Heap) -> (Vec<Fence>, bool) {
    let others = others.into_inner();
    let count = others.len() + 1;
    let foreign = others.into_iter().chain([own]).filter(|it| Some(it) != heap.stream.as_ref());
    let fences: Vec<_> = foreign.map(Fence::now).collect();
    let was_on_heaps = fences.len() < count;
    (fences, was_on_heaps)
}
