//! A finished plan.

#![forbid(unsafe_code)]

use std::path::Path;

use crate::align::Alignment;
use crate::error::{Result, error};
use crate::trace::Trace;

/// A [`Trace`] in which every block has an offset, and no two that are live together overlap.
///
/// ```
/// use device_arena::{Lifetime, Plan, Planner, Trace};
///
/// let trace = Trace::new([
///     Lifetime::new("input", 0..2, 1024),
///     Lifetime::new("hidden", 1..3, 4096),
///     Lifetime::new("output", 2..4, 1024),
/// ])?;
/// let plan = Planner::new().plan(&trace)?;
/// assert_eq!((plan.height(), plan.is_optimal()), (5120, true));
///
/// let mut file = Vec::new();
/// plan.trace().write(&mut file)?;
/// assert_eq!(Plan::from_trace(Trace::read(&file[..])?)?.height(), 5120);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    trace: Trace,
    height: usize,
    lower_bound: usize,
    pub(super) proven: bool,
}

impl Plan {
    /// The plan that a trace's own offsets make. That they do not clash is true of every trace.
    ///
    /// # Errors
    /// `InvalidInput` if a block has no offset.
    pub fn from_trace(trace: Trace) -> Result<Self> {
        let mut height = 0;
        for (at, block) in trace.blocks().iter().enumerate() {
            let offset = block.offset().ok_or_else(|| {
                error!(
                    InvalidInput,
                    "{} has no offset, so this is a trace and not yet a plan",
                    trace.name(at)
                )
            })?;
            if block.size() > 0 {
                height = height.max(offset + block.size());
            }
        }
        Ok(Self { height, lower_bound: trace.live_peak(), proven: false, trace })
    }

    /// Reads and validates the file at `path`.
    ///
    /// # Errors
    /// As [`Trace::load`] and [`Plan::from_trace`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_trace(Trace::load(path)?)
    }

    /// The blocks with their offsets, in the order that they were given. Write this to store the
    /// plan.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The bytes that the plan needs.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The trace's live peak, which no plan can go below.
    pub fn lower_bound(&self) -> usize {
        self.lower_bound
    }

    /// The alignment that the memory under the plan must have: the greatest that a block needs
    /// or that the planner was asked for. A file keeps it.
    pub fn alignment(&self) -> Alignment {
        let own = self.trace.blocks().iter().filter_map(|block| block.alignment());
        own.chain(self.trace.plan_alignment).fold(Alignment::ONE, Alignment::max)
    }

    /// Whether it is proven that no plan is lower. Alignment can put that above the lower bound; a
    /// file does not keep such a proof.
    pub fn is_optimal(&self) -> bool {
        self.proven || self.height == self.lower_bound
    }
}
