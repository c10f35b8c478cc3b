//! A pool's count of its blocks, which includes those of its descendants.
//!
//! One shared counter would be written by every thread at every allocation. So each heap of a root pool
//! keeps its [`Changes`] since it last reported to these counters.
//!
//! Say a heap frees 4 MiB and then allocates 3 MiB. Its change goes to -4 and then -1, and the counters
//! are not touched. Only an allocation that takes it above 0 is reported. The counters can thus be too
//! high but never too low, so they miss no peak. When they show a new one, or somebody asks for the
//! figures, all the heaps' changes are collected first, which makes them exact.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use smallvec::SmallVec;

use super::stats::{Changes, PoolStats};
use crate::pool::heap::Heap;
use crate::sync::{Lock, Rank};

pub(in crate::pool) struct Counters {
    live_bytes: AtomicUsize,
    live_peak: AtomicUsize,
    high_water: AtomicUsize,
    allocations: AtomicU64,
    frees: AtomicU64,
    pub failures: AtomicU64,
    /// The heaps that report late, until they leave.
    pub heaps: Lock<Vec<Arc<Heap>>>,
}

impl Counters {
    pub fn new() -> Self {
        Self {
            live_bytes: AtomicUsize::new(0),
            live_peak: AtomicUsize::new(0),
            high_water: AtomicUsize::new(0),
            allocations: AtomicU64::new(0),
            frees: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            heaps: Lock::new(Rank::CounterHeaps, Vec::new()),
        }
    }

    #[inline]
    pub fn add(&self, changes: Changes) {
        self.live_bytes.fetch_add(changes.live_bytes as usize, Relaxed);
        if changes.allocations > 0 {
            self.allocations.fetch_add(changes.allocations, Relaxed);
        }
        if changes.frees > 0 {
            self.frees.fetch_add(changes.frees, Relaxed);
        }
        if changes.high_water > self.high_water.load(Relaxed) {
            self.high_water.fetch_max(changes.high_water, Relaxed);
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
                sleeping_bytes: 0,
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

    /// Gives `read` the live bytes, with every heap's changes collected and its lock still taken.
    #[inline(never)]
    fn exactly<R>(&self, read: impl FnOnce(usize) -> R) -> R {
        let heaps = self.heaps.lock();
        let mut locked: SmallVec<[_; 16]> = heaps.iter().map(|heap| heap.state.lock()).collect();
        for heap in &mut locked {
            self.add(std::mem::take(&mut heap.changes));
        }
        let live_bytes = self.live_bytes.load(Relaxed);
        self.live_peak.fetch_max(live_bytes, Relaxed);
        read(live_bytes)
    }
}
