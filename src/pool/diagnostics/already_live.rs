//! Recordings that start with the blocks that are live already.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::log::EntryId;
use crate::pool::Pool;

impl Pool {
    /// Adds to the recording that has just started. Each of the pool's raw blocks gets a
    /// row. Other blocks are out of reach, so they share one row, which lasts to the end.
    pub(crate) fn record_already_live(&self) {
        let (pool, mut rest) = (self.state(), self.stats().live_bytes());
        self.core.family.raw.for_each(|block| {
            if block.counts_in(pool.id) {
                // With an entry, the logs hear of the block's free.
                let len = block.view().len();
                let id = *block.pooled().force_extra(len).entry.get_or_insert_with(EntryId::new);
                pool.log.lock().record(id, len, None);
                rest = rest.saturating_sub(len);
            }
        });
        if rest > 0 {
            pool.log.lock().record(EntryId::new(), rest, Some(Arc::from("already live")));
        }
    }
}
