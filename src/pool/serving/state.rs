//! A pool's limit, figures and hook, and its link to its parent.
//!
//! Handles, heaps, blocks and KV caches all keep this alive, so it can outlive the `Pool`.

use std::backtrace::Backtrace;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::hooks::Hook;
use crate::align::Alignment;
use crate::device::SleepFlag;
use crate::lender::{Arrival, Lender, Need, PoolId, Refusal};
use crate::pool::diagnostics::{BlockLog, Changes, Counters, EntryId, PoolStats};
use crate::pool::graphs::Replays;
use crate::sync::{Lock, Rank, defer};

pub(crate) struct PoolState {
    pub lender: Arc<Lender>,
    pub id: PoolId,
    pub parent: Option<Arc<PoolState>>,
    /// Whether graphs replay on this pool's memory, or did.
    pub for_graphs: bool,
    /// Whether they still can, so that none of it may be asked back. That ends with the last
    /// `Pool`.
    pub(in crate::pool) has_graphs: AtomicBool,
    pub replays: Replays,
    pub sleep: SleepFlag,
    /// As the user gave it. `usize::MAX` if there is none.
    limit: AtomicUsize,
    /// The bytes of the pages that null blocks keep for good, in its KV caches and its descendants'.
    pub null_bytes: AtomicUsize,
    pub(in crate::pool) counters: Counters,
    pub(in crate::pool) log: Lock<BlockLog>,
    pub(in crate::pool) hook: Lock<Option<Hook>>,
}

impl PoolState {
    pub(in crate::pool) fn root(lender: Lender, limit: usize) -> Self {
        Self::new(Arc::new(lender), None, limit, false)
    }

    pub(in crate::pool) fn child(parent: &Arc<Self>, limit: usize, for_graphs: bool) -> Self {
        let (lender, for_graphs) = (parent.lender.clone(), for_graphs || parent.for_graphs);
        Self::new(lender, Some(parent.clone()), limit, for_graphs)
    }

    fn new(lender: Arc<Lender>, parent: Option<Arc<Self>>, limit: usize, for_graphs: bool) -> Self {
        let (id, sleep) = lender.open_pool(parent.as_ref().map(|parent| parent.id), limit);
        Self {
            has_graphs: AtomicBool::new(for_graphs && !lender.has_pytorch_rules()),
            lender,
            id,
            replays: Replays::default(),
            sleep,
            parent,
            for_graphs,
            limit: AtomicUsize::new(limit),
            null_bytes: AtomicUsize::new(0),
            counters: Counters::new(),
            log: Lock::new(Rank::BlockLog, BlockLog::default()),
            hook: Lock::new(Rank::Leaf, None),
        }
    }

    /// This pool and its ancestors.
    #[inline]
    pub fn lineage(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::successors(Some(self), |pool| pool.parent.as_deref())
    }

    /// What a graph knows the pool by.
    pub fn allocator(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether this is `other`, or one of its descendants.
    pub fn is_within(&self, other: &Self) -> bool {
        self.lineage().any(|pool| std::ptr::eq(pool, other))
    }

    pub fn is_root(&self) -> bool {
        self.parent.is_none()
    }

    pub fn has_graphs(&self) -> bool {
        self.has_graphs.load(Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn null_bytes(&self) -> usize {
        self.null_bytes.load(Acquire)
    }

    /// Records a limit that the lender has accepted.
    pub(in crate::pool) fn note_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        if self.lender.paging.is_beyond_reach(limit) {
            let (device, capacity) = (self.lender.device().id(), self.lender.device().capacity());
            let advice = "the limit cannot be reached: build the device with a larger capacity";
            defer(move || tracing::warn!(%device, limit, capacity, "{advice}"));
        }
    }

    /// The least of the limits of this pool and its ancestors.
    pub fn tightest_limit(&self) -> usize {
        self.lineage().map(Self::limit).fold(usize::MAX, usize::min)
    }

    /// An ordinary need of this pool. It is `Arrival::RUNNING`: no waiter holds it up.
    pub fn need(&self, len: usize) -> Need<'static> {
        Need { is_for_graph: self.for_graphs, ..Need::new(self.id, Arrival::RUNNING, len) }
    }

    /// The most that the live bytes can be.
    fn most_live(&self) -> usize {
        self.limit().min(self.lender.ceiling())
    }

    /// No more than the live bytes that have memory, and just those if none sleep.
    pub(in crate::pool) fn live_bytes_awake(&self) -> usize {
        let absent = self.lender.absent(self.id).unwrap_or(0);
        self.counters.stats().live_bytes().saturating_sub(absent)
    }

    /// Refuses at once what no pages that are asked back could make room for.
    pub fn check_limit(&self, len: usize) -> Result<(), Refusal> {
        let is_passed = |pool: &&Self| {
            let is_over = |live: usize| live.saturating_add(len) > pool.most_live();
            is_over(pool.counters.live_bytes_at_most()) && is_over(pool.live_bytes_awake())
        };
        let mut passed = self.lineage().filter(is_passed).map(|pool| pool.id);
        let Some(nearest) = passed.next() else { return Ok(()) };
        Err(Refusal::Limit { nearest, highest: passed.last().unwrap_or(nearest) })
    }

    /// The greatest length that [`check_limit`](Self::check_limit) lets through.
    pub fn room_for_live_bytes(&self) -> usize {
        if self.sleep.is_set() {
            return 0;
        }
        let room = |pool: &Self| pool.most_live().saturating_sub(pool.live_bytes_awake());
        self.lineage().map(room).fold(usize::MAX, usize::min)
    }

    pub(in crate::pool) fn stats(&self) -> PoolStats {
        let absent = self.lender.absent(self.id);
        let stats = self.counters.stats().with_sleeping(absent.unwrap_or(0));
        let (held, peak) = self.lender.held(self.id);
        let held = self.lender.paging.held_under(self.limit(), held);
        if self.is_root() || self.sleep.is_set() {
            return stats.with_held(held, peak);
        }
        // The KV blocks that a child pays for lie on the pages of an ancestor's cache.
        let held = held.max(stats.live_bytes().saturating_sub(stats.sleeping_bytes()));
        let live_peak = if absent.is_some() { held } else { stats.live_peak() };
        stats.with_held(held, peak.max(live_peak))
    }

    /// Adds to the figures. If the live bytes rose, [`note_peaks`](Self::note_peaks) has to follow.
    #[inline]
    pub(in crate::pool) fn add(&self, changes: Changes) {
        for pool in self.lineage() {
            pool.counters.add(changes);
        }
    }

    #[inline]
    pub(in crate::pool) fn note_peaks(&self) {
        for pool in self.lineage() {
            pool.counters.note_peak();
        }
    }

    /// Both, for memory that no heap counts.
    pub fn count(&self, changes: Changes) {
        self.add(changes);
        if changes.live_bytes > 0 {
            self.note_peaks();
        }
    }

    /// Enters a block in every log that wants it. `None` if none does.
    pub(in crate::pool) fn open_entry(
        &self,
        len: usize,
        alignment: Option<Alignment>,
        label: Option<&str>,
        backtrace: Option<Arc<Backtrace>>,
    ) -> Option<EntryId> {
        if label.is_none() && backtrace.is_none() && self.lender.detours.load(Relaxed) == 0 {
            return None;
        }
        let (id, label) = (EntryId::new(), label.map(Arc::from));
        self.each_log(|log| log.open(id, len, alignment, &label, &backtrace));
        Some(id)
    }

    pub fn each_log(&self, mut work: impl FnMut(&mut BlockLog)) {
        for pool in self.lineage() {
            work(&mut pool.log.lock());
        }
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        if !self.is_root() {
            self.lender.close_pool(self.id);
        }
    }
}
