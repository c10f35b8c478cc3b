//! Locks that are cheap to take, and that a process may fork under.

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
