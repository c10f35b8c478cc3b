//! A pool's limit, figures and hook, and its link to its parent.
//!
//! Handles, heaps, blocks and KV caches all keep the account alive, so it can outlive the `Pool`.

#![forbid(unsafe_code)]

use std::backtrace::Backtrace;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::heap_state::Tally;
use super::ledger::{EntryId, Ledger};
use super::lender::{Lender, PoolId};
use super::meter::Meter;
use super::stats::PoolStats;
use crate::align::Alignment;
use crate::error::Error;
use crate::sync::{Lock, emit};

pub(super) type Hook = Arc<dyn Fn(&Error) -> bool + Send + Sync>;

pub(crate) struct Account {
    pub lender: Arc<Lender>,
    pub id: PoolId,
    pub(super) parent: Option<Arc<Account>>,
    /// Whether graphs replay on this pool's memory, or did.
    pub for_graphs: bool,
    /// Whether they still can, so that none of it may be asked back. That ends with the last
    /// `Pool`.
    pub(super) has_graphs: AtomicBool,
    /// As the user gave it. `usize::MAX` if there is none.
    pub(super) limit: AtomicUsize,
    pub(super) meter: Meter,
    pub(super) ledger: Lock<Ledger>,
    pub(super) hook: Lock<Option<Hook>>,
}

impl Account {
    pub(super) fn root(lender: Lender, limit: usize) -> Self {
        let (lender, limit, (meter, ledger, hook)) = (lender.into(), limit.into(), <_>::default());
        Self {
            lender,
            id: PoolId::ROOT,
            parent: None,
            for_graphs: false,
            has_graphs: false.into(),
            limit,
            meter,
            ledger,
            hook,
        }
    }

    pub(super) fn child(parent: &Arc<Self>, limit: usize, for_graphs: bool) -> Self {
        let (lender, (meter, ledger, hook)) = (parent.lender.clone(), <_>::default());
        let (id, for_graphs) =
            (lender.open_pool(parent.id, limit), for_graphs || parent.for_graphs);
        let (parent, limit) = (Some(parent.clone()), limit.into());
        Self {
            lender,
            id,
            parent,
            for_graphs,
            has_graphs: for_graphs.into(),
            limit,
            meter,
            ledger,
            hook,
        }
    }

    /// This pool and its ancestors.
    #[inline]
    pub(super) fn lineage(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::successors(Some(self), |account| account.parent.as_deref())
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

    /// Records a limit that the lender has accepted.
    pub(super) fn note_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        let (device, capacity) = (self.lender.device().id(), self.lender.device().capacity());
        if self.lender.paged && capacity < limit && limit < usize::MAX {
            let advice = "the limit cannot be reached: build the device with a larger capacity";
            emit(move || tracing::warn!(%device, limit, capacity, "{advice}"));
        }
    }

    /// The least of the limits of this pool and its ancestors.
    pub fn tightest_limit(&self) -> usize {
        self.lineage().map(Self::limit).fold(usize::MAX, usize::min)
    }

    pub(super) fn stats(&self) -> PoolStats {
        let stats = self.meter.stats();
        let [held_bytes, held_peak] = self.lender.held(self.id);
        let held_bytes = if self.lender.paged { held_bytes } else { held_bytes.min(self.limit()) };
        PoolStats { held_bytes, held_peak, ..stats }
    }

    /// Adds to the figures. If the live bytes rose, [`note_peaks`](Self::note_peaks) has to follow.
    #[inline]
    pub(super) fn add(&self, tally: Tally) {
        self.lineage().for_each(|account| account.meter.add(tally));
    }

    #[inline]
    pub(super) fn note_peaks(&self) {
        self.lineage().for_each(|account| account.meter.note_peak());
    }

    /// Both, for memory that no heap counts.
    pub fn count(&self, tally: Tally) {
        self.add(tally);
        if tally.live_bytes > 0 {
            self.note_peaks();
        }
    }

    /// Enters a block in every ledger that wants it. `None` if none does.
    pub(super) fn open_entry(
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
        self.each_ledger(|ledger| ledger.open(id, len, alignment, &label, &backtrace));
        Some(id)
    }

    pub fn each_ledger(&self, mut work: impl FnMut(&mut Ledger)) {
        self.lineage().for_each(|account| work(&mut account.ledger.lock()));
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if !self.is_root() {
            self.lender.unreserve(self.id, 0);
            self.lender.close_pool(self.id);
        }
    }
}
