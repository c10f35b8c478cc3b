//! Whether a pool is asleep, for all that would touch its memory.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};

use crate::error::{Error, Result, error};

/// A clone is the same flag. Blocks, KV caches and graphs look at it before they use the memory.
#[derive(Clone, Debug, Default)]
pub struct SleepFlag(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    is_set: AtomicBool,
    /// How many families of pools have a block of this pool as their device.
    inner_pools: AtomicIsize,
}

impl SleepFlag {
    #[inline(always)]
    pub(crate) fn is_set(&self) -> bool {
        self.0.is_set.load(SeqCst)
    }

    pub(crate) fn set(&self, is_asleep: bool) {
        self.0.is_set.store(is_asleep, SeqCst);
    }

    pub(crate) fn count_inner_pools(&self, more: isize) {
        self.0.inner_pools.fetch_add(more, SeqCst);
    }

    pub(crate) fn has_inner_pools(&self) -> bool {
        self.0.inner_pools.load(SeqCst) > 0
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_set() { Err(Self::error()) } else { Ok(()) }
    }

    #[cold]
    pub(crate) fn error() -> Error {
        error!(Asleep, "the pool is asleep; wake it before you use it, its blocks or its graphs")
    }
}

impl PartialEq for SleepFlag {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
