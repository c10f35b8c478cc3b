//! From a trace to a plan.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Plan;
use super::solver::{self, Failure, Goal, Item, Piece};
use crate::align::Alignment;
use crate::error::{Error, Result, Size, error};
use crate::trace::{Lifetime, Trace};

/// Options for planning. The same trace and options give the same plan, unless the timeout cuts in.
///
/// ```
/// use device_arena::{ErrorKind, Lifetime, Planner, Trace};
///
/// let trace = Trace::new([Lifetime::new("a", 0..2, 1024), Lifetime::new("b", 1..3, 1024)])?;
/// assert_eq!(Planner::new().capacity(2048).plan(&trace)?.height(), 2048);
/// assert_eq!(Planner::new().capacity(2047).plan(&trace).unwrap_err().kind(), ErrorKind::CannotFit);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Planner {
    alignment: Alignment,
    capacity: Option<usize>,
    timeout: Duration,
}

impl Default for Planner {
    fn default() -> Self {
        Self { alignment: Alignment::DEFAULT, capacity: None, timeout: Duration::from_secs(10) }
    }
}

impl Planner {
    /// Looks for the lowest plan at alignment 256, for up to ten seconds.
    pub fn new() -> Self {
        Self::default()
    }

    /// The least alignment of every block.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = alignment;
        self
    }

    /// Stops at the first plan that fits in `bytes`.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// How long to take. A first plan is always finished, which for the most blocks takes seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Chooses an offset for each block that has none. Aliases get the offset of their block.
    ///
    /// To serve several recordings with one plan, plan [`Trace::covering`] them.
    ///
    /// # Errors
    /// With a capacity, `CannotFit` if it is proven that no plan fits, and `TimedOut` if none was
    /// found in time. `InvalidInput` if a fixed offset is misaligned; `Overflow` if the aligned
    /// sizes sum to more than 63 bits.
    pub fn plan(self, trace: &Trace) -> Result<Plan> {
        self.plan_with_progress(trace, |_| {})
    }

    /// As [`plan`](Self::plan), and gives `progress` the best height several times a second.
    ///
    /// # Errors
    /// As [`plan`](Self::plan).
    pub fn plan_with_progress(
        self,
        trace: &Trace,
        mut progress: impl FnMut(usize),
    ) -> Result<Plan> {
        let goal = Goal {
            capacity: self.capacity.map(|bytes| bytes as u64),
            deadline: Instant::now().checked_add(self.timeout),
        };
        // A finished plan that is planned again stays as it is, and so keeps its alignment.
        let is_finished = || trace.blocks().iter().all(|block| block.offset().is_some());
        let kept = trace.plan_alignment.filter(|_| is_finished());
        let alignment = kept.map_or(self.alignment, |kept| kept.max(self.alignment));
        let allocations = trace.allocations();
        trace.check_total(alignment)?;
        trace.check_offsets(alignment)?;
        let item = |block: &Lifetime| Item {
            lower: block.lower(),
            upper: block.upper(),
            size: block.size() as u64,
            alignment: block.alignment_at_least(alignment).get() as u64,
            fixed: block.offset().map(|offset| offset as u64),
        };
        let items: Vec<_> = allocations.blocks().iter().map(item).collect();
        let piece = |(time, bytes): crate::trace::Piece| Piece {
            time,
            bytes: bytes.start as u64..bytes.end as u64,
        };
        let pieces = (allocations.blocks().iter().enumerate())
            .filter(|(_, block)| !block.gaps().is_empty())
            .map(|(at, block)| (at, block.pieces().map(piece).collect()))
            .collect();
        let mut progress = |height| progress(height as usize);
        let solution = solver::solve(&items, &pieces, &goal, &mut progress)
            .map_err(|failure| self.explain(failure, trace, alignment))?;
        drop((items, pieces));
        let offset = |at| solution.offsets[trace.allocation_of(at)] as usize;
        let offsets: Vec<_> = (0..trace.blocks().len()).map(offset).collect();
        // This checks the solver's work, on which the soundness of serving thus does not rest.
        let mut placed = trace.with_offsets(&offsets)?;
        placed.plan_alignment = (alignment > Alignment::ONE).then_some(alignment);
        let mut plan = Plan::from_trace(placed)?;
        plan.proven = solution.optimal;
        Ok(plan)
    }

    fn explain(self, failure: Failure, trace: &Trace, alignment: Alignment) -> Error {
        let (capacity, peak) = (Size(self.capacity.unwrap_or(0)), Size(trace.live_peak()));
        match failure {
            Failure::CannotFit => error!(
                CannotFit,
                "the blocks cannot fit in {capacity} at alignment {alignment}: no such plan \
                 exists; their live peak is {peak}"
            ),
            Failure::OutOfTime { best_height } => error!(
                TimedOut,
                "a plan within {capacity} was not found in time, though one may exist: the lowest \
                 found needs {}; try a longer timeout",
                Size(best_height as usize)
            ),
        }
    }
}
