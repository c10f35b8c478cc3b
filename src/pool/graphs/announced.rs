//! Whether a graph may be being captured. If none can be, a free need not ask the driver.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

#[derive(Default)]
pub(crate) struct Announced {
    /// The announced captures that are under way.
    pub count: AtomicUsize,
    /// Whether the user has promised to announce every capture.
    pub is_complete: AtomicBool,
}

impl Announced {
    #[inline]
    pub fn rules_out_captures(&self) -> bool {
        self.is_complete.load(SeqCst) && self.count.load(SeqCst) == 0
    }
}
