//! Waiting for room without blocking a thread.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::hooks::Hooks;
use super::serve::Refused;
use super::state::PoolState;
use super::waiter::Waiter;
use crate::error::{Error, Result, error};
use crate::lender::Arrival;

type Attempt<T> = Box<dyn FnMut(Arrival, Hooks) -> Result<T, Refused> + Send + Sync>;

/// The future of a [child pool](crate::Pool::child), an [admission](crate::KvCache::admit) or a
/// [pool that wakes](crate::Pool::wake_async). It works on any runtime, and has no thread or timer of its own.
///
/// If its first poll finds no room, it joins the line at the limit that is in the way, and is woken
/// when room appears there. Dropping it leaves the line, so the runtime's timeout can bound the wait.
/// A request that could never fit is an error at once.
///
/// ```
/// use device_arena::{CpuDevice, Pool};
/// use std::task::{Context, Waker};
///
/// let pool = Pool::builder(CpuDevice::new()?).limit(64 << 20).build()?;
/// let running = pool.child().reserve(48 << 20).build()?;
/// let mut next = std::pin::pin!(pool.child().reserve(48 << 20).into_future()); // or `.await`
/// let mut context = Context::from_waker(Waker::noop());
/// assert!(next.as_mut().poll(&mut context).is_pending());
/// drop(running);
/// assert!(next.poll(&mut context).is_ready());
/// # Ok::<(), device_arena::Error>(())
/// ```
#[must_use = "a future does nothing until it is polled"]
pub struct Waiting<T>(State<T>);

enum State<T> {
    Open(Waiter, Attempt<T>),
    /// It has failed before its first poll.
    Failed(Error),
    Over,
}

impl<T> Waiting<T> {
    /// For a request of `pool`.
    pub(crate) fn new(
        pool: &Arc<PoolState>,
        attempt: impl FnMut(Arrival, Hooks) -> Result<T, Refused> + Send + Sync + 'static,
    ) -> Self {
        Self(State::Open(Waiter::new(pool), Box::new(attempt)))
    }

    pub(crate) fn failed(error: Error) -> Self {
        Self(State::Failed(error))
    }
}

impl<T> Future for Waiting<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let outcome = match &mut self.0 {
            State::Open(waiter, attempt) => match waiter.poll(context.waker(), attempt) {
                Ok(served) => Ok(served),
                Err(Refused { line: Some(_), .. }) => return Poll::Pending,
                Err(refused) => Err(waiter.give_up(refused)),
            },
            State::Failed(error) => Err(error.clone()),
            State::Over => Err(error!(InvalidInput, "this wait for room is already over")),
        };
        // The attempt has a handle of the new pool, which would keep its reservation.
        self.0 = State::Over;
        Poll::Ready(outcome)
    }
}

impl<T> fmt::Debug for Waiting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waiting").field("is_over", &matches!(self.0, State::Over)).finish()
    }
}
