//! A pool's count of its blocks, which includes those of its descendants.
//!
//! One shared counter would be written by every thread at every allocation. So each heap of a root pool
//! keeps a [`Tally`]: the change in its live bytes since it last reported to the meter.
//!
//! Say a heap frees 4 MiB and then allocates 3 MiB. Its tally goes to -4 and then -1, and the meter is
//! not touched. Only an allocation that takes the tally above 0 is reported. The meter can thus be too
//! high but never too low, so it misses no peak. When it shows a new one, or somebody asks for the
//! figures, all the tallies are collected first, which makes it exact.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use smallvec::SmallVec;

use super::heap_state::{HeapState, Tally};
use super::stats::PoolStats;
use crate::sync::Lock;

#[derive(Default)]
pub(super) struct Meter {
    live_bytes: AtomicUsize,
    live_peak: AtomicUsize,
    high_water: AtomicUsize,
    allocations: AtomicU64,
    frees: AtomicU64,
    pub failures: AtomicU64,
    /// The heaps that report late.
    pub heaps: Lock<Vec<Arc<Lock<HeapState>>>>,
}

impl Meter {
    #[inline]
    pub fn add(&self, tally: Tally) {
        self.live_bytes.fetch_add(tally.live_bytes as usize, Relaxed);
        if tally.allocations > 0 {
            self.allocations.fetch_add(tally.allocations, Relaxed);
        }
        if tally.frees > 0 {
            self.frees.fetch_add(tally.frees, Relaxed);
        }
        if tally.high_water > self.high_water.load(Relaxed) {
            self.high_water.fetch_max(tally.high_water, Relaxed);
        }
    }

    /// To be called after the live bytes have risen, with no heap locked.
    #[inline]
    pub fn note_peak(&self) {
        if self.live_bytes.load(Relaxed) > self.live_peak.load(Relaxed) {
            self.exactly(drop);
        }
    }

    /// No less than the live bytes.
    pub fn live_bytes_at_most(&self) -> usize {
        self.live_bytes.load(Relaxed)
    }

    /// The figures, but for the held bytes.
    pub fn stats(&self) -> PoolStats {
        self.exactly(|live_bytes| {
            let (frees, allocations) = (self.frees.load(Relaxed), self.allocations.load(Relaxed));
            PoolStats {
                live_bytes,
                live_peak: self.live_peak.load(Relaxed),
                held_bytes: 0,
                held_peak: 0,
                high_water: self.high_water.load(Relaxed),
                live_blocks: allocations.saturating_sub(frees) as usize,
                allocations,
                failures: self.failures.load(Relaxed),
            }
        })
    }

    pub fn reset_peak(&self) {
        self.exactly(|live_bytes| self.live_peak.store(live_bytes, Relaxed));
    }

    /// Gives `read` the live bytes, with every tally collected and its heap still locked.
    fn exactly<R>(&self, read: impl FnOnce(usize) -> R) -> R {
        let heaps = self.heaps.lock();
        let mut locked: SmallVec<[_; 16]> = heaps.iter().map(|heap| heap.lock()).collect();
        locked.iter_mut().for_each(|heap| self.add(std::mem::take(&mut heap.tally)));
        let live_bytes = self.live_bytes.load(Relaxed);
        self.live_peak.fetch_max(live_bytes, Relaxed);
        read(live_bytes)
    }
}
