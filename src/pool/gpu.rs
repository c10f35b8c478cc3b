//! What a pool offers for GPUs: peers, graphs, and streams that the caller orders.

use super::block::PoolBlock;
use super::handle::Pool;
use crate::block::Backing;
use crate::device::{Stream, allow_peer};
use crate::error::Result;

impl Pool {
    /// Lets kernels and copies on GPU `index` use all memory of this pool and its family, now and
    /// as it grows. Returning pages then waits for that GPU too.
    ///
    /// # Errors
    /// `Unavailable` if that GPU is missing, or cannot reach this memory; `System`.
    pub fn allow_peer(&self, index: usize) -> Result<()> {
        allow_peer(self.account().lender.device(), index)
    }
}

impl PoolBlock {
    /// Says that `stream` has work on the block, as PyTorch's method of this name does. Once the
    /// block is dropped, its memory is not reused until `stream` has finished what it had then.
    ///
    /// Unlike [`use_on`](Self::use_on) it makes no stream wait now, so it is allowed in any
    /// capture, and ordering the work of the two streams is up to the caller.
    ///
    /// # Errors
    /// `InvalidInput` for a stream of another device or context.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        Stream::check(self.stream(), stream)?;
        self.owner.device().note_stream(stream);
        self.owner.streams().inspect(|streams| streams.remember(stream));
        Ok(())
    }
}

#[cfg(any(feature = "capi", feature = "cuda"))]
impl Pool {
    pub(crate) fn is_for_graphs(&self) -> bool {
        self.account().for_graphs
    }

    /// Keeps with this pool the family's blocks that were dropped in a capture that has ended.
    pub(crate) fn keep_captured(&self) {
        let mut parking = self.core.family.parking.lock();
        let blocks = parking.extract_if(.., |block| !block.is_being_captured()).collect();
        drop(parking);
        self.core.kept.lock().push(Box::new(super::Captured { blocks }));
    }
}

#[cfg(feature = "capi")]
impl Pool {
    pub(crate) fn watch(&self, watcher: Option<super::Watcher>) -> Result<()> {
        if !self.account().is_root() {
            return Err(crate::error::error!(InvalidInput, "a child pool cannot be watched"));
        }
        self.account().lender.watch.set(watcher);
        Ok(())
    }

    /// All that the device holds or, for a child, the pages of its heaps.
    pub(crate) fn held_pages(&self) -> crate::range_set::RangeSet {
        if self.account().is_root() {
            return self.account().lender.watch.held();
        }
        let mut pages = crate::range_set::RangeSet::default();
        self.core.heaps.all().iter().for_each(|it| pages.extend(it.state.lock().index.addresses()));
        pages
    }
}
