//! The requests that wait for room: one line at each limit, in the order of their arrival.

use std::collections::BTreeMap;
use std::task::Waker;

use super::budget::{Arrival, PoolId};
use crate::sync::forks;

#[derive(Default)]
pub struct Waiters {
    /// A waiter has no waker from when it is woken until it has tried again.
    lines: BTreeMap<(PoolId, Arrival), Option<Waker>>,
    /// To be woken once the lender is unlocked.
    pub woken: Vec<Waker>,
    /// The process that the waiters are in, as [`forks`] names it.
    process: usize,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Empties the lines if the process has forked, and gives their pools.
    pub fn take_lines_from_before_a_fork(&mut self) -> Vec<PoolId> {
        if std::mem::replace(&mut self.process, forks()) == forks() {
            return Vec::new();
        }
        let lines = std::mem::take(&mut self.lines);
        let pools = lines.keys().map(|&(pool, _)| pool).collect();
        // Dropping a waker could wait for a lock of a thread that is gone.
        std::mem::forget(lines);
        pools
    }

    pub fn first(&self, pool: PoolId) -> Option<Arrival> {
        let (&(line, arrival), _) = self.lines.range((pool, Arrival(0))..).next()?;
        (line == pool).then_some(arrival)
    }

    /// Gives the waker that this replaces, to be dropped without the lock.
    pub fn join(&mut self, pool: PoolId, arrival: Arrival, waker: Waker) -> Option<Waker> {
        self.lines.insert((pool, arrival), Some(waker)).flatten()
    }

    /// Gives its waker, to be dropped without the lock.
    pub fn leave(&mut self, pool: PoolId, arrival: Arrival) -> Option<Waker> {
        self.lines.remove(&(pool, arrival)).flatten()
    }

    pub fn wake_first(&mut self, pool: PoolId) {
        if let Some((&(line, _), waker)) = self.lines.range_mut((pool, Arrival(0))..).next()
            && line == pool
        {
            self.woken.extend(waker.take());
        }
    }

    pub fn wake_all(&mut self) {
        self.woken.extend(self.lines.values_mut().filter_map(Option::take));
    }
}
