//! The offsets at which a block may start.

#![forbid(unsafe_code)]

use crate::align::Alignment;

/// The offsets that, plus `phase`, are multiples of `period`.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub period: usize,
    phase: usize,
}

impl Grid {
    /// The offsets whose addresses are aligned, on a device that starts at `base`.
    pub fn aligned(base: usize, alignment: Alignment) -> Self {
        Self { period: alignment.get(), phase: base - alignment.round_down(base) }
    }

    /// The first one from `offset` on.
    pub fn next(self, offset: usize) -> Option<usize> {
        Some(offset.checked_add(self.phase)?.checked_next_multiple_of(self.period)? - self.phase)
    }

    /// The last one up to `offset`.
    pub fn previous(self, offset: usize) -> Option<usize> {
        offset.checked_sub(offset.checked_add(self.phase)? % self.period)
    }
}
