//! What the clones of one [`Pool`](super::Pool) share. It ends with the last of them; the
//! [`Account`] lives on for as long as a block does.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::account::Account;
use super::heap::{Freed, Heaps};
use super::idle::Timer;
use super::issued::Issued;
use super::lent::LentDevice;
use super::report::Report;
use crate::align::Alignment;
use crate::device::{Stream, poison};
use crate::sync::{Lock, Queue};

pub(super) struct Core {
    pub alignment: Alignment,
    /// The device's own.
    pub stream: Option<Stream>,
    pub tracking: bool,
    /// See [`poison::gap`].
    pub gap: usize,
    pub heaps: Heaps,
    pub account: Arc<Account>,
    pub device: LentDevice,
    /// The children that wait for a reservation.
    pub waiting: Queue,
    /// What the graphs of this pool use besides its own memory.
    pub kept: Lock<Vec<Box<dyn Send>>>,
    pub family: Arc<Family>,
    /// A child keeps its parent's hook and reservation.
    pub parent: Option<Arc<Core>>,
}

/// What a pool and its descendants share, until the last of their handles is dropped.
#[derive(Default)]
pub(super) struct Family {
    pub timer: Option<Timer>,
    /// The blocks that were turned into raw pointers.
    pub raw: Issued,
    /// The blocks that were dropped while a graph that uses them was being captured.
    pub parking: Arc<Lock<Vec<Freed>>>,
}

impl Core {
    pub fn new(
        account: Account,
        family: Arc<Family>,
        parent: Option<Arc<Self>>,
        tracking: bool,
    ) -> Self {
        let account = Arc::new(account);
        let device = account.lender.device();
        Self {
            alignment: device.alignment(),
            stream: device.stream().cloned(),
            tracking,
            gap: poison::gap(device, account.tightest_limit() < usize::MAX),
            heaps: Heaps::default(),
            device: LentDevice(account.clone()),
            waiting: Queue::default(),
            kept: Lock::default(),
            account,
            family,
            parent,
        }
    }

    /// The size of the range for a block that may take the fast path. An empty one may not, nor any
    /// while blocks need more than a range: with tracking, in a recording, under AddressSanitizer.
    #[inline(always)]
    pub fn fast_size(&self, len: usize) -> Option<usize> {
        self.follow_fork();
        let is_open = !self.tracking && self.account.lender.detours.load(Relaxed) == 0;
        self.alignment.round_up(len).filter(|_| len > 0 && is_open && !poison::ENABLED)
    }

    #[inline(always)]
    pub fn follow_fork(&self) {
        self.family.timer.iter().for_each(Timer::follow_fork);
    }

    pub fn report(&self) -> Report {
        let stats = self.account.meter.stats();
        let groups = self.account.ledger.lock().live(stats.live_blocks, stats.live_bytes);
        Report::new(groups)
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let Account { lender, id, hook, ledger, meter, .. } = &*self.account;
        self.account.has_graphs.store(false, Relaxed);
        // Blocks that the hook owns are no leak.
        let hook = hook.lock().take();
        drop(hook);
        let recording = ledger.lock().recording.take();
        lender.detours.fetch_sub(usize::from(recording.is_some()), Relaxed);
        if self.parent.is_some() {
            lender.unreserve(*id, 0);
        } else if meter.stats().live_blocks > 0 {
            let device = lender.device().id();
            tracing::warn!(%device, report = %self.report(), "pool dropped with live blocks");
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.raw.leak();
    }
}
