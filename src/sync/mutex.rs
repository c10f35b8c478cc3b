//! A mutex for work that may be long, such as a driver's calls.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::rank::{Rank, Taken};

/// `parking_lot`'s mutex, with a rank. A fork does not take it, so it is for what a forked child
/// cannot use anyway, such as a GPU, or for work that a [`ForkDelay`](super::ForkDelay) covers.
pub(crate) struct Mutex<T> {
    rank: Rank,
    inner: parking_lot::Mutex<T>,
}

pub(crate) struct MutexGuard<'a, T> {
    inner: parking_lot::MutexGuard<'a, T>,
    _taken: Taken,
}

impl<T> Mutex<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        Self { rank, inner: parking_lot::Mutex::new(value) }
    }

    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let taken = Taken::new(self.rank);
        MutexGuard { inner: self.inner.lock(), _taken: taken }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut()
    }
}

/// The default has the rank of a leaf.
impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(Rank::Leaf, T::default())
    }
}

impl<T> MutexGuard<'_, T> {
    /// Sleeps, unlocked, for as long as `condition` holds.
    #[cfg(feature = "cuda")]
    pub fn wait_while(&mut self, on: &parking_lot::Condvar, condition: impl FnMut(&mut T) -> bool) {
        on.wait_while(&mut self.inner, condition);
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T: fmt::Debug> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
