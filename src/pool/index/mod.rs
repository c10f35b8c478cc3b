//! The free-range index: which offsets are taken, and a fit among the rest in constant time.
//!
//! Every range, taken or free, is a node in a chain ordered by offset, which ends in the *top*:
//! all the offsets above the last taken range. A free range is also in one *list*, filed by size
//! class. Lists keep apart ranges that different streams may use; neighbours merge only within
//! one list.

#![forbid(unsafe_code)]

mod chain;
mod classes;
mod ranges;

pub(super) use chain::{COMMON, ListId, NodeId};
pub(super) use ranges::{Index, Spot};
