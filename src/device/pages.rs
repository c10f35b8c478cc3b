//! Which pages of a device are held, and how many to take at a time.

#![forbid(unsafe_code)]

use std::ops::Range;

use rangemap::RangeSet;

use super::DeviceId;
use crate::align::Alignment;
use crate::error::{Result, Size, error};

/// 2 MiB: a huge page on the host, and the unit of a GPU's mappings.
pub(crate) const HUGE_PAGE: Alignment = Alignment::from_log2(21);

/// A set of byte ranges, with its total and the length of its prefix at hand.
#[derive(Debug, Default)]
pub(crate) struct Held {
    ranges: RangeSet<usize>,
    bytes: usize,
    prefix: usize,
}

impl Held {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Everything below this offset is held.
    #[inline]
    pub fn prefix(&self) -> usize {
        self.prefix
    }

    /// The unbroken held range that contains `offset`.
    pub fn around(&self, offset: usize) -> Option<Range<usize>> {
        self.ranges.get(&offset).cloned()
    }

    /// The parts of `range` that are not held.
    pub fn missing(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.ranges.gaps(range).collect()
    }

    /// The parts of `range` that are held.
    pub fn present(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = range;
        let parts = self.ranges.overlapping(range);
        parts
            .map(move |part| part.start.max(start)..part.end.min(end))
            .filter(|part| !part.is_empty())
    }

    pub fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.bytes += range.len() - self.count(range.clone());
            self.ranges.insert(range);
            self.prefix = self.around(0).map_or(0, |first| first.end);
        }
    }

    pub fn remove(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.bytes -= self.count(range.clone());
            self.prefix = self.prefix.min(range.start);
            self.ranges.remove(range);
        }
    }

    /// How many bytes of `range` are held.
    pub fn count(&self, range: Range<usize>) -> usize {
        self.present(range).map(|part| part.len()).sum()
    }
}

/// A comfortable end for growth that must reach `end`: a power of two while that is small, and
/// then a whole number of huge pages.
pub(crate) fn round_growth(end: usize) -> usize {
    if end < HUGE_PAGE.get() { end.next_power_of_two() } else { HUGE_PAGE.outward(0..end).end }
}

/// The error that every device gives for growth beyond its capacity.
pub(crate) fn check_capacity(id: DeviceId, size: usize, capacity: usize) -> Result<()> {
    if size > capacity {
        let (size, capacity) = (Size(size), Size(capacity));
        return Err(error!(OutOfMemory, "{id}: cannot reserve {size}: the capacity is {capacity}"));
    }
    Ok(())
}

/// Claims `default` bytes of addresses or, where the system is short of them, about half of what
/// it has left, so that the rest of the process can go on allocating. Dropping a `T` gives its
/// addresses back.
pub(crate) fn claim_default<T>(
    default: usize,
    unit: Alignment,
    claim: impl Fn(usize) -> Result<T>,
) -> Result<T> {
    let mut size = default;
    loop {
        match claim(size) {
            Ok(claimed) if size == default || size < 2 * unit.get() => return Ok(claimed),
            Ok(probe) => {
                drop(probe);
                tracing::debug!(available = size, "address space is short: claiming half of it");
                return claim(unit.round_down(size / 2));
            }
            Err(error) if size <= unit.get() => return Err(error),
            Err(_) => size = unit.round_down(size - size / 8 - 1).max(unit.get()),
        }
    }
}
