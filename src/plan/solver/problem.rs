//! What the solver is given, and what it gives back.

/// A block to place. It lives in `[lower, upper)`, which is not empty.
#[derive(Clone, Copy, Debug)]
pub(in crate::plan) struct Item {
    pub lower: u64,
    pub upper: u64,
    /// May be zero: such an item overlaps nothing and adds no height.
    pub size: u64,
    /// A power of two.
    pub alignment: u64,
    /// An offset that must be kept. It is aligned, and clashes with no other fixed item.
    pub fixed: Option<u64>,
}

/// A plan.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::plan) struct Solution {
    /// One for each item, in the same order.
    pub offsets: Vec<u64>,
    /// The largest `offset + size`.
    pub height: u64,
    /// Whether it is proven that no plan is lower.
    pub optimal: bool,
}
