//! Finding, splitting and merging the ranges of one heap. Integers only: no lock and no device.

#![forbid(unsafe_code)]

// In order: each uses only those before it.
mod classes;
mod grid;

mod chain;
mod recent;

mod index;

pub(super) use classes::NodeId;
pub(crate) use grid::Grid;
pub(super) use index::Index;
