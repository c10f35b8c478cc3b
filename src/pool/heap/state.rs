//! What a heap keeps under its lock. Nothing here calls the device.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::ranges::{Index, NodeId};
use crate::device::CapturePoint;
use crate::lender::Fence;
use crate::pool::diagnostics::Changes;
use crate::sync::thread_id;

/// A heap that other threads have asked for its pages this often within this long is as busy as
/// they are. It keeps its pages for the rest of that time, and they grow instead.
const SHARING: (u32, Duration) = (8, Duration::from_millis(10));
/// Waiting ranges are looked at when their number reaches this, or twice what was left last time.
const FEW_WAITING: usize = 16;

pub struct HeapState {
    pub index: Index,
    /// What the pool's counters have not heard of yet.
    pub changes: Changes,
    /// The number of its [`HeapRef`](super::HeapRef)s.
    pub users: usize,
    /// Whether it has listed itself with the lender since it last gave back its empty pages.
    pub has_told: bool,
    /// Whether it has given back all of its pages, for good.
    pub has_left: bool,
    /// Ranges that were freed after other streams than the heap's had used them.
    pub waiting: Vec<Waiting>,
    crowded_at: usize,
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

/// A range that stays taken until the device has passed every fence.
pub struct Waiting {
    pub node: NodeId,
    pub fences: Vec<Fence>,
}

impl HeapState {
    pub fn new() -> Self {
        Self {
            index: Index::new(),
            changes: Changes::default(),
            users: 1,
            has_told: false,
            has_left: false,
            waiting: Vec::new(),
            crowded_at: FEW_WAITING,
            queued: 0,
            finished: 0,
            freed_until: None,
            resident: 0,
            last_thread: thread_id(),
            asked: (None, 0),
        }
    }

    /// Whether so many ranges wait that a request should first look which are free by now.
    pub fn is_crowded(&self) -> bool {
        self.waiting.len() >= self.crowded_at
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
