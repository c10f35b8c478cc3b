//! What the pool knows about single blocks: labels, backtraces and recordings. A block that has
//! none of these is not in the log, and costs it nothing.

#![forbid(unsafe_code)]

use std::backtrace::Backtrace;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;

use super::recording::{self, Options};
use super::report::Sighting;
use crate::align::Alignment;

/// Names a block in the logs of its pool and of that pool's ancestors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct EntryId(u64);

impl EntryId {
    pub fn new() -> Self {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Relaxed))
    }
}

#[derive(Default)]
pub(crate) struct BlockLog {
    entries: HashMap<EntryId, Sighting>,
    pub recording: Option<Recording>,
}

pub(crate) type Recording = recording::Recording<EntryId>;

impl BlockLog {
    pub fn open(
        &mut self,
        id: EntryId,
        len: usize,
        alignment: Option<Alignment>,
        label: &Option<Arc<str>>,
        backtrace: &Option<Arc<Backtrace>>,
    ) {
        if let Some(recording) = &mut self.recording {
            recording.open(id, len, Options { label: label.clone(), alignment });
        }
        if label.is_some() || backtrace.is_some() {
            let (label, backtrace) = (label.clone(), backtrace.clone());
            self.entries.insert(id, Sighting { label, backtrace, blocks: 1, bytes: len });
        }
    }

    /// Records a block that was live before the recording began, under its own label if it has one.
    pub fn record(&mut self, id: EntryId, len: usize, label: Option<Arc<str>>) {
        let label = self.entries.get(&id).map_or(label, |entry| entry.label.clone());
        if let Some(recording) = &mut self.recording {
            recording.open(id, len, Options { label, alignment: None });
        }
    }

    /// For an entry that stands for many blocks. It is there while it has any, and is never recorded.
    pub fn recount(&mut self, id: EntryId, label: &Arc<str>, blocks: isize, bytes: isize) {
        let new = || Sighting { label: Some(label.clone()), backtrace: None, blocks: 0, bytes: 0 };
        let entry = self.entries.entry(id).or_insert_with(new);
        entry.blocks = entry.blocks.wrapping_add_signed(blocks);
        entry.bytes = entry.bytes.wrapping_add_signed(bytes);
        if entry.blocks == 0 {
            self.entries.remove(&id);
        }
    }

    pub fn resize(&mut self, id: EntryId, len: usize) {
        self.entries.entry(id).and_modify(|entry| entry.bytes = len);
        if let Some(recording) = &mut self.recording {
            recording.resize(id, len);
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
        let blocks = blocks.saturating_sub(self.entries.values().map(|it| it.blocks).sum());
        let bytes = bytes.saturating_sub(self.entries.values().map(|it| it.bytes).sum());
        let rest = (blocks > 0).then_some(Sighting { label: None, backtrace: None, blocks, bytes });
        self.entries.values().cloned().chain(rest).collect()
    }
}
