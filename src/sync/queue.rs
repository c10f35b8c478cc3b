//! Threads that wait in order, for as long as need be.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::fork::forks;
use super::lock::Lock;
use super::word::{Backoff, thread_id};

/// Most waits end within microseconds, so a thread looks this often before it sleeps.
const SPINS: usize = if cfg!(all(test, loom)) { 1 << 30 } else { 50 };

/// First come, first served.
#[derive(Default)]
pub(crate) struct Queue(Lock<VecDeque<Waiter>>);

struct Waiter {
    thread_id: usize,
    /// To be woken when it is first.
    sleeper: Option<Thread>,
    /// A forked child has the waiters of its parent, but not their threads.
    forks: usize,
}

/// A thread's place in a queue, which it leaves when this is dropped.
pub(crate) struct Place<'a>(&'a Queue, usize);

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.0.lock().iter().all(|waiter| waiter.forks != forks())
    }

    /// Whether the calling thread is first.
    pub fn is_first(&self) -> bool {
        self.0.lock().front().is_some_and(|first| first.thread_id == thread_id())
    }

    /// Waits until the thread is first. `None` after `deadline`, or if it is in the queue already.
    pub fn join(&self, deadline: Option<Instant>) -> Option<Place<'_>> {
        let (me, forks) = (thread_id(), forks());
        let mut waiters = self.0.lock();
        waiters.retain(|waiter| waiter.forks == forks);
        if waiters.iter().any(|waiter| waiter.thread_id == me) {
            return None;
        }
        waiters.push_back(Waiter { thread_id: me, sleeper: None, forks });
        let mut is_first = waiters.len() == 1;
        drop(waiters);

        let (place, mut backoff, mut spins) = (Place(self, me), Backoff::default(), 0);
        while !is_first {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let sleeper = (spins == SPINS).then(thread::current);
            match left {
                Some(Duration::ZERO) => return None,
                _ if spins <= SPINS => backoff.pause(),
                Some(left) => thread::park_timeout(left),
                None => thread::park(),
            }
            let mut waiters = self.0.lock();
            if sleeper.is_some()
                && let Some(own) = waiters.iter_mut().find(|waiter| waiter.thread_id == me)
            {
                own.sleeper = sleeper;
            }
            is_first = waiters.front().is_some_and(|first| first.thread_id == me);
            spins += 1;
        }
        Some(place)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut waiters = self.0.0.lock();
        waiters.retain(|waiter| waiter.thread_id != self.1);
        let next = waiters.front_mut().and_then(|first| first.sleeper.take());
        drop(waiters);
        next.inspect(Thread::unpark);
    }
}
