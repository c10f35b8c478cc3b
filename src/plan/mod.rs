//! Plans: every offset of a repeating workload chosen ahead of time, and served by lookup.
//!
//! ```text
//! Trace ─► Planner ─► Plan ─► PlannedArena ─► a PlannedBlock for each allocation
//! ```
//!
//! Most programs need only those types, which the crate's root re-exports.

mod offsets;
mod planner;
mod serve;
mod solver;

pub use offsets::Plan;
pub use planner::Planner;
pub use serve::{Planned, PlannedArena, PlannedBlock};
