//! The requests that wait for room: one line at each limit, in the order of their arrival.

use std::collections::BTreeMap;
use std::task::Waker;

use super::budget::{Arrival, PoolId};
use crate::sync::thread_number;

struct Place {
    /// `None` from when the waiter is woken until it has tried again.
    waker: Option<Waker>,
    /// The thread that tried last.
    thread: u64,
    /// The pools that it is in, below the one at which it stands.
    below: Vec<PoolId>,
}

#[derive(Default)]
pub struct Waiters {
    lines: BTreeMap<(PoolId, Arrival), Place>,
    /// The line of each waiter, under each pool that it is in below that line.
    within: BTreeMap<(PoolId, Arrival), PoolId>,
    /// To be woken once the lender is unlocked.
    pub woken: Vec<Waker>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Forgets the waiters of all threads but one, and gives the pools at which they stood.
    pub fn keep_those_of(&mut self, thread: u64) -> Vec<PoolId> {
        let mut pools = Vec::new();
        self.lines.retain(|&(pool, _), place| {
            if place.thread != thread {
                // Dropping a waker could wait for a lock of a thread that is gone.
                std::mem::forget(place.waker.take());
                pools.push(pool);
            }
            place.thread == thread
        });
        self.within.retain(|&(_, arrival), line| self.lines.contains_key(&(*line, arrival)));
        pools
    }

    pub fn first(&self, pool: PoolId) -> Option<Arrival> {
        let (&(line, arrival), _) = self.lines.range((pool, Arrival(0))..).next()?;
        (line == pool).then_some(arrival)
    }

    /// Gives the waker that this replaces, to be dropped without the lock.
    pub fn join(
        &mut self,
        pool: PoolId,
        arrival: Arrival,
        below: Vec<PoolId>,
        waker: Waker,
    ) -> Option<Waker> {
        self.within.extend(below.iter().map(|&it| ((it, arrival), pool)));
        let place = Place { waker: Some(waker), thread: thread_number(), below };
        self.lines.insert((pool, arrival), place)?.waker
    }

    /// Gives its waker, to be dropped without the lock.
    pub fn leave(&mut self, pool: PoolId, arrival: Arrival) -> Option<Waker> {
        let place = self.lines.remove(&(pool, arrival))?;
        for pool in place.below {
            self.within.remove(&(pool, arrival));
        }
        place.waker
    }

    /// Wakes the first of those in `pool` who stand at the limit of one of its ancestors.
    pub fn wake_first_within(&mut self, pool: PoolId) {
        if let Some((&(found, arrival), &line)) = self.within.range((pool, Arrival(0))..).next()
            && found == pool
            && let Some(place) = self.lines.get_mut(&(line, arrival))
        {
            self.woken.extend(place.waker.take());
        }
    }

    pub fn wake_first(&mut self, pool: PoolId) {
        if let Some((&(line, _), place)) = self.lines.range_mut((pool, Arrival(0))..).next()
            && line == pool
        {
            self.woken.extend(place.waker.take());
        }
    }

    pub fn wake_all(&mut self) {
        self.woken.extend(self.lines.values_mut().filter_map(|place| place.waker.take()));
    }
}
