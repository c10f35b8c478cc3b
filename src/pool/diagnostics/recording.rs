//! The blocks that a pool has served since recording began. Time counts allocations and frees.

#![forbid(unsafe_code)]

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::align::Alignment;

/// `Id` names a block while it is live.
pub(crate) struct Recording<Id> {
    rows: Vec<Row>,
    /// Neighbouring rows mostly have the same options, so each is kept with the first row of a run.
    runs: Vec<(usize, Options)>,
    /// One copy of each label.
    labels: HashSet<Arc<str>>,
    live: HashMap<Id, usize>,
    clock: u32,
    max_rows: usize,
    /// Whether blocks were left out because there were `max_rows` already.
    pub truncated: bool,
}

/// There are millions of these.
struct Row {
    lower: u32,
    /// `u32::MAX` while the block is live.
    upper: u32,
    size: usize,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Options {
    pub label: Option<Arc<str>>,
    pub alignment: Option<Alignment>,
}

impl<Id: Eq + Hash> Recording<Id> {
    pub fn new(max_rows: usize) -> Self {
        debug_assert!(max_rows < u32::MAX as usize / 2, "each row ticks the clock twice");
        let (rows, runs, labels, live) = Default::default();
        Self { rows, runs, labels, live, clock: 0, max_rows, truncated: false }
    }

    /// Does nothing if the block has a row already.
    pub fn open(&mut self, id: Id, size: usize, mut options: Options) {
        if self.live.contains_key(&id) {
            return;
        }
        if self.rows.len() == self.max_rows {
            self.truncated = true;
            return;
        }
        if self.runs.last().is_none_or(|(_, last)| *last != options) {
            if let Some(label) = &mut options.label {
                self.labels.insert(label.clone());
                *label = self.labels.get(label).unwrap_or(label).clone();
            }
            self.runs.push((self.rows.len(), options));
        }
        self.live.insert(id, self.rows.len());
        self.rows.push(Row { lower: self.clock, upper: u32::MAX, size });
        self.clock += 1;
    }

    /// A row keeps the greatest size, so that a plan made from it never moves the block.
    pub fn resize(&mut self, id: Id, size: usize) {
        if let Some(&at) = self.live.get(&id) {
            self.rows[at].size = self.rows[at].size.max(size);
        }
    }

    pub fn close(&mut self, id: Id) {
        if let Some(at) = self.live.remove(&id) {
            self.rows[at].upper = self.clock;
            self.clock += 1;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn has_alignments(&self) -> bool {
        self.runs.iter().any(|(_, options)| options.alignment.is_some())
    }

    /// Each block's lifetime, size and options. One that is still live lasts to the end.
    pub fn blocks(&self) -> impl Iterator<Item = (Range<u64>, usize, &Options)> {
        self.rows.iter().enumerate().map(|(at, row)| {
            let run = self.runs.partition_point(|(first, _)| *first <= at) - 1;
            (row.lower.into()..row.upper.min(self.clock).into(), row.size, &self.runs[run].1)
        })
    }
}
