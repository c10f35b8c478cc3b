//! Returning a block to its heap.

#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use super::ranges::NodeId;
use super::reference::HeapRef;
use super::shared::Heap;
use super::state::Waiting;
use crate::device::{Fate, Streams};
use crate::lender::Fence;
use crate::pool::diagnostics::EntryId;
use crate::pool::graphs::Parking;
use crate::sync::{Mutex, defer};

/// What a block has if freeing it is more than giving its range back.
pub struct Extra {
    /// What the pool counts as live.
    pub len: usize,
    pub streams: Option<Streams>,
    pub entry: Option<EntryId>,
    pub(in crate::pool) parking: Weak<Parking>,
    /// Whether it is freed only after a wait for the whole device.
    pub parked: bool,
}

/// A dropped block that its heap has yet to take back.
pub struct Freed {
    pub heap: HeapRef,
    /// `NONE` if the block has no range.
    pub node: NodeId,
    pub extra: Box<Extra>,
}

/// A dropped block that is freed when this is dropped too. The mutex only makes it shareable.
struct Kept(Mutex<Option<Freed>>);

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
    /// Frees the block, unless graphs still use it.
    pub fn free(self) {
        let (pool, has_pytorch_rules) =
            (&self.heap.pool, self.heap.pool.lender.has_pytorch_rules());
        // PyTorch restores checkpoints of a graph's memory, and so has to know what is free there.
        let streams =
            self.extra.streams.as_ref().filter(|_| !(has_pytorch_rules && pool.has_graphs()));
        // What is dropped in a pool for graphs serves only those, so there it does not matter which.
        let knows_all_captures = has_pytorch_rules || pool.has_graphs();
        match streams.map_or(Fate::Free, |streams| streams.fate(knows_all_captures)) {
            Fate::Free => self.release(),
            Fate::Kept(graphs) => {
                let kept: Arc<dyn Send + Sync> = Arc::new(Kept::new(self));
                graphs.iter().for_each(|graph| graph.keep(&kept));
            }
            // Once the root pool is gone, nobody can get the range anyway.
            Fate::Unknown => {
                if self.extra.parking.upgrade().is_some_and(|it| it.keep_for_good(self)) {
                    let advice = "blocks that are dropped in a capture without `begin_capture` \
                                  stay live until their pool is dropped";
                    defer(move || tracing::warn!("{advice}"));
                }
            }
        }
    }

    fn release(mut self) {
        if std::mem::take(&mut self.extra.parked) {
            if let Some(parking) = self.extra.parking.upgrade() {
                parking.keep_until_idle(Box::new(Kept::new(self)));
            }
            return;
        }
        let Self { heap, node, mut extra } = self;
        if let Some(entry) = extra.entry {
            heap.pool.each_log(|log| log.close(entry));
        }
        // All work on a sleeping block has finished.
        let mut streams = extra.streams.take();
        streams.take_if(|_| heap.pool.sleep.is_set());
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

impl Kept {
    fn new(block: Freed) -> Self {
        let mut kept = Self(Mutex::default());
        *kept.0.get_mut() = Some(block);
        kept
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if let Some(block) = self.0.get_mut().take() {
            block.release();
        }
    }
}

/// Marks the end of the work on each of a block's streams but its heap's, and says whether that one
/// is among them.
fn fences(mut streams: Streams, heap: &Heap) -> (Vec<Fence>, bool) {
    let others = streams.take_others();
    let count = others.len() + 1;
    let foreign =
        others.iter().chain([&streams.own]).filter(|&it| Some(it) != heap.stream.as_ref());
    let fence = |stream| Fence::now(stream, !heap.pool.has_graphs());
    let fences: Vec<_> = foreign.cloned().map(fence).collect();
    let was_on_heaps = fences.len() < count;
    (fences, was_on_heaps)
}
