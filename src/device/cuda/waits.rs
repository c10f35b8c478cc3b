//! Keeps `cuCtxSynchronize` and graph captures apart.
//!
//! Returning pages waits for the whole context, and such a wait ruins any capture that is under way
//! in it. It is not enough to ask each stream first whether it is being captured, because another
//! thread can begin a capture right after the answer.
//!
//! So this crate *announces* a capture before it begins one. The announcement blocks until the waits
//! that are under way have ended, and later waits fail with `Capturing` until it is dropped.
//!
//! A stream of any GPU can join a capture by waiting for an event, so an announcement is for every
//! context of the process. Only under PyTorch's rules is it for one, since PyTorch's allocator counts
//! captures for each GPU.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use super::context::Context;
use super::gate::Gate;
use crate::error::Result;
use crate::sync::{Mutex, Rank};

/// The record of each context, by its handle.
static ALL: Mutex<Vec<(usize, Weak<Waits>)>> = Mutex::new(Rank::Leaf, Vec::new());
/// How many announcements have been dropped.
static ENDED: AtomicU64 = AtomicU64::new(0);
/// The announcements that are alive.
static ANNOUNCED: AtomicUsize = AtomicUsize::new(0);
/// Those of them that are for every context.
static EVERYWHERE: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug, Default)]
pub(super) struct Waits {
    pub gate: Gate,
    /// The announcements that are for this context alone.
    announced: AtomicUsize,
    /// Each wait has it for reading, so whoever gets it for writing has seen them all end.
    under_way: RwLock<()>,
    /// How many waits have begun, and the greatest number among those that have succeeded.
    begun: AtomicU64,
    succeeded: AtomicU64,
}

/// While this lives, whatever would wait for a whole context, or for the one that it has, fails with
/// `Capturing`.
#[derive(Debug)]
pub(crate) struct Announcement(Option<Arc<Waits>>);

pub(super) fn expect_capture() -> bool {
    ANNOUNCED.load(SeqCst) > 0
}

impl Waits {
    /// The one record of the context with this handle.
    pub fn of(context: usize) -> Arc<Self> {
        let mut all = ALL.lock();
        all.retain(|(_, waits)| waits.strong_count() > 0);
        let known = all.iter().filter(|(it, _)| *it == context).find_map(|(_, it)| it.upgrade());
        known.unwrap_or_else(|| {
            let new = Arc::default();
            all.push((context, Arc::downgrade(&new)));
            new
        })
    }

    fn all() -> Vec<Arc<Self>> {
        ALL.lock().iter().filter_map(|(_, waits)| waits.upgrade()).collect()
    }

    pub fn are_ruled_out(&self) -> bool {
        EVERYWHERE.load(SeqCst) > 0 || self.announced.load(SeqCst) > 0
    }

    /// Runs `wait`, which checks `are_ruled_out` before it waits.
    pub fn run(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let _under_way = self.under_way.read();
        let number = self.begun.fetch_add(1, SeqCst) + 1;
        wait().map(|()| _ = self.succeeded.fetch_max(number, SeqCst))
    }

    /// The number of the next wait, which will cover all the work queued so far.
    pub fn next(&self) -> u64 {
        self.begun.load(SeqCst) + 1
    }

    /// Whether the wait with this number, or a later one, has succeeded.
    pub fn has_ended(&self, number: u64) -> bool {
        self.succeeded.load(SeqCst) >= number
    }
}

impl Announcement {
    /// Returns once no wait is under way.
    pub fn new() -> Self {
        Self(None).begin()
    }

    /// The same for one context.
    pub(super) fn within(waits: &Arc<Waits>) -> Self {
        Self(Some(waits.clone())).begin()
    }

    fn begin(self) -> Self {
        ANNOUNCED.fetch_add(1, SeqCst);
        self.count().fetch_add(1, SeqCst);
        for waits in self.0.clone().map_or_else(Waits::all, |own| vec![own]) {
            drop(waits.under_way.write());
        }
        self
    }

    fn count(&self) -> &AtomicUsize {
        self.0.as_ref().map_or(&EVERYWHERE, |waits| &waits.announced)
    }

    /// Returns once the work is queued that any thread began before it could know of the capture.
    pub fn wait_for_passes(&self) {
        for waits in Waits::all() {
            drop(waits.gate.close());
        }
    }

    /// How many have ended, or `None` while there is one. If this gives the same number twice, there
    /// was none in between.
    pub fn lull() -> Option<u64> {
        (!expect_capture()).then(|| ENDED.load(SeqCst))
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        ENDED.fetch_add(1, SeqCst);
        self.count().fetch_sub(1, SeqCst);
        if ANNOUNCED.fetch_sub(1, SeqCst) == 1 {
            Context::free_all_retired();
        }
    }
}
