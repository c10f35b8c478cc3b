//! The orders in which blocks are offered a place.
//!
//! Large and long-lived blocks are hard to fit in later, so they go first. A block's *urgency* is its
//! priority: the logarithm of its size, its lifetime or their product.

use super::part::Block;

/// Urgency is logarithmic, and this much more of it stands for a block twice as large.
pub(super) const DOUBLING: u32 = 1 << 16;

/// What makes a block large. Each is the best choice for some problems.
#[derive(Clone, Copy)]
pub(super) enum Measure {
    Area,
    Size,
    Lifetime,
}

impl Measure {
    pub const ALL: [Self; 3] = [Self::Area, Self::Size, Self::Lifetime];

    pub fn urgency(self, block: &Block) -> u32 {
        /// Leaves the other dimension just enough say to break ties.
        const TIE_BREAK: u32 = 1024;

        let (size, lifetime) = (log2(block.size), log2(block.span.len()));
        match self {
            Self::Area => size + lifetime,
            Self::Size => size + lifetime / TIE_BREAK,
            Self::Lifetime => lifetime + size / TIE_BREAK,
        }
    }
}

/// Each block's place in the order of falling urgency. Ties keep their order.
pub(super) fn ranks(urgencies: &[u32]) -> Vec<u32> {
    let mut keys: Vec<u64> =
        (0..).zip(urgencies).map(|(block, &urgency)| u64::from(!urgency) << 32 | block).collect();
    keys.sort_unstable();
    let mut ranks = vec![0; keys.len()];
    for (rank, key) in (0..).zip(keys) {
        ranks[key as u32 as usize] = rank;
    }
    ranks
}

/// The logarithm in units of [`DOUBLING`], linear between powers of two.
pub(super) fn log2(value: u64) -> u32 {
    let whole = value.ilog2();
    let mantissa = (u128::from(value) * u128::from(DOUBLING)) >> whole;
    whole * DOUBLING + (mantissa as u32 - DOUBLING)
}
