//! Keeps captures from beginning or ending in the middle of this crate's own calls.
//!
//! Much of this crate's work must not be captured: an event that the host will wait for, or a copy
//! that evicts a KV block. Asking the driver first is not enough, since another thread can begin a
//! capture right after the answer. So the question and the work share a [`Pass`], and a capture begins
//! and ends only while no thread has one.
//!
//! A thread takes its pass before the lock of any memory's streams or of any graph.

use std::cell::Cell;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

thread_local!(static PASSES: Cell<usize> = const { Cell::new(0) });
thread_local!(static IS_ALONE: Cell<bool> = const { Cell::new(false) });

/// Each context has one.
#[derive(Debug, Default)]
pub(super) struct Gate(RwLock<()>);

#[must_use]
pub(crate) struct Pass<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
}

/// No other thread has a pass while this lives.
#[must_use]
pub(crate) struct Alone<'a> {
    _exclusive: RwLockWriteGuard<'a, ()>,
}

impl Gate {
    /// A thread's first pass waits for the captures that are about to begin, and its others do not.
    pub fn pass(&self) -> Pass<'_> {
        let is_first = PASSES.replace(PASSES.get() + 1) == 0;
        let share = || if is_first { self.0.read() } else { self.0.read_recursive() };
        Pass { _shared: (!IS_ALONE.get()).then(share) }
    }

    pub fn close(&self) -> Alone<'_> {
        debug_assert_eq!(PASSES.get(), 0, "the thread would wait for itself");
        let alone = Alone { _exclusive: self.0.write() };
        IS_ALONE.set(true);
        alone
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        PASSES.set(PASSES.get() - 1);
    }
}

impl Drop for Alone<'_> {
    fn drop(&mut self) {
        IS_ALONE.set(false);
    }
}
