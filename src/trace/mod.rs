//! Traces: the lifetimes and sizes of a workload's blocks, in memory and as CSV.
//!
//! A [`Trace`] is a list of [`Lifetime`]s. A pool records one, or you read or build it, and a
//! [`Planner`](crate::Planner) then gives each block an offset.

#![forbid(unsafe_code)]

mod aliases;
mod clashes;
mod cover;
mod excerpt;
mod file;
mod lifetime;
mod number_set;
mod record;
mod sequence;
mod validate;

pub use lifetime::{Lifetime, Piece};
pub(crate) use number_set::NumberSet;
pub use sequence::{Step, Trace};
