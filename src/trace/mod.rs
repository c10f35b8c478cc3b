//! Traces: the lifetimes and sizes of a workload's blocks, in memory and as CSV.

#![forbid(unsafe_code)]

mod columns;
mod lifetime;
mod read;
mod record;
mod sequence;
mod validate;
mod write;

pub use lifetime::Lifetime;
pub use sequence::{Step, Trace};
