//! A mutex for short work.

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::fork;
use super::rank::{Rank, Taken};
use super::word::Word;

/// A mutex that takes one atomic operation, and that a forked child finds unlocked.
pub(crate) struct Lock<T>(NonNull<Inner<T>>);

/// On the heap, since `fork` keeps the word's address. Processors fetch cache lines in pairs, so
/// two locks stay 128 bytes apart.
#[repr(C, align(128))]
struct Inner<T> {
    word: Word,
    rank: Rank,
    value: UnsafeCell<T>,
    /// Stands for the value, so that `loom` sees whether the word orders its uses.
    #[cfg(all(test, loom))]
    uses: loom::cell::UnsafeCell<()>,
}

// SAFETY: the lock owns its value, and lends it to one thread at a time.
unsafe impl<T: Send> Send for Lock<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(rank: Rank, value: T) -> Self {
        let inner = Inner {
            word: Word::default(),
            rank,
            value: UnsafeCell::new(value),
            #[cfg(all(test, loom))]
            uses: Default::default(),
        };
        let lock = Self(NonNull::from(Box::leak(Box::new(inner))));
        // SAFETY: `drop` unregisters the word before it frees it.
        unsafe { fork::register(&lock.inner().word) };
        lock
    }

    #[inline(always)]
    fn inner(&self) -> &Inner<T> {
        // SAFETY: the allocation lives until `drop`.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn lock(&self) -> Guard<'_, T> {
        let inner = self.inner();
        let taken = Taken::new(inner.rank);
        inner.word.lock();
        Guard { inner: self.0, _taken: taken, _borrow: PhantomData }
    }

    #[inline(always)]
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let inner = self.inner();
        let taken = Taken::new(inner.rank);
        inner.word.try_lock().then(|| Guard { inner: self.0, _taken: taken, _borrow: PhantomData })
    }
}

impl<T> Drop for Lock<T> {
    fn drop(&mut self) {
        fork::unregister(&self.inner().word);
        // SAFETY: `new` leaked this box, and nothing refers to it any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T> fmt::Debug for Lock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lock")
    }
}

/// Unlocks when it is dropped.
///
/// It has a pointer and not a reference, since another thread may free the lock from the moment it
/// is unlocked.
pub(crate) struct Guard<'a, T> {
    inner: NonNull<Inner<T>>,
    _taken: Taken,
    _borrow: PhantomData<&'a mut T>,
}

impl<T> Guard<'_, T> {
    #[inline(always)]
    fn inner(&self) -> &Inner<T> {
        // SAFETY: the lock outlives its guard.
        unsafe { self.inner.as_ref() }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        #[cfg(all(test, loom))]
        self.inner().uses.with(drop);
        // SAFETY: the guard has the lock.
        unsafe { &*self.inner().value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        #[cfg(all(test, loom))]
        self.inner().uses.with_mut(drop);
        // SAFETY: the guard has the lock, and is borrowed exclusively.
        unsafe { &mut *self.inner().value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.inner().word.unlock();
    }
}
