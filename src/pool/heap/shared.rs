//! A heap and its lock, and how it counts its blocks.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::state::HeapState;
use crate::device::{Data, Stream};
use crate::lender::Ticket;
use crate::pool::serving::PoolState;
use crate::sync::{Guard, Lock, Rank};

pub struct Heap {
    pub state: Lock<HeapState>,
    /// Taken for work that unlocks `state` half-way: asking the driver about the waiting ranges,
    /// and giving back pages.
    pub(super) visit: Lock<()>,
    pub pool: Arc<PoolState>,
    /// The stream on which every free range is usable at once.
    pub stream: Option<Stream>,
    /// The device's `data`, and its position.
    pub data: Data,
    pub base: usize,
    pub ticket: Ticket,
    /// Whether the heap may keep its changes to itself for a while. See `counters.rs`.
    reports_late: bool,
}

impl Heap {
    /// A heap with one user. The lender keeps it until it [leaves](Self::leave).
    pub(super) fn register(pool: &Arc<PoolState>, stream: Option<&Stream>) -> Arc<Self> {
        let data = pool.lender.device().data();
        let heap = pool.lender.register(pool.id, |ticket| Self {
            state: Lock::new(Rank::Heap, HeapState::new()),
            visit: Lock::new(Rank::HeapVisit, ()),
            pool: pool.clone(),
            stream: stream.cloned(),
            data,
            base: data.position(),
            ticket,
            reports_late: pool.is_root(),
        });
        if heap.reports_late {
            pool.counters.heaps.lock().push(heap.clone());
        }
        heap
    }

    /// Counts a block of `len` bytes that may reach `end`, and unlocks.
    #[inline(always)]
    pub fn count_allocation(&self, mut state: Guard<'_, HeapState>, len: usize, end: usize) {
        let changes = &mut state.changes;
        changes.live_bytes += len as isize;
        changes.allocations += 1;
        changes.high_water = changes.high_water.max(end);
        if changes.live_bytes > 0 || !self.reports_late {
            self.report_a_rise(state);
        }
    }

    #[inline(never)]
    fn report_a_rise(&self, mut state: Guard<'_, HeapState>) {
        self.report(&mut state);
        drop(state);
        self.pool.note_peaks();
    }

    #[inline(always)]
    pub(super) fn count_free(&self, state: &mut HeapState, len: usize) {
        state.changes.live_bytes -= len as isize;
        state.changes.frees += 1;
        if !self.reports_late {
            self.report(state);
        }
    }

    #[inline(never)]
    pub(super) fn report(&self, state: &mut HeapState) {
        self.pool.add(std::mem::take(&mut state.changes));
    }

    /// Tells the lender that the heap may have empty pages, unless it knows. That may wake a
    /// waiter, so the caller is [quiet](crate::sync::Quiet) until it has unlocked.
    pub fn list(&self, state: &mut HeapState) {
        if !std::mem::replace(&mut state.has_told, true) {
            self.pool.lender.with(|lender| lender.list(self.ticket, self.pool.id));
        }
    }
}
