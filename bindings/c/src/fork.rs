//! The lock of this crate's process-wide state, which a forked child finds unlocked.
//!
//! A child has only the thread that forked, so a lock that another thread had would stay locked for
//! ever. The forking thread therefore takes this one first, and parent and child each unlock it.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(super) struct Globals {
    /// See `handles`.
    pub handles: BTreeMap<usize, TypeId>,
}

static GLOBALS: Mutex<Globals> = Mutex::new(Globals { handles: BTreeMap::new() });

/// Whoever has the guard takes no other lock, and calls none of the user's code.
pub(super) fn globals() -> MutexGuard<'static, Globals> {
    #[cfg(unix)]
    handlers::install();
    lock()
}

fn lock() -> MutexGuard<'static, Globals> {
    GLOBALS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(unix)]
mod handlers {
    use std::cell::Cell;
    use std::mem::ManuallyDrop;
    use std::sync::MutexGuard;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::Globals;

    thread_local! {
        /// It has no destructor, so even a thread that is ending can fork.
        static GUARD: Cell<Option<ManuallyDrop<MutexGuard<'static, Globals>>>> =
            const { Cell::new(None) };
    }

    /// A `Once` would be one more lock to fork under. Without it, threads that race here each
    /// install the handlers, so those do no harm when they run twice.
    pub fn install() {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(SeqCst) {
            // SAFETY: the handlers are sound on any thread.
            unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
            INSTALLED.store(true, SeqCst);
        }
    }

    extern "C" fn lock() {
        let guard = GUARD.take().unwrap_or_else(|| ManuallyDrop::new(super::lock()));
        GUARD.set(Some(guard));
    }

    extern "C" fn unlock() {
        drop(GUARD.take().map(ManuallyDrop::into_inner));
    }
}
