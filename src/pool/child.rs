//! Child pools.

#![forbid(unsafe_code)]

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::account::Account;
use super::core::Core;
use super::handle::Pool;
use crate::error::{Error, ErrorKind, Result, Size, error};

/// A freed block tells nobody, so the first child in line looks for room this often.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// Options for a child pool: a [`Pool`] with a limit and figures of its own, which takes its pages
/// from its parent's as it needs them.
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
        self.core.account.lender.unreserve(self.core.account.id, 0);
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

    /// How long [`build`](Self::build) may wait for the room to reserve. The children of one parent
    /// get it in the order in which they asked.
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
        let parent = self.parent.core.clone();
        let account = Account::child(&parent.account, self.limit, self.for_graphs);
        if self.reserve > 0 {
            self.reserve_for(&account).inspect_err(|error| parent.account.note_failure(error))?;
        }
        let (family, tracking) = (parent.family.clone(), parent.tracking);
        Ok(Pool { core: Arc::new(Core::new(account, family, Some(parent), tracking)) })
    }

    fn reserve_for(&self, child: &Account) -> Result<()> {
        let Core { account: parent, waiting, .. } = &*self.parent.core;
        let (lender, id, wanted) =
            (&parent.lender, parent.lender.device().id(), Size(self.reserve));
        let whole = lender.page.outward(0..self.reserve).end;
        let bytes = whole.min(lender.budget_for(self.limit)).max(self.reserve);
        let check_possible = || match lender.budget_for(child.tightest_limit()) {
            most if bytes > most => {
                let why = format!("no more than {} could ever be had", Size(most));
                let error = error!(OutOfMemory, "{id}: cannot reserve {wanted}: {why}");
                Err(error.with_sizes(self.reserve, Some(parent.stats().live_bytes), Some(most)))
            }
            _ => Ok(()),
        };
        check_possible()?;

        // A request that finds room does not read the clock, which can be a system call.
        let deadline = LazyCell::new(|| Instant::now().checked_add(self.wait));
        let attempt = || lender.reserve(parent.id, child.id, bytes);
        let should_wait = |result: &Result<()>| {
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
                && deadline.is_none_or(|deadline| Instant::now() < deadline)
        };
        // Only those that have to wait get in line, so a slow attempt holds up nobody.
        let with_hooks = || parent.with_hooks("reserve", self.reserve, attempt);
        let tried = match waiting.is_empty().then(with_hooks) {
            Some(result) if !should_wait(&result) => return result,
            tried => tried,
        };
        let _first = waiting.join(*deadline).ok_or_else(|| self.behind_others(parent))?;
        let mut result = tried.unwrap_or_else(with_hooks);
        while should_wait(&result) {
            std::thread::sleep(LOOK_AGAIN);
            check_possible()?;
            result = attempt().map_err(|refusal| parent.explain("reserve", refusal, self.reserve));
        }
        result
    }

    fn behind_others(&self, parent: &Account) -> Error {
        let (id, wanted) = (parent.lender.device().id(), Size(self.reserve));
        let ((live_text, live), limit) = (parent.describe_live(), parent.tightest_limit());
        let error = error!(
            OutOfMemory,
            "{id}: cannot reserve {wanted}: earlier reservations are still waiting, {live_text}, and the limit is {}",
            Size(limit)
        );
        error.with_sizes(self.reserve, Some(live), Some(limit))
    }
}
