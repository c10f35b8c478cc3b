//! Chooses an offset for every block of a trace, so that the plan is as low as possible.
//!
//! The problem is NP-hard and no one method suits every size of it. It is cut into parts that share
//! no moment in time, each part gets a greedy plan, and then three methods take turns on whichever
//! part is highest (`schedule`, `improver`):
//!
//! - `greedy` packs the whole part again in another order. It scales to millions of blocks.
//! - `repair` moves the highest blocks down and finds new places for those that they displace.
//! - `search` is exact. It solves tight problems of some hundreds of blocks, and raises the bound.
//!
//! Turns are measured in work, never in time, so the clock can only cut the sequence short.

#![forbid(unsafe_code)]

mod bound;
mod greedy;
mod improver;
mod meter;
mod order;
mod part;
mod random;
mod repair;
mod schedule;
mod search;
mod skyline;
#[cfg(test)]
mod tests;
mod waiting;

use std::time::Instant;

/// A block to place. It lives in `[lower, upper)`, which is not empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    pub lower: u64,
    pub upper: u64,
    /// May be zero: such an item overlaps nothing and adds no height.
    pub size: u64,
    /// A power of two.
    pub alignment: u64,
    /// An offset that must be kept. It is aligned, and clashes with no other fixed item.
    pub fixed: Option<u64>,
}

/// When to stop.
#[derive(Clone, Copy, Debug)]
pub(super) struct Goal {
    /// Stop at the first plan that is no higher. Without it, look for the lowest.
    pub capacity: Option<u64>,
    /// The first plan is always finished, however late that is.
    pub deadline: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Solution {
    /// One for each item, in the same order.
    pub offsets: Vec<u64>,
    /// The largest `offset + size`.
    pub height: u64,
    /// Whether it is proven that no plan is lower.
    pub optimal: bool,
}

/// Why there is no plan within the capacity.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// It is proven that there is none.
    CannotFit,
    /// There may be one, but the deadline came first.
    OutOfTime { best_height: u64 },
}

/// Plans `items`. From the first plan on, `progress` is given the best height so far whenever it
/// improves, and several times a second in between.
///
/// The caller sees to it that there are at most 2^24 items, and that the largest fixed offset plus
/// all sizes and alignments is below 2^63. The arithmetic in this folder relies on both.
pub(super) fn solve(
    items: &[Item],
    goal: &Goal,
    progress: &mut dyn FnMut(u64),
) -> Result<Solution, Failure> {
    schedule::run(items, goal, progress)
}
