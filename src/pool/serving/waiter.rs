//! A request that may wait for room, in the line of the pool whose limit is in its way.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::hooks::Hooks;
use super::serve::Refused;
use super::state::PoolState;
use crate::error::{Error, Result};
use crate::lender::{Arrival, PoolId};

/// Leaves its line when it is dropped.
pub(crate) struct Waiter {
    pool: Arc<PoolState>,
    /// Its line and its place, once it has been refused.
    place: Option<(PoolId, Arrival)>,
}

impl Waiter {
    /// For a request of `pool`.
    pub fn new(pool: &Arc<PoolState>) -> Self {
        Self { pool: pool.clone(), place: None }
    }

    /// Makes the attempt. If that is refused and has a `line`, the request stands in it, and
    /// `waker` hears when another attempt is worth making. Only the first attempt calls hooks.
    pub fn poll<T>(
        &mut self,
        waker: &Waker,
        mut attempt: impl FnMut(Arrival, Hooks) -> Result<T, Refused>,
    ) -> Result<T, Refused> {
        loop {
            let outcome = match self.place {
                None => attempt(self.pool.lender.now(), Hooks::all()),
                Some((line, arrival)) => {
                    // Before the attempt, so that no room which comes during it is missed.
                    let waker = waker.clone();
                    drop(
                        self.pool
                            .lender
                            .with(|state| state.join_line(line, self.pool.id, arrival, waker)),
                    );
                    attempt(arrival, Hooks::none())
                }
            };
            let line = outcome.as_ref().err().and_then(|refused| refused.line);
            match (line, self.place) {
                (Some(line), Some((own, _))) if line == own => return outcome,
                (Some(line), Some((_, arrival))) => {
                    self.leave();
                    self.place = Some((line, arrival));
                }
                (Some(line), None) => self.place = Some((line, self.pool.lender.begin_waiting())),
                (None, _) => {
                    self.leave();
                    return outcome;
                }
            }
        }
    }

    /// Blocks the thread until an attempt succeeds, or for `most` at the longest.
    pub fn wait<T>(
        mut self,
        most: Duration,
        mut attempt: impl FnMut(Arrival, Hooks) -> Result<T, Refused>,
    ) -> Result<T> {
        if most.is_zero() {
            return attempt(self.pool.lender.now(), Hooks::all()).map_err(|it| self.give_up(it));
        }
        let alarm = Arc::new(Alarm::default());
        let (waker, mut start) = (Waker::from(alarm.clone()), None);
        loop {
            let refused = match self.poll(&waker, &mut attempt) {
                Ok(served) => return Ok(served),
                Err(refused) => refused,
            };
            // A request that finds room does not read the clock, which can be a system call.
            let start = *start.get_or_insert_with(Instant::now);
            let left = || most.saturating_sub(start.elapsed());
            if refused.line.is_none() || left().is_zero() {
                return Err(self.give_up(refused));
            }
            alarm.wait(left());
        }
    }

    /// Counts the request as failed.
    pub fn give_up(&self, refused: Refused) -> Error {
        self.pool.note_failure(&refused.error);
        refused.error
    }

    fn leave(&mut self) {
        if let Some((line, arrival)) = self.place.take() {
            drop(self.pool.lender.with(|state| state.leave_line(line, self.pool.id, arrival)));
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Wakes the thread that waits for it.
#[derive(Default)]
struct Alarm {
    has_rung: Mutex<bool>,
    bell: Condvar,
}

impl Alarm {
    fn wait(&self, most: Duration) {
        let has_rung = self.has_rung.lock().unwrap_or_else(PoisonError::into_inner);
        let woken = self.bell.wait_timeout_while(has_rung, most, |has_rung| !*has_rung);
        *woken.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        *self.has_rung.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.bell.notify_one();
    }
}
