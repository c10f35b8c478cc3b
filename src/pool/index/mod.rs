//! The free-range index: which offsets are taken, and a fit among the rest in constant time.
//!
//! ```text
//! 0 │ taken │ free │ taken │    gap    │ free │ taken │  top  │ end
//! ```
//!
//! Every range is a node in a chain ordered by offset. A *gap* stands for addresses that the index
//! has not been given, so every free range is backed by memory. The *top* is the free range below
//! the end; it may be empty, and is used last. Any other free range is filed by size class in one
//! *list*. Lists keep apart ranges that not everyone may use, and neighbours merge only within one.

#![deny(unsafe_code)]

mod chain;
mod check;
mod classes;
mod fit;
mod gaps;
mod grid;

pub(super) use chain::{COMMON, ListId, NodeId};
pub(super) use fit::{Index, Spot};
pub(super) use gaps::Idle;
pub(super) use grid::Grid;
