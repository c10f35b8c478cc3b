//! Lowers a plan by local moves: a block that is too high takes the cheapest place further down,
//! and the blocks that it evicts do the same, until all have a place or patience runs out.
//!
//! Such a chain touches only the blocks near the trouble and can be undone alone, so a long trace
//! with many tight spots is mended one spot at a time.
//!
//! - `descent` chooses the blocks to move and how far.
//! - `chain` moves them.
//! - `neighbours` finds the blocks that may be in the way.

mod chain;
mod descent;
mod neighbours;

pub(super) use descent::Descent;
pub(super) use neighbours::Neighbours;
