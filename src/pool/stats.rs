//! The pool's cheap statistics.

#![forbid(unsafe_code)]

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counts {
    pub live_bytes: usize,
    live_peak: usize,
    high_water: usize,
    allocations: u64,
    frees: u64,
    pub failures: u64,
}

impl Counts {
    #[inline]
    pub fn allocated(&mut self, len: usize, end: usize) {
        self.resized(0, len);
        self.high_water = self.high_water.max(end);
        self.allocations += 1;
    }

    #[inline]
    pub fn resized(&mut self, from: usize, to: usize) {
        self.live_bytes = self.live_bytes - from + to;
        self.live_peak = self.live_peak.max(self.live_bytes);
    }

    #[inline]
    pub fn freed(&mut self, len: usize) {
        self.live_bytes -= len;
        self.frees += 1;
    }

    pub fn live_blocks(&self) -> usize {
        (self.allocations - self.frees) as usize
    }
}

/// A pool's figures at one moment. Peaks and counts run from when it was built.
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// drop(pool.alloc(1000)?);
/// assert_eq!((pool.stats().live_bytes(), pool.stats().live_peak()), (0, 1000));
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolStats {
    pub(super) counts: Counts,
    pub(super) held_bytes: usize,
    pub(super) held_peak: usize,
}

impl PoolStats {
    /// The sum of the live blocks' lengths.
    pub fn live_bytes(&self) -> usize {
        self.counts.live_bytes
    }

    /// The greatest [`live_bytes`](Self::live_bytes).
    pub fn live_peak(&self) -> usize {
        self.counts.live_peak
    }

    /// The bytes that are backed by memory: what the limit bounds.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The greatest [`held_bytes`](Self::held_bytes).
    pub fn held_peak(&self) -> usize {
        self.held_peak
    }

    /// The highest offset at which a block has ended.
    pub fn high_water(&self) -> usize {
        self.counts.high_water
    }

    /// The number of live blocks.
    pub fn live_blocks(&self) -> usize {
        self.counts.live_blocks()
    }

    /// The number of blocks served.
    pub fn allocations(&self) -> u64 {
        self.counts.allocations
    }

    /// The number of requests refused.
    pub fn failures(&self) -> u64 {
        self.counts.failures
    }
}
