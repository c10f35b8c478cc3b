//! Alignment, and all the rounding of sizes and addresses, checked for overflow.
//!
//! The *bump step* is the arena's whole fast path: add a length to the cursor, check that against
//! the end, and round it up.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::Range;

use crate::error::{Result, error};

/// A power of two that addresses and sizes are rounded to.
///
/// ```
/// use device_arena::Alignment;
///
/// assert_eq!(Alignment::DEFAULT.round_up(1000), Some(1024));
/// assert_eq!(Alignment::new(64)?.round_down(1000), 960);
/// assert_eq!(Alignment::DEFAULT.round_up(usize::MAX), None);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Alignment {
    mask: usize,
}

impl Alignment {
    /// 256 bytes: what GPU libraries ask of their operands, and a multiple of every SIMD width.
    pub const DEFAULT: Self = Self::from_log2(8);

    /// One byte: asks for no more than the device gives every block.
    pub const ONE: Self = Self::from_log2(0);

    /// An alignment of `bytes`.
    ///
    /// # Errors
    /// `InvalidInput` unless `bytes` is a power of two.
    pub fn new(bytes: usize) -> Result<Self> {
        if !bytes.is_power_of_two() {
            return Err(error!(InvalidInput, "alignment {bytes} is not a power of two"));
        }
        Ok(Self { mask: bytes - 1 })
    }

    #[inline]
    pub(crate) const fn from_log2(log2: u32) -> Self {
        Self { mask: (1 << log2) - 1 }
    }

    /// The alignment in bytes.
    #[inline]
    pub const fn get(self) -> usize {
        self.mask + 1
    }

    /// Whether `value` is a multiple of the alignment.
    #[inline]
    pub const fn is_aligned(self, value: usize) -> bool {
        value & self.mask == 0
    }

    /// The greatest multiple that is not above `value`.
    #[inline]
    pub const fn round_down(self, value: usize) -> usize {
        value & !self.mask
    }

    /// The least multiple that is not below `value`, or `None` if that overflows.
    #[inline]
    pub const fn round_up(self, value: usize) -> Option<usize> {
        match value.checked_add(self.mask) {
            Some(sum) => Some(self.round_down(sum)),
            None => None,
        }
    }

    /// The distance from `value` up to the next multiple.
    #[inline]
    pub(crate) const fn padding(self, value: usize) -> usize {
        value.wrapping_neg() & self.mask
    }

    /// The whole units that `range`, which lies within a device's capacity, touches.
    pub(crate) fn outward(self, range: Range<usize>) -> Range<usize> {
        let start = self.round_down(range.start);
        if range.is_empty() {
            return start..start;
        }
        start..range.end.saturating_add(self.padding(range.end))
    }

    /// The whole units inside `range`.
    pub(crate) fn inward(self, range: Range<usize>) -> Range<usize> {
        let end = self.round_down(range.end);
        self.round_up(range.start).map_or(end, |start| start.min(end))..end
    }

    /// The first aligned range of `len` bytes at or after `from`, or `None` if that overflows.
    pub(crate) fn place(self, from: usize, len: usize) -> Option<Range<usize>> {
        let start = self.round_up(from)?;
        Some(start..start.checked_add(len)?)
    }

    /// The bump step: the cursor after `len` bytes, or `None` if that is beyond `end`. A cursor of
    /// 0 may give `None` too.
    ///
    /// `cursor` and `end` are aligned, so whatever fits also fits once rounded. Rounding the last
    /// byte, not the one after it, takes one instruction.
    #[inline(always)]
    pub(crate) const fn bump(self, cursor: usize, end: usize, len: usize) -> Option<usize> {
        match cursor.wrapping_sub(1).checked_add(len) {
            Some(last) if last < end => Some((last | self.mask) + 1),
            _ => None,
        }
    }
}

impl Default for Alignment {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl fmt::Display for Alignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

impl fmt::Debug for Alignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Alignment({self})")
    }
}

/// `offset..offset + len`, if that ends at or before `size`.
pub(crate) fn within(offset: usize, len: usize, size: usize) -> Result<Range<usize>> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(offset..end),
        _ => Err(error!(
            InvalidInput,
            "{len} bytes at offset {offset} do not lie within {size} bytes"
        )),
    }
}
