//! Which pages of a device are held, and how many to take at a time.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use super::DeviceId;
use crate::align::Alignment;
use crate::error::{Result, Size, error};
use crate::sync::ForkDelay;

/// 2 MiB: a huge page on the host, and the unit of a GPU's mappings.
pub(crate) const HUGE_PAGE: Alignment = Alignment::from_log2(21);

/// A set of byte ranges, with its total and the length of its prefix at hand.
#[derive(Debug, Default)]
pub(crate) struct Held {
    /// The end of each unbroken run, by its start.
    runs: BTreeMap<usize, usize>,
    bytes: usize,
}

impl Held {
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Everything below this offset is held.
    pub fn prefix(&self) -> usize {
        self.runs.get(&0).copied().unwrap_or(0)
    }

    /// The unbroken held range that contains `offset`.
    pub fn around(&self, offset: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.runs.range(..=offset).next_back()?;
        (offset < end).then_some(start..end)
    }

    /// The whole hole, up to `end`, around `range`, of which nothing is held.
    pub fn hole_around(&self, range: Range<usize>, end: usize) -> Range<usize> {
        let below = self.runs.range(..range.start).next_back().map_or(0, |(_, &end)| end);
        below..self.runs.range(range.start..).next().map_or(end, |(&start, _)| start)
    }

    /// The parts of `range` that are not held.
    pub fn missing(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let mut from = range.start;
        let parts = self.present(range.clone()).chain(std::iter::once(range.end..range.end));
        let holes = parts.map(|part| std::mem::replace(&mut from, part.end)..part.start);
        holes.filter(|hole| !hole.is_empty()).collect()
    }

    /// The parts of `range` that are held.
    pub fn present(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let first = self.around(range.start).map_or(range.start, |run| run.start);
        let runs = self.runs.range(first..range.end.max(first));
        runs.map(move |(&start, &end)| start.max(range.start)..end.min(range.end))
            .filter(|part| !part.is_empty())
    }

    pub fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.remove(range.clone());
            self.bytes += range.len();
            let below = range.start.checked_sub(1).and_then(|at| self.around(at));
            let end = self.runs.remove(&range.end).unwrap_or(range.end);
            self.runs.insert(below.map_or(range.start, |run| run.start), end);
        }
    }

    pub fn remove(&mut self, range: Range<usize>) {
        while !range.is_empty()
            && let Some((&start, &end)) = self.runs.range(..range.end).next_back()
            && end > range.start
        {
            self.bytes -= end.min(range.end) - start.max(range.start);
            if end > range.end {
                self.runs.insert(range.end, end);
            }
            match start < range.start {
                true => self.runs.insert(start, range.start),
                false => self.runs.remove(&start),
            };
        }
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
        let (wanted, most) = (Size(size), Size(capacity));
        let error = error!(OutOfMemory, "{id}: cannot reserve {wanted}: the capacity is {most}");
        return Err(error.with_sizes(size, None, None));
    }
    Ok(())
}

/// The error for growth past the end that [`Extension::confine`](super::Extension::confine) set.
pub(crate) fn check_confinement(id: DeviceId, size: usize, end: usize) -> Result<()> {
    if size > end {
        let (wanted, most) = (Size(size), Size(end));
        let error = error!(OutOfMemory, "{id}: cannot reserve {wanted}: the limit is {most}");
        return Err(error.with_sizes(size, None, Some(end)));
    }
    Ok(())
}

/// Claims half of `most` bytes of addresses or, where the system has fewer, about half of what it
/// has left, so that the rest of the process can go on allocating. Dropping a `T` gives its
/// addresses back.
pub(crate) fn claim_half<T>(
    most: usize,
    unit: Alignment,
    claim: impl Fn(usize) -> Result<T>,
) -> Result<T> {
    // The search takes all the addresses that it finds, which would mislead one beside it.
    static SEARCH: Mutex<()> = Mutex::new(());
    let mut size = most;
    let claimed = {
        let _no_fork = ForkDelay::new();
        let _alone = SEARCH.lock();
        loop {
            match claim(size) {
                Ok(least) if size < 2 * unit.get() => break Ok(least),
                Ok(all) => {
                    drop(all);
                    break claim(unit.round_down(size / 2));
                }
                Err(error) if size <= unit.get() => break Err(error),
                Err(_) => size = unit.round_down(size - size / 8 - 1).max(unit.get()),
            }
        }
    };
    if size < most {
        tracing::debug!(available = size, "address space is short: claiming half of it");
    }
    claimed
}
