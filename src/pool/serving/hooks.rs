//! Step 7 of a request: the user's hooks, which may free something.

use std::cell::Cell;
use std::sync::Arc;

use super::state::PoolState;
use crate::error::{Error, ErrorKind};
use crate::lender::Refusal;
use crate::sync::{self, Quiet};

pub(in crate::pool) type Hook = Arc<dyn Fn(&Error) -> bool + Send + Sync>;

sync::thread_local!(static IN_HOOK: Cell<bool> = Cell::new(false));

/// The hooks that one request may call.
pub(crate) struct Hooks {
    are_wanted: bool,
    /// For each pool from the request's up, the [`progress`] when its hook was last called.
    called_at: Vec<Option<u64>>,
}

impl Hooks {
    pub fn all() -> Self {
        Self { are_wanted: true, called_at: Vec::new() }
    }

    pub fn none() -> Self {
        Self { are_wanted: false, called_at: Vec::new() }
    }

    /// Calls hooks from `pool` up, until one wants another attempt. Each is called again only if
    /// something has been let go since, and none for a request that a hook makes.
    pub(super) fn call(&mut self, pool: &PoolState, refusal: &Refusal, error: &Error) -> bool {
        let is_short_of_room =
            error.kind() == ErrorKind::OutOfMemory && !matches!(refusal, Refusal::Waiters(_));
        if !self.are_wanted || !is_short_of_room || IN_HOOK.with(Cell::get) {
            return false;
        }
        // A pool above the limit that is in the way has nothing to free that would help.
        let pools = 1 + pool.lineage().take_while(|it| it.id != refusal.highest_pool()).count();
        self.called_at.resize(self.called_at.len().max(pools), None);
        for (pool, called_at) in pool.lineage().zip(&mut self.called_at).take(pools) {
            let Some(hook) = pool.hook.lock().clone() else { continue };
            let now = progress(pool);
            if called_at.replace(now) != Some(now) && Quiet::pause(|| run(hook, error)) {
                return true;
            }
        }
        false
    }
}

fn run(hook: Hook, error: &Error) -> bool {
    IN_HOOK.with(|flag| flag.set(true));
    let _leave = scopeguard::guard((), |()| IN_HOOK.with(|flag| flag.set(false)));
    hook(error)
}

/// A count that rises whenever a user of the family lets go of something.
fn progress(pool: &PoolState) -> u64 {
    let stats = pool.lineage().last().unwrap_or(pool).counters.stats();
    stats.allocations() - stats.live_blocks() as u64 + pool.lender.releases()
}
