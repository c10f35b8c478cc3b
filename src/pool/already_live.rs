//! Recordings that start with the blocks that are live already.

#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use super::block::PoolBlock;
use super::handle::Pool;
use super::heap::Extra;
use super::issued::Issued;
use super::ledger::EntryId;

impl Pool {
    /// Adds to the recording that has just started. Each of the pool's blocks in `issued` gets a
    /// row. Other blocks are out of reach, so they share one row, which lasts to the end.
    pub(crate) fn record_already_live(&self, issued: &Issued) {
        let (account, mut rest) = (self.account(), self.stats().live_bytes());
        issued.for_each(|block| {
            if block.owner.heap.account.lineage().any(|it| it.id == account.id) {
                let id = block.entry();
                account.ledger.lock().record(id, block.len(), None);
                rest = rest.saturating_sub(block.len());
            }
        });
        if rest > 0 {
            account.ledger.lock().record(EntryId::new(), rest, Some(Arc::from("already live")));
        }
    }
}

impl PoolBlock {
    /// The block's name in the ledgers, which hear of its free from now on.
    fn entry(&mut self) -> EntryId {
        let (len, parking) = (self.len(), Weak::new());
        let plain = || Box::new(Extra { len, streams: None, entry: None, parking, parked: false });
        *self.owner.extra.get_or_insert_with(plain).entry.get_or_insert_with(EntryId::new)
    }
}
