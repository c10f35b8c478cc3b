//! Finding, splitting and merging the ranges of one heap. Integers only: no lock and no device.

#![forbid(unsafe_code)]

mod chain;
mod classes;
mod index;
mod recent;

pub(in crate::pool) use classes::NodeId;
pub(super) use index::Index;
