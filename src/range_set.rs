//! A set of integers, kept as unbroken runs: which bytes of a device are held, for example.
//!
//! `rangemap` has such a set too, but it cannot find a run by its length, and keeps no total.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Runs that never touch, found by place or by length in logarithmic time.
#[derive(Clone, Debug, Default)]
pub(crate) struct RangeSet {
    /// The end of each run, by its start.
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each run.
    by_len: BTreeSet<(usize, usize)>,
    total: usize,
}

impl RangeSet {
    /// The sum of the runs' lengths.
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn runs(&self) -> usize {
        self.ends.len()
    }

    /// Everything below this is in the set.
    pub fn prefix(&self) -> usize {
        self.ends.get(&0).copied().unwrap_or(0)
    }

    /// The runs, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.ends.iter().map(|(&start, &end)| start..end)
    }

    /// The runs of at least `len`, shortest first.
    pub fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.by_len.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    pub fn longest(&self) -> Range<usize> {
        self.at_least(0).next_back().unwrap_or_default()
    }

    /// The run that contains `at`.
    pub fn around(&self, at: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.ends.range(..=at).next_back()?;
        (at < end).then_some(start..end)
    }

    /// The whole hole, up to `end`, around `range`, of which nothing is in the set.
    pub fn hole_around(&self, range: Range<usize>, end: usize) -> Range<usize> {
        let below = self.ends.range(..range.start).next_back().map_or(0, |(_, &end)| end);
        below..self.ends.range(range.start..).next().map_or(end, |(&start, _)| start)
    }

    /// The parts of `range` that are in the set.
    pub fn present(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let first = self.around(range.start).map_or(range.start, |run| run.start);
        let runs = self.ends.range(first..range.end.max(first));
        runs.map(move |(&start, &end)| start.max(range.start)..end.min(range.end))
            .filter(|part| !part.is_empty())
    }

    /// How much of `range` is in the set.
    pub fn count(&self, range: Range<usize>) -> usize {
        self.present(range).map(|part| part.len()).sum()
    }

    /// The parts of `range` that are not in the set.
    pub fn missing(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let mut from = range.start;
        let parts = self.present(range.clone()).chain(std::iter::once(range.end..range.end));
        let holes = parts.map(|part| std::mem::replace(&mut from, part.end)..part.start);
        holes.filter(|hole| !hole.is_empty()).collect()
    }

    pub fn insert(&mut self, mut range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        while let Some(run) = self.take_last_before(range.end.saturating_add(1), range.start) {
            range = run.start.min(range.start)..run.end.max(range.end);
        }
        self.add(range);
    }

    pub fn remove(&mut self, range: Range<usize>) {
        while !range.is_empty()
            && let Some(run) = self.take_last_before(range.end, range.start + 1)
        {
            self.add(run.start..range.start);
            self.add(range.end..run.end);
        }
    }

    /// Takes out the last run that starts before `limit`, if its end is at least `least_end`.
    fn take_last_before(&mut self, limit: usize, least_end: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.ends.range(..limit).next_back()?;
        if end < least_end {
            return None;
        }
        self.ends.remove(&start);
        self.by_len.remove(&(end - start, start));
        self.total -= end - start;
        Some(start..end)
    }

    fn add(&mut self, run: Range<usize>) {
        if !run.is_empty() {
            self.ends.insert(run.start, run.end);
            self.by_len.insert((run.len(), run.start));
            self.total += run.len();
        }
    }
}

impl Extend<Range<usize>> for RangeSet {
    fn extend<I: IntoIterator<Item = Range<usize>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}

impl FromIterator<Range<usize>> for RangeSet {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut set = Self::default();
        set.extend(ranges);
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_an_array_of_flags() {
        let (mut set, mut flags) = (RangeSet::default(), [false; 200]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let start = random.usize(..180);
            let (range, inserts) = (start..start + random.usize(..20), random.bool());
            let count = flags[range.clone()].iter().filter(|&&flag| flag).count();
            let missing: usize = set.missing(&range).iter().map(Range::len).sum();
            assert_eq!((set.count(range.clone()), missing), (count, range.len() - count));

            flags[range.clone()].fill(inserts);
            if inserts {
                set.insert(range)
            } else {
                set.remove(range)
            }
            assert!((0..200).all(|at| set.around(at).is_some() == flags[at]));
            let runs = flags.chunk_by(|a, b| a == b).filter(|run| run[0]).map(<[_]>::len);
            assert!(set.iter().map(|run| run.len()).eq(runs.clone()));
            assert_eq!(set.total(), runs.clone().sum::<usize>());
            assert_eq!(set.longest().len(), runs.max().unwrap_or(0));
        }
    }
}
