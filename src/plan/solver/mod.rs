//! Chooses an offset for every block of a trace, so that the plan is as low as possible.
//!
//! Think of each block as a rectangle, with time across and offset up. It can slide only up and
//! down, and may overlap no other. The *height* of a plan is the memory that it needs.
//!
//! ```text
//!   offset
//!     ^     ccccccc
//!     |   aaaa  bbbbbb        ddd eeee
//!     |   aaaa  bbbbbb      fffffff
//!     +---------------------------------> time
//!         `- one part -'    `- another -'
//! ```
//!
//! The problem is NP-hard and no one method suits every size of it. It is cut into *parts* that
//! share no moment in time, each part gets a greedy plan, and then four methods take turns on
//! whichever part is highest (`schedule`, `improver`):
//!
//! - `greedy` packs the whole part again in another order. It scales to millions of blocks.
//! - `repair` moves the highest blocks down and finds new places for those that they displace.
//! - `search` is exact. It solves tight problems of some hundreds of blocks, and raises the bound.
//! - `fuse` joins blocks that fit together exactly, until the search can solve what is left.
//!
//! A problem too large to wait for a greedy plan gets one from `sweep` first. One in which blocks
//! have gaps is turned by `gaps` into a series of problems without any.
//!
//! A turn lasts a number of steps, its *work*, and never a time. So the same input goes through the
//! same plans on any machine, and a timeout only decides where that stops.

#![forbid(unsafe_code)]

mod bound;
mod ceiling;
mod fuse;
mod gaps;
mod greedy;
mod improver;
mod meter;
mod order;
mod part;
mod problem;
mod random;
mod repair;
mod schedule;
mod search;
mod skyline;
mod sweep;
#[cfg(test)]
mod tests;
mod waiting;

use std::time::Instant;

pub(super) use self::gaps::{Piece, Pieces};
use self::meter::Meter;
pub(super) use self::problem::{Item, Solution};

/// When to stop.
#[derive(Clone, Copy, Debug)]
pub(super) struct Goal {
    /// Stop at the first plan that is no higher. Without it, look for the lowest.
    pub capacity: Option<u64>,
    /// The first plan is always finished, however late that is.
    pub deadline: Option<Instant>,
}

/// Why there is no plan within the capacity.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// It is proven that there is none.
    CannotFit,
    /// There may be one, but the deadline came first.
    OutOfTime { best_height: u64 },
}

/// Plans `items`, of which those with gaps are listed in `pieces`. From the first plan on,
/// `progress` is given the best height so far whenever it improves, and several times a second in
/// between.
///
/// The caller sees to it that there are at most 2^24 items, and that the largest fixed offset plus
/// all sizes and alignments is below 2^63. The arithmetic in this folder relies on both.
pub(super) fn solve(
    items: &[Item],
    pieces: &Pieces,
    goal: &Goal,
    progress: &mut dyn FnMut(u64),
) -> Result<Solution, Failure> {
    let mut meter = Meter::new(goal.deadline, progress);
    let solution = match pieces.is_empty() {
        true => schedule::run(items, goal.capacity, &mut meter),
        false => gaps::run(items, pieces, goal.capacity, &mut meter),
    };
    let solution = solution.ok_or(Failure::CannotFit)?;
    meter.report(solution.height);
    if goal.capacity.is_some_and(|capacity| solution.height > capacity) {
        return Err(Failure::OutOfTime { best_height: solution.height });
    }
    Ok(solution)
}
