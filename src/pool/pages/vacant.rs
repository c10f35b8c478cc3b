//! The addresses that belong to nobody, and so have no memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges that never touch, found by place or by length in logarithmic time.
#[derive(Default)]
pub struct Vacant {
    ends: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl Vacant {
    pub fn around(&self, offset: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.ends.range(..=offset).next_back()?;
        (offset < end).then_some(start..end)
    }

    pub fn ending_at(&self, offset: usize) -> Option<Range<usize>> {
        self.around(offset.checked_sub(1)?)
    }

    /// The ranges of at least `len` bytes, shortest first.
    pub fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.by_len.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    /// The ranges in order.
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().map(|(&start, &end)| start..end)
    }

    pub fn longest(&self) -> Range<usize> {
        self.at_least(0).next_back().unwrap_or_default()
    }

    /// The vacant parts of `range`.
    pub fn within(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let first = self.around(range.start).map_or(range.start, |run| run.start);
        let runs = self.ends.range(first..range.end.max(first));
        let parts = runs.map(|(&start, &end)| start.max(range.start)..end.min(range.end));
        parts.filter(|part| !part.is_empty()).collect()
    }

    /// No part of `range` is vacant yet.
    pub fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            debug_assert!(self.within(range.clone()).is_empty());
            let start =
                self.ending_at(range.start).map_or(range.start, |run| self.unfile(run).start);
            let end = self.around(range.end).map_or(range.end, |run| self.unfile(run).end);
            self.file(start..end);
        }
    }

    /// All of `range` is vacant.
    pub fn remove(&mut self, range: Range<usize>) {
        if let Some(run) = self.around(range.start).filter(|_| !range.is_empty()) {
            debug_assert!(range.end <= run.end);
            let run = self.unfile(run);
            self.file(run.start..range.start);
            self.file(range.end..run.end);
        }
    }

    fn file(&mut self, run: Range<usize>) {
        if !run.is_empty() {
            self.ends.insert(run.start, run.end);
            self.by_len.insert((run.len(), run.start));
        }
    }

    fn unfile(&mut self, run: Range<usize>) -> Range<usize> {
        self.ends.remove(&run.start);
        self.by_len.remove(&(run.len(), run.start));
        run
    }
}
