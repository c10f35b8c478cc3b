//! Bounds on cached contents that no limit sets: a share of the device, and what the system has left.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::Device;
use crate::lender::need::{Need, Priority};
use crate::lender::shared::Lender;
use crate::lender::state::{PoolId, State, Urge};
use crate::sync::ForkDelay;

/// Cached contents leave one part in so many of the device's memory free. That is for what grows
/// between two looks, in the pool or outside it.
const MARGIN: usize = 16;
const MAX_MARGIN: usize = 512 << 20;
/// The system is asked again once a quarter of that margin has been requested, or this much.
const BETWEEN_LOOKS: usize = 64 << 20;
/// Caches without a limit keep to one part in so many of the device's memory.
const UNLIMITED_SHARE: usize = 4;

#[derive(Default)]
pub(in crate::lender) struct Memory {
    /// The device's total memory, or 0 until it is first needed. Asking takes a while.
    total: AtomicUsize,
    /// The bytes that have been requested since the system was last asked.
    requested: AtomicUsize,
    /// The bytes that are cached under no limit.
    unlimited: AtomicUsize,
}

/// All the memory that the process may use on `device`.
pub(crate) fn memory_of(device: &dyn Device) -> usize {
    device.total_memory().unwrap_or(usize::MAX).min(device.capacity())
}

impl Lender {
    /// As [`memory_of`], when it was first asked.
    pub fn device_memory(&self) -> usize {
        self.total_memory().min(self.device().capacity())
    }

    fn total_memory(&self) -> usize {
        let (total, device) = (&self.memory.total, self.device());
        if total.load(Relaxed) == 0 {
            total.store(device.total_memory().unwrap_or(device.capacity()), Relaxed);
        }
        total.load(Relaxed)
    }

    /// The blocks and the bytes that are only cached within `pool`.
    pub fn cached(&self, pool: PoolId) -> (usize, usize) {
        let _no_fork = ForkDelay::new();
        let borrowers = self.with(|state| state.borrowers.within(pool, &state.budget));
        let each = borrowers.iter().map(|borrower| borrower.cached());
        each.fold((0, 0), |sum, (blocks, bytes)| (sum.0 + blocks, sum.1 + bytes))
    }

    /// Counts so many more bytes as cached under no limit, or fewer.
    pub fn count_unlimited(&self, bytes: isize) {
        self.memory.unlimited.fetch_add(bytes as usize, Relaxed);
    }

    /// By how much those are more than their share.
    pub fn unlimited_excess(&self) -> usize {
        match self.memory.unlimited.load(Relaxed) {
            0 => 0,
            bytes => bytes.saturating_sub(self.device_memory() / UNLIMITED_SHARE),
        }
    }

    /// Works that excess off with other caches' contents from before `time`, and releases their pages.
    pub fn evict_unlimited(&self, need: &Need<'_>, time: u64) {
        let (_no_fork, no_limit) = (ForkDelay::new(), self.paging.budget_for(usize::MAX));
        let oldest = |state: &mut State| {
            let State { budget, borrowers, .. } = &*state;
            let is_unlimited =
                |pool| budget.lineage(pool).all(|it| budget.of(it).limit == no_limit);
            let mut older = borrowers.caches(PoolId::ROOT).take_while(|&(age, _)| age < time);
            let (_, ticket) = older.find(|&(_, ticket)| {
                Some(ticket) != need.asker && is_unlimited(borrowers.pool_of(ticket))
            })?;
            Some((borrowers.get(ticket), state.budget.of(PoolId::ROOT).lent))
        };
        while let excess @ 1.. = self.unlimited_excess()
            && let Some((cache, lent)) = self.with(oldest)
            && cache.evict(excess, need.priority != Priority::Spill)
        {
            let freed = |state: &State| lent.saturating_sub(state.budget.of(PoolId::ROOT).lent);
            // If the driver fails, the pages stay free.
            let _ = self.release_down_to(self.with(|it| it.held.saturating_sub(freed(it))));
        }
    }

    /// Before `need` may get new pages: if the system is short of memory, gives it free and cached
    /// pages. It would not refuse the new ones, but kill the process when they are written.
    pub fn stay_within_memory(&self, need: &Need<'_>) {
        let size = need.size.min(self.ceiling());
        let requested = self.memory.requested.fetch_add(size, Relaxed) + size;
        if !self.paging.can_release()
            || self.with(|state| state.borrowers.caches(PoolId::ROOT).next().is_none())
        {
            return;
        }
        let margin = (self.total_memory() / MARGIN).min(MAX_MARGIN);
        if requested < BETWEEN_LOOKS.min(margin / 4) {
            return;
        }
        self.memory.requested.store(0, Relaxed);
        // At its limit the pool takes no more from the system.
        let (held, room) = self.with(|state| (state.held, state.room_to_commit()));
        let wanted = size.min(room) + margin;
        let lacking =
            self.device().free_memory(wanted).map_or(0, |free| wanted.saturating_sub(free));
        if lacking == 0 {
            return;
        }
        let (_no_fork, most) = (ForkDelay::new(), held.saturating_sub(lacking));
        let excess = || self.with(|it| it.budget.of(PoolId::ROOT).lent.saturating_sub(most));
        // If the driver fails, the request will find that out for itself.
        let _ = self.collect_empty_pages(Urge::Look);
        while let bytes @ 1.. = excess()
            && self.evict_older(PoolId::ROOT, bytes, None, need) == Some(true)
        {}
        let _ = self.release_down_to(most);
    }
}
