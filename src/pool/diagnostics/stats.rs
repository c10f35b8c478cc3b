//! The pool's cheap statistics.

#![forbid(unsafe_code)]

/// A pool's figures at one moment. They include its children's. Counts run from when it was built,
/// and peaks from then or from [`reset_peaks`](crate::Pool::reset_peaks).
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
    pub(super) live_bytes: usize,
    pub(super) live_peak: usize,
    pub(super) held_bytes: usize,
    pub(super) held_peak: usize,
    pub(super) sleeping_bytes: usize,
    pub(super) high_water: usize,
    pub(super) live_blocks: usize,
    pub(super) allocations: u64,
    pub(super) failures: u64,
}

/// Changes to a pool's figures.
#[derive(Clone, Copy, Default)]
pub(crate) struct Changes {
    pub live_bytes: isize,
    pub allocations: u64,
    pub frees: u64,
    pub high_water: usize,
}

impl PoolStats {
    pub(in crate::pool) fn with_held(self, held_bytes: usize, held_peak: usize) -> Self {
        Self { held_bytes, held_peak, ..self }
    }

    pub(in crate::pool) fn with_sleeping(self, sleeping_bytes: usize) -> Self {
        Self { sleeping_bytes, ..self }
    }

    /// The sum of the live blocks' lengths, asleep or not.
    pub fn live_bytes(&self) -> usize {
        self.live_bytes
    }

    /// The greatest [`live_bytes`](Self::live_bytes).
    pub fn live_peak(&self) -> usize {
        self.live_peak
    }

    /// The bytes that are committed, touched yet or not: what the limit bounds.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The greatest [`held_bytes`](Self::held_bytes).
    pub fn held_peak(&self) -> usize {
        self.held_peak
    }

    /// The bytes of the pages that have given up their memory to [sleep](crate::Pool::sleep). They are not held.
    pub fn sleeping_bytes(&self) -> usize {
        self.sleeping_bytes
    }

    /// The highest offset at which a block has ended.
    pub fn high_water(&self) -> usize {
        self.high_water
    }

    /// The number of live blocks.
    pub fn live_blocks(&self) -> usize {
        self.live_blocks
    }

    /// The number of blocks served.
    pub fn allocations(&self) -> u64 {
        self.allocations
    }

    /// The number of requests refused.
    pub fn failures(&self) -> u64 {
        self.failures
    }
}
