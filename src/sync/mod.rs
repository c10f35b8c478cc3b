//! Locks that are cheap to take, and that a process may fork under.
//!
//! With an ordinary mutex, a forked child finds locked for ever whatever another thread had locked.
//! A [`Lock`] is for short work, and `fork` takes every one of them before the process forks. A
//! [`Queue`] is for long waits, which are served in order.

mod events;
mod fork;
mod lock;
mod queue;
mod word;

pub(crate) use events::{Quiet, emit};
pub(crate) use fork::{ForkDelay, forks};
pub(crate) use lock::{Guard, Lock};
pub(crate) use queue::{Place, Queue};
pub(crate) use word::{Backoff, Pace, thread_id, thread_local};
