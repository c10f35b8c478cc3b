//! Plans: every offset of a repeating workload chosen ahead of time, and served by lookup.
//!
//! Most programs need only what the crate's root re-exports. The rest is options and owners.

mod offsets;
mod planner;
mod serve;
mod solver;

pub use offsets::Plan;
pub use planner::Planner;
pub use serve::{Planned, PlannedArena, PlannedBlock};
