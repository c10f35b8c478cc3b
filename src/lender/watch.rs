//! Tells a callback when pages are committed or released, and when a delayed free completes. PyTorch's
//! allocator needs that for its statistics and snapshots.

#![forbid(unsafe_code)]

use std::ops::Range;

use crate::range_set::RangeSet;
use crate::sync::{Lock, Rank};

/// What has happened to a range of a pool that is [watched](crate::Pool::watch).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Change {
    /// These pages have been taken from the system.
    Committed,
    /// They have been returned to it.
    Released,
    /// This block was freed earlier, and no longer waits for the other streams that used it.
    FreeCompleted,
}

/// It is called with locks taken, and must not use the pool.
pub(crate) type Watcher = Box<dyn Fn(Change, Range<usize>) + Send>;

/// The held pages, and whoever watches them.
pub(crate) struct Watch {
    state: Lock<(RangeSet, Option<Watcher>)>,
    /// The device's, which may cut the last page short.
    capacity: usize,
}

impl Watch {
    pub fn new(capacity: usize) -> Self {
        Self { state: Lock::new(Rank::Watcher, (RangeSet::default(), None)), capacity }
    }

    pub fn tell(&self, change: Change, range: Range<usize>) {
        let range = range.start..range.end.min(self.capacity);
        let (held, watcher) = &mut *self.state.lock();
        let parts = match change {
            Change::Committed => held.missing(&range),
            Change::Released | Change::FreeCompleted => vec![range],
        };
        for part in parts {
            match change {
                Change::Committed => held.insert(part.clone()),
                Change::Released => held.remove(part.clone()),
                Change::FreeCompleted => {}
            }
            if let Some(watcher) = watcher {
                watcher(change, part);
            }
        }
    }

    /// The new watcher first hears of the pages that are held. Gives the old one, to be dropped
    /// without the lock.
    pub fn replace(&self, new: Option<Watcher>) -> Option<Watcher> {
        let (held, watcher) = &mut *self.state.lock();
        if let Some(new) = &new {
            held.iter().for_each(|pages| new(Change::Committed, pages));
        }
        std::mem::replace(watcher, new)
    }

    pub fn held(&self) -> RangeSet {
        self.state.lock().0.clone()
    }
}
