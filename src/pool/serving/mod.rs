//! A pool's limit, and the way of a request under it: its steps, the hooks, the error and the wait.

#![forbid(unsafe_code)]

mod explain;
mod hooks;
mod serve;
mod state;
mod waiter;

pub(super) use hooks::Hooks;
pub(super) use serve::Refused;
pub(crate) use state::PoolState;
pub(super) use waiter::Waiter;
