//! What the clones of one [`Pool`](super::Pool) share. It ends with the last of them; the
//! [`PoolState`] lives on for as long as a block does.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::device::LentDevice;
use super::diagnostics::{EntryId, Report, Sighting};
use super::graphs::Parking;
use super::heap::{Extra, Heaps};
use super::idle::Timer;
use super::raw::RawTable;
use super::serving::PoolState;
use crate::align::Alignment;
use crate::device::{Source, Stream, Streams, poison};
use crate::sync::{Lock, Rank, defer};

pub(super) struct Core {
    pub alignment: Alignment,
    /// The device's own.
    pub stream: Option<Stream>,
    pub tracking: bool,
    /// See [`poison::gap`].
    pub gap: usize,
    pub heaps: Heaps,
    pub state: Arc<PoolState>,
    pub device: LentDevice,
    /// What the graphs that the user launches use besides this pool's own memory.
    pub kept: Lock<Vec<Box<dyn Send>>>,
    pub family: Arc<Family>,
    /// A child keeps its parent's hook and reservation.
    pub parent: Option<Arc<Core>>,
}

/// What a pool and its descendants share, until the last of their handles is dropped.
pub(super) struct Family {
    pub timer: Option<Timer>,
    /// The blocks that were turned into raw pointers.
    pub raw: RawTable,
    pub parking: Arc<Parking>,
}

impl Core {
    pub fn new(
        state: Arc<PoolState>,
        family: Arc<Family>,
        parent: Option<Arc<Self>>,
        tracking: bool,
    ) -> Self {
        let device = state.lender.device();
        Self {
            alignment: device.alignment(),
            stream: device.stream().cloned(),
            tracking,
            gap: poison::gap(device, state.tightest_limit() < usize::MAX),
            heaps: Heaps::new(),
            device: LentDevice(state.clone()),
            kept: Lock::new(Rank::Captured, Vec::new()),
            state,
            family,
            parent,
        }
    }

    #[inline(always)]
    pub fn follow_fork(&self) {
        if let Some(timer) = &self.family.timer {
            timer.follow_fork();
        }
    }

    /// What a block of `len` bytes needs besides its range.
    pub fn extra(&self, len: usize, stream: Option<&Stream>, entry: Option<EntryId>) -> Extra {
        let parking = stream.map_or_else(Weak::new, |_| Arc::downgrade(&self.family.parking));
        let streams = stream.map(|stream| {
            let source = Source::now(self.state.allocator());
            let streams =
                Streams::from_source(stream, source).sleeping_with(Some(&self.state.sleep));
            streams.before(self.state.replays.streams.get())
        });
        Extra { len, streams, entry, parking, parked: false }
    }

    pub fn report(&self) -> Report {
        let stats = self.state.counters.stats();
        let mut groups = self.state.log.lock().live(stats.live_blocks(), stats.live_bytes());
        if let (blocks @ 1.., bytes) = self.state.lender.cached(self.state.id) {
            let label = Some("kv cache, idle prefixes".into());
            groups.push(Sighting { label, backtrace: None, blocks, bytes });
        }
        Report::new(groups)
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let PoolState { lender, id, hook, log, counters, has_graphs, .. } = &*self.state;
        if has_graphs.swap(false, Relaxed) {
            self.heaps.list_all();
        }
        // Blocks that the hook owns are no leak.
        let hook = hook.lock().take();
        drop(hook);
        let recording = log.lock().recording.take();
        lender.detours.fetch_sub(usize::from(recording.is_some()), Relaxed);
        if self.parent.is_some() {
            lender.with(|state| state.unreserve(*id, 0));
        } else if counters.stats().live_blocks() > 0 && tracing::enabled!(tracing::Level::WARN) {
            let (device, report) = (lender.device().id(), self.report());
            defer(move || tracing::warn!(%device, %report, "pool dropped with live blocks"));
        }
    }
}

impl Family {
    pub fn new(timer: Option<Timer>) -> Self {
        Self { timer, raw: RawTable::default(), parking: Arc::new(Parking::new()) }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.raw.leak();
    }
}
