//! What the pool knows about single blocks: labels, backtraces and recordings. A block that has
//! none of these is not in the ledger, and costs it nothing.

#![forbid(unsafe_code)]

use std::backtrace::Backtrace;
use std::sync::Arc;

use foldhash::HashMap;

use crate::align::Alignment;
use crate::pool::report::Sighting;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::pool) struct EntryId(u64);

#[derive(Default)]
pub(in crate::pool) struct Ledger {
    entries: HashMap<EntryId, Sighting>,
    issued: u64,
    pub recording: Option<Recording>,
}

/// The blocks served since recording began. Time counts allocations and frees.
pub(crate) struct Recording {
    pub rows: Vec<Row>,
    pub clock: u64,
    /// Whether blocks were left out because there were `max_rows` already.
    pub truncated: bool,
    max_rows: usize,
    live: HashMap<EntryId, usize>,
}

pub(crate) struct Row {
    pub label: Option<Arc<str>>,
    pub lower: u64,
    /// `None` while the block is live.
    pub upper: Option<u64>,
    pub size: usize,
    pub alignment: Option<Alignment>,
}

impl Ledger {
    pub fn open(
        &mut self,
        len: usize,
        alignment: Option<Alignment>,
        label: Option<&str>,
        backtrace: Option<Arc<Backtrace>>,
    ) -> Option<EntryId> {
        if label.is_none() && backtrace.is_none() && self.recording.is_none() {
            return None;
        }
        self.issued += 1;
        let (id, label) = (EntryId(self.issued), label.map(Arc::from));
        if let Some(recording) = &mut self.recording {
            recording.open(
                id,
                Row { label: label.clone(), lower: 0, upper: None, size: len, alignment },
            );
        }
        self.entries.insert(id, Sighting { label, backtrace, blocks: 1, bytes: len });
        Some(id)
    }

    /// For an entry that stands for many blocks.
    pub fn recount(&mut self, id: EntryId, blocks: isize, bytes: isize) {
        self.entries.entry(id).and_modify(|entry| {
            entry.blocks = entry.blocks.wrapping_add_signed(blocks);
            entry.bytes = entry.bytes.wrapping_add_signed(bytes);
        });
    }

    /// Opens such an entry, with no block yet. It is never recorded.
    pub fn open_group(&mut self, label: &str) -> EntryId {
        self.issued += 1;
        let entry = Sighting { label: Some(label.into()), backtrace: None, blocks: 0, bytes: 0 };
        self.entries.insert(EntryId(self.issued), entry);
        EntryId(self.issued)
    }

    /// A recording keeps the greatest length, so that a plan made from it never moves the block.
    pub fn resize(&mut self, id: EntryId, len: usize) {
        self.entries.entry(id).and_modify(|entry| entry.bytes = len);
        if let Some(recording) = &mut self.recording
            && let Some(&at) = recording.live.get(&id)
        {
            recording.rows[at].size = recording.rows[at].size.max(len);
        }
    }

    pub fn close(&mut self, id: EntryId) {
        self.entries.remove(&id);
        if let Some(recording) = &mut self.recording {
            recording.close(id);
        }
    }

    /// Every entry, and one more for the rest of a pool's `blocks` and `bytes`.
    pub fn live(&self, blocks: usize, bytes: usize) -> Vec<Sighting> {
        let blocks = blocks - self.entries.values().map(|entry| entry.blocks).sum::<usize>();
        let bytes = bytes - self.entries.values().map(|entry| entry.bytes).sum::<usize>();
        let rest = (blocks > 0).then_some(Sighting { label: None, backtrace: None, blocks, bytes });
        self.entries.values().filter(|entry| entry.blocks > 0).cloned().chain(rest).collect()
    }
}

impl Recording {
    pub fn new(max_rows: usize) -> Self {
        Self { rows: Vec::new(), clock: 0, truncated: false, max_rows, live: HashMap::default() }
    }

    fn open(&mut self, id: EntryId, row: Row) {
        if self.rows.len() == self.max_rows {
            self.truncated = true;
            return;
        }
        self.live.insert(id, self.rows.len());
        self.rows.push(Row { lower: self.clock, upper: None, ..row });
        self.clock += 1;
    }

    fn close(&mut self, id: EntryId) {
        if let Some(at) = self.live.remove(&id) {
            self.rows[at].upper = Some(self.clock);
            self.clock += 1;
        }
    }
}
