//! The word that a lock is made of, and how a thread waits for it.
//!
//! A waiter polls, so unlocking is a plain store and needs no table of sleepers, which a forked
//! child would inherit in any state. That suits locks that are never kept for long.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

#[cfg(all(test, loom))]
use loom::sync::atomic;
#[cfg(not(all(test, loom)))]
use std::sync::atomic;

use atomic::AtomicUsize;
use atomic::Ordering::{Acquire, Relaxed, Release};

/// A thread-local with a constant initial value, which `loom` can model.
macro_rules! modelled_thread_local {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $value:expr) => {
        #[cfg(not(all(test, loom)))]
        std::thread_local!($(#[$doc])* static $name: $type = const { $value });
        #[cfg(all(test, loom))]
        loom::thread_local!(static $name: $type = $value);
    };
}
pub(crate) use modelled_thread_local as thread_local;

/// A number, never 0, that no other running thread has.
#[inline(always)]
pub(crate) fn thread_id() -> usize {
    modelled_thread_local!(static PLACE: u8 = 0);
    PLACE.with(|place| std::ptr::from_ref(place).addr())
}

/// The id of the thread that has the lock, or 0.
#[derive(Default)]
pub(super) struct Word(AtomicUsize);

impl Word {
    #[cfg(all(unix, not(all(test, loom))))]
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    #[inline(always)]
    pub fn try_lock(&self) -> bool {
        self.0.compare_exchange(0, thread_id(), Acquire, Relaxed).is_ok()
    }

    #[inline(always)]
    pub fn lock(&self) {
        if !self.try_lock() {
            self.wait(u32::MAX);
        }
    }

    /// Tries `tries` times to take the lock, with ever longer pauses.
    #[cold]
    pub fn wait(&self, tries: u32) -> bool {
        let mut backoff = Backoff::default();
        loop {
            match self.owner() {
                0 if self.try_lock() => return true,
                owner if owner == thread_id() => reentered(),
                _ if backoff.0 == tries && tries < u32::MAX => return false,
                _ => backoff.pause(),
            }
        }
    }

    fn owner(&self) -> usize {
        // `loom` lets a load see a stale owner for as long as another thread keeps locking, which
        // no processor does. An exchange, even one that fails, sees the latest.
        #[cfg(all(test, loom))]
        return self.0.compare_exchange(usize::MAX, 0, Relaxed, Relaxed).unwrap_err();
        #[cfg(not(all(test, loom)))]
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn unlock(&self) {
        self.0.store(0, Release);
    }
}

/// The alternative is to hang. A panic would allocate, and so come here again.
fn reentered() -> ! {
    let message = b"device-arena: a pool was entered from its own bookkeeping; \
        it cannot be the global allocator, or be used in a signal handler\n";
    let _ = std::io::Write::write_all(&mut std::io::stderr(), message);
    std::process::abort()
}

/// Pauses that lengthen from a spin, over giving up the core, to a short sleep.
#[derive(Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    /// For work that another thread is known to take a while over, such as a copy.
    pub fn long() -> Self {
        Self(52)
    }

    pub fn pause(&mut self) {
        #[cfg(all(test, loom))]
        loom::thread::yield_now();
        #[cfg(not(all(test, loom)))]
        match self.0 {
            step @ ..48 => (0..1 << step.min(5)).for_each(|_| std::hint::spin_loop()),
            48..52 => std::thread::yield_now(),
            _ => let_others_in(),
        }
        self.0 = self.0.saturating_add(1);
    }
}

/// Sleeps for as long as a waiter does. Long work calls this between its turns at a lock.
pub(crate) fn let_others_in() {
    std::thread::sleep(Duration::from_micros(50));
}

/// For work that takes a lock again and again, in turns that may be short or slow.
pub(crate) struct Pace(Instant);

impl Pace {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    /// Lets others in once a millisecond.
    pub fn between_turns(&mut self) {
        if self.0.elapsed() > Duration::from_millis(1) {
            let_others_in();
            self.0 = Instant::now();
        }
    }
}
