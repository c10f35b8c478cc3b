//! Locks that are cheap to take, that have ranks, and that a process may fork under.
//!
//! With an ordinary mutex, a forked child finds locked for ever whatever another thread had locked.
//! A [`Lock`] is for short work, and `fork` takes every one of them before the process forks. A
//! [`Queue`] is for long waits, which are served in order. `rank.rs` lists every lock.

mod defer;
mod fork;
mod lock;
mod mutex;
mod queue;
mod rank;
mod word;

pub(crate) use defer::{Quiet, defer};
pub(crate) use fork::{ForkDelay, forks, survivor, thread_number};
pub(crate) use lock::{Guard, Lock};
pub(crate) use mutex::{Mutex, MutexGuard};
pub(crate) use queue::{First, Queue};
pub(crate) use rank::Rank;
pub(crate) use word::{Backoff, Pace, thread_id, thread_local};
