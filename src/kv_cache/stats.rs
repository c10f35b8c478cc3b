//! A cache's figures.

#![forbid(unsafe_code)]

/// A [`KvCache`](super::KvCache)'s figures at one moment. Counts run from when it was built.
///
/// ```
/// use device_arena::{CpuDevice, KvCache, Pool};
///
/// let cache = KvCache::builder(&Pool::new(CpuDevice::new()?)?, 2, 64).build()?;
/// let mut sequence = cache.lookup(&[7; 40]);
/// sequence.grow(40)?;
/// let stats = cache.stats();
/// assert_eq!((stats.live_blocks(), stats.prompt_tokens(), stats.hit_tokens()), (3, 40, 0));
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KvStats {
    pub(super) live: usize,
    pub(super) idle: usize,
    pub(super) spare: usize,
    pub(super) prompt_tokens: u64,
    pub(super) hit_tokens: u64,
    pub(super) lower_hit_tokens: u64,
    pub(super) evictions: u64,
    pub(super) spills: u64,
}

impl KvStats {
    /// The blocks that sequences use. Only these are live bytes of the pool.
    pub fn live_blocks(&self) -> usize {
        self.live
    }

    /// The blocks that are kept only for later lookups.
    pub fn idle_blocks(&self) -> usize {
        self.idle
    }

    /// The blocks that have memory and no contents.
    pub fn spare_blocks(&self) -> usize {
        self.spare
    }

    /// The tokens of all prompts that were looked up. A lower tier counts those that the tiers
    /// above it lacked.
    pub fn prompt_tokens(&self) -> u64 {
        self.prompt_tokens
    }

    /// Those of them that were found, here or in a lower tier.
    pub fn hit_tokens(&self) -> u64 {
        self.hit_tokens
    }

    /// Those of the hits that came from a lower tier.
    pub fn lower_hit_tokens(&self) -> u64 {
        self.lower_hit_tokens
    }

    /// The blocks that were copied to the lower tier.
    pub fn spills(&self) -> u64 {
        self.spills
    }

    /// The cached blocks that were given up for memory.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }
}
