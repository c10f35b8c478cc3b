//! Child pools.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::core::Core;
use super::handle::Pool;
use super::serving::{Hooks, PoolState, Refused, Waiter, Waiting};
use crate::error::Result;
use crate::lender::{Arrival, Claim, Loan, Need};

/// Options for a child pool: a [`Pool`] with a limit and figures of its own, which takes its pages
/// from its parent's as it needs them. [`build`](Self::build) it, or `.await` it to wait for the
/// room to reserve without blocking a thread.
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::builder(CpuDevice::new()?).limit(64 << 20).build()?;
/// let request = pool.child().limit(32 << 20).reserve(16 << 20).build()?;
/// assert_eq!((pool.available(), request.available()), (48 << 20, 32 << 20));
///
/// let block = request.alloc(8 << 20)?;
/// drop(request);
/// assert_eq!((pool.stats().live_bytes(), pool.available()), (block.len(), 56 << 20));
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ChildBuilder {
    parent: Pool,
    limit: usize,
    reserve: usize,
    wait: Duration,
    for_graphs: bool,
}

impl Pool {
    /// Starts a child pool. Its blocks count in this pool's figures and against this pool's limit,
    /// and its free pages go to whoever needs them.
    pub fn child(&self) -> ChildBuilder {
        let (limit, reserve, wait) = (usize::MAX, 0, Duration::ZERO);
        ChildBuilder { parent: self.clone(), limit, reserve, wait, for_graphs: false }
    }

    /// Gives up what this child has [reserved](ChildBuilder::reserve), as dropping it would. It goes
    /// on as a child without a reservation.
    pub fn release_reservation(&self) {
        self.state().lender.with(|state| state.unreserve(self.state().id, 0));
    }
}

impl ChildBuilder {
    /// Bounds the pages that the child and its own children have. Its ancestors' limits hold too.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Keeps this much room, rounded up to a page, for the child alone. No memory is taken until it
    /// is used. The reservation ends with the child's last `Pool`, of which its caches and its own
    /// children each keep one. Blocks that outlive that count for what they take.
    ///
    /// It is room under the limits, so it promises nothing where the system runs out first. On a
    /// device without pages it promises that many bytes, but not in one piece.
    pub fn reserve(mut self, bytes: usize) -> Self {
        self.reserve = bytes;
        self
    }

    /// How long [`build`](Self::build) may wait for the room to reserve. Those that wait at one
    /// pool's limit get it in the order in which they asked, whichever pools below it are their parents.
    /// `.await` takes no account of this, and waits until it is dropped.
    pub fn wait(mut self, most: Duration) -> Self {
        self.wait = most;
        self
    }

    /// Makes the child the memory of captured graphs. A block that is dropped during a capture is
    /// reused at once, by this child only, and none of its pages is asked back until its last
    /// `Pool` is dropped. So keep one beside each graph, as `Pool::capture` does.
    pub fn for_graphs(mut self) -> Self {
        self.for_graphs = true;
        self
    }

    /// Makes the child. It holds no memory yet, and inherits tracking and `trim_after`.
    ///
    /// # Errors
    /// `OutOfMemory` if the room to reserve cannot be had in time, and at once if it is more than a
    /// limit. `Capturing` or `System` if the device fails while pages are asked back.
    pub fn build(self) -> Result<Pool> {
        let child = self.open();
        let attempt = |arrival, hooks| self.try_reserve(child.state(), arrival, hooks);
        Waiter::new(self.parent.state()).wait(self.wait, attempt)?;
        Ok(child)
    }

    /// The child, with nothing reserved yet.
    pub(crate) fn open(&self) -> Pool {
        let parent = self.parent.core.clone();
        let child = Arc::new(PoolState::child(&parent.state, self.limit, self.for_graphs));
        let (family, tracking) = (parent.family.clone(), parent.tracking);
        Pool { core: Arc::new(Core::new(child, family, Some(parent), tracking)) }
    }

    fn try_reserve(
        &self,
        child: &PoolState,
        arrival: Arrival,
        hooks: Hooks,
    ) -> Result<(), Refused> {
        self.parent.state().sleep.check()?;
        child.sleep.check()?;
        if self.reserve == 0 {
            return Ok(());
        }
        let (parent, lender) = (self.parent.state(), &child.lender);
        let whole = lender.page().outward(0..self.reserve).end;
        let bytes = whole.min(lender.paging.budget_for(self.limit)).max(self.reserve);
        let most = lender.paging.budget_for(child.tightest_limit());
        if bytes > most {
            return Err(parent.hopeless("reserve", self.reserve, most).into());
        }
        let claim = [Claim::reserved(child.id, bytes as isize)];
        let mut reserve = |need: &Need<'_>, terms| {
            lender.offer(need, terms, |offer| {
                offer.state.try_claim(&claim, arrival)?;
                Ok(Loan::default())
            })
        };
        let need = Need::new(parent.id, arrival, self.reserve);
        parent.try_serve("reserve", &need, &mut reserve, hooks)
    }
}

impl IntoFuture for ChildBuilder {
    type Output = Result<Pool>;
    type IntoFuture = Waiting<Pool>;

    fn into_future(self) -> Waiting<Pool> {
        let (parent, child) = (self.parent.clone(), self.open());
        Waiting::new(parent.state(), move |arrival, hooks| {
            self.try_reserve(child.state(), arrival, hooks)?;
            Ok(child.clone())
        })
    }
}
