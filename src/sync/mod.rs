//! Locks that are cheap to take, and that a process may fork under.

mod fork;
mod lock;
mod word;

pub(crate) use fork::{ForkDelay, after_fork};
pub(crate) use lock::{Guard, Lock};
pub(crate) use word::{Backoff, Pace, let_others_in, thread_id, thread_local};
