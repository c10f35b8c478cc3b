//! What a heap keeps under its lock. Nothing here calls the device.

#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fence::Fence;
use super::ranges::{Index, NodeId};
use crate::device::CapturePoint;
use crate::sync::thread_id;

/// A heap that other threads have asked for its pages this often within this long is as busy as
/// they are. It keeps its pages for the rest of that time, and they grow instead.
const SHARING: (u32, Duration) = (8, Duration::from_millis(10));
/// Waiting ranges are looked at when their number reaches this, or twice what was left last time.
const FEW_WAITING: usize = 16;

pub(super) struct HeapState {
    pub index: Index,
    pub tally: Tally,
    /// The blocks that have no `Arc` of the heap, and the one that stands in while there are any.
    pub plain_blocks: usize,
    pub itself: Option<Arc<dyn Any + Send + Sync>>,
    /// Ranges that were freed after other streams than the heap's had used them.
    pub waiting: Vec<Waiting>,
    pub crowded_at: usize,
    /// Counts the times that memory came free behind work on the heap's stream, and how many of
    /// those that stream is known to have finished.
    pub queued: u64,
    pub finished: u64,
    /// In a pool for graphs: the last point of a capture at which memory came free.
    pub freed_until: Option<CapturePoint>,
    /// The thread that stays when threads meet at this heap, or 0.
    pub resident: usize,
    /// The thread that last needed pages.
    pub last_thread: usize,
    asked: (Option<Instant>, u32),
}

/// Changes to a pool's figures.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub live_bytes: isize,
    pub allocations: u64,
    pub frees: u64,
    pub high_water: usize,
}

/// A range that stays taken until the device has passed every fence.
pub(super) struct Waiting {
    pub node: NodeId,
    pub fences: Vec<Fence>,
}

impl HeapState {
    pub fn new() -> Self {
        let (tally, waiting, queued, finished, freed_until, resident, asked) = Default::default();
        let (index, crowded_at, last_thread) = (Index::new(), FEW_WAITING, thread_id());
        Self {
            index,
            tally,
            plain_blocks: 0,
            itself: None,
            waiting,
            crowded_at,
            queued,
            finished,
            freed_until,
            resident,
            last_thread,
            asked,
        }
    }

    /// Whether work on the heap's stream may still use its free ranges.
    pub fn has_unfinished_work(&self) -> bool {
        self.queued > self.finished
    }

    /// Puts back the ranges that have to wait longer.
    pub fn keep_waiting(&mut self, mut waiting: Vec<Waiting>) {
        self.waiting.append(&mut waiting);
        self.crowded_at = FEW_WAITING.max(2 * self.waiting.len());
    }

    /// Whether to give free pages to `thread`, which could grow instead.
    pub fn agrees_to_share(&mut self, thread: usize) -> bool {
        if thread == self.last_thread {
            return true;
        }
        let (since, times) = &mut self.asked;
        if since.is_none_or(|since| since.elapsed() > SHARING.1) {
            (*since, *times) = (Some(Instant::now()), 0);
        }
        *times = times.saturating_add(1);
        *times <= SHARING.0
    }
}
