//! A pool's limit, and the way of a request under it: its steps, the hooks, the error and the wait.

#![forbid(unsafe_code)]

mod explain;
mod future;
mod hooks;
mod serve;
mod state;
mod waiter;

pub use future::Waiting;
pub(crate) use hooks::Hooks;
pub(crate) use serve::Refused;
pub(crate) use state::PoolState;
pub(crate) use waiter::Waiter;
