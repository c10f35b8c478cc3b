//! What a pool offers for GPUs: peers, graphs, and streams that the caller orders.

#[cfg(any(feature = "capi", feature = "cuda"))]
use std::sync::atomic::Ordering::SeqCst;

use super::block::PoolBlock;
use super::handle::Pool;
use crate::block::Backing;
use crate::device::Stream;
use crate::error::Result;

impl Pool {
    /// Lets kernels and copies on GPU `index` use all memory of this pool and its family, now and
    /// as it grows. Returning pages then waits for that GPU too.
    ///
    /// # Errors
    /// `Unavailable` if that GPU is missing, or cannot reach this memory; `System`.
    pub fn allow_peer(&self, index: usize) -> Result<()> {
        self.account().lender.device().allow_peer(index)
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

/// A capture that is under way, with the graph's pool.
#[cfg(any(feature = "capi", feature = "cuda"))]
pub(crate) struct Capture(Pool);

#[cfg(any(feature = "capi", feature = "cuda"))]
impl Pool {
    /// `None` unless the pool is for graphs.
    pub(crate) fn begin_capture(&self) -> Option<Capture> {
        self.account().for_graphs.then(|| {
            self.account().lender.announced.count.fetch_add(1, SeqCst);
            Capture(self.clone())
        })
    }
}

#[cfg(any(feature = "capi", feature = "cuda"))]
impl Drop for Capture {
    /// Keeps with the graph's pool the blocks that were dropped in any capture that has ended.
    fn drop(&mut self) {
        let core = &self.0.core;
        let mut parking = core.family.parking.lock();
        let blocks = parking.extract_if(.., |block| !block.is_being_captured()).collect();
        drop(parking);
        core.kept.lock().push(Box::new(super::Captured { blocks }));
        core.account.lender.announced.count.fetch_sub(1, SeqCst);
    }
}

#[cfg(feature = "capi")]
impl Pool {
    pub(crate) fn announce_all_captures(&self) {
        self.account().lender.announced.is_complete.store(true, SeqCst);
    }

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
