//! Finding, splitting and merging the ranges of one heap. Integers only: no lock and no device.

#![forbid(unsafe_code)]

mod classes;
mod grid;
mod index;

pub(super) use classes::NodeId;
pub(crate) use grid::Grid;
pub(super) use index::Index;
