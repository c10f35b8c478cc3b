//! What all of this crate's handles of one CUDA stream share.

use std::sync::Weak;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::{RwLock, RwLockReadGuard};

use super::Queue;
use crate::sync::Mutex;

#[derive(Default)]
pub(super) struct Life {
    /// Set once the stream's work has finished for good, and its owner may destroy it.
    is_retired: AtomicBool,
    /// Shared during each driver call that names the stream on no caller's behalf.
    calls: RwLock<()>,
    /// The one handle by which memory remembers the stream. Once that has the only share of cudarc's
    /// stream, nobody can queue work there any more.
    pub remembered: Mutex<Weak<Queue>>,
}

impl Life {
    /// Keeps the stream from being retired. `None` if it has been.
    pub fn hold(&self) -> Option<RwLockReadGuard<'_, ()>> {
        Some(self.calls.read_recursive()).filter(|_| !self.is_retired())
    }

    #[inline]
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(SeqCst)
    }

    pub fn retire(&self) {
        self.is_retired.store(true, SeqCst);
        drop(self.calls.write());
    }
}
