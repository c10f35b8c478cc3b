//! Threads that wait in order, for as long as need be.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::thread::{self, Thread};

use super::fork::ForkDelay;
use super::lock::Lock;
use super::rank::{Rank, Taken};
use super::word::Backoff;

/// Most waits end within microseconds, so a thread looks this often before it sleeps.
const SPINS: usize = if cfg!(all(test, loom)) { 1 << 30 } else { 50 };

/// First come, first served.
pub(crate) struct Queue(Lock<Waiters>);

#[derive(Default)]
struct Waiters {
    /// How many threads have come and gone. That is the number of the first one.
    served: usize,
    /// For each thread in the queue, its handle if it has gone to sleep.
    sleepers: VecDeque<Option<Thread>>,
}

/// The first place in a queue, which goes to the next thread when this is dropped.
pub(crate) struct First<'a> {
    queue: &'a Queue,
    /// A forked child would have this place, but not its thread.
    _no_fork: ForkDelay,
}

impl Queue {
    pub fn new() -> Self {
        Self(Lock::new(Rank::Queue, Waiters::default()))
    }

    /// Waits until the thread is first. It has no lock, and is not in the queue yet.
    pub fn join(&self) -> First<'_> {
        Taken::assert_none();
        let no_fork = ForkDelay::new();
        let mut waiters = self.0.lock();
        let number = waiters.served + waiters.sleepers.len();
        waiters.sleepers.push_back(None);

        let (mut backoff, mut spins) = (Backoff::default(), 0);
        while let place @ 1.. = number - waiters.served {
            if spins < SPINS {
                drop(waiters);
                backoff.pause();
                spins += 1;
            } else {
                waiters.sleepers[place] = Some(thread::current());
                drop(waiters);
                thread::park();
            }
            waiters = self.0.lock();
        }
        First { queue: self, _no_fork: no_fork }
    }
}

impl Drop for First<'_> {
    fn drop(&mut self) {
        let mut waiters = self.queue.0.lock();
        waiters.sleepers.pop_front();
        waiters.served += 1;
        let next = waiters.sleepers.front_mut().and_then(Option::take);
        drop(waiters);
        if let Some(next) = next {
            next.unpark();
        }
    }
}
