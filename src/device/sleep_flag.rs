//! Whether a pool is asleep, for all that would touch its memory.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::error::{Error, Result, error};

/// A clone is the same flag. Blocks, KV caches and graphs look at it before they use the memory.
#[derive(Clone, Debug, Default)]
pub struct SleepFlag(Arc<AtomicBool>);

impl SleepFlag {
    #[inline(always)]
    pub(crate) fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub(crate) fn set(&self, is_asleep: bool) {
        self.0.store(is_asleep, SeqCst);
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
