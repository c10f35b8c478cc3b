//! Backtraces that blocks from one place share, so that a report resolves each only once.

use std::backtrace::Backtrace;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;

use crate::sync::{ForkDelay, Lock, Rank};

/// A program has only so many places, but recursion can make endless stacks of them.
const MAX_KNOWN: usize = 1 << 16;

pub(in crate::pool) fn capture() -> Arc<Backtrace> {
    type Known = HashMap<Vec<usize>, Arc<Backtrace>>;
    static KNOWN: LazyLock<Lock<Known>> = LazyLock::new(|| Lock::new(Rank::Leaf, Known::default()));

    // The unwinder has a lock, which a forked child must not find taken.
    let _no_fork = ForkDelay::new();
    let Some(stack) = return_addresses() else { return Arc::new(Backtrace::force_capture()) };
    if let Some(known) = KNOWN.lock().get(&stack) {
        return known.clone();
    }
    let backtrace = Arc::new(Backtrace::force_capture());
    let mut known = KNOWN.lock();
    if known.len() < MAX_KNOWN {
        known.insert(stack, backtrace.clone());
    }
    backtrace
}

/// What the standard library's backtrace will not show. `None` if they cannot all be had.
fn return_addresses() -> Option<Vec<usize>> {
    #[cfg(any(all(target_os = "linux", target_env = "gnu"), target_os = "macos"))]
    {
        let mut frames = [std::ptr::null_mut(); 512];
        // SAFETY: it writes at most the given number of pointers.
        let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as _) } as usize;
        if (1..frames.len()).contains(&count) {
            return Some(frames[..count].iter().map(|frame| frame.addr()).collect());
        }
    }
    None
}
