//! The exact search: builds a plan within a capacity from the bottom up, or proves there is none.
//!
//! If any plan fits, then so does one in which no block can move down, and only those are tried.
//! Such a plan can be built by asking, again and again, whether a given block lies on the floor of
//! a given valley of the skyline.
//!
//! - `board` holds the partial plan and undoes steps.
//! - `valley` works out what can happen in one valley.
//! - `attempt` picks the question to ask, and backtracks.

mod attempt;
mod board;
mod valley;

pub(super) use attempt::{Outcome, Search};
