//! Captures that the caller makes through the driver.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;

#[cfg(feature = "cuda")]
use crate::device::{Stream, cuda};
use crate::error::{Result, error};
use crate::pool::Pool;

/// A graph capture that is under way, from [`Pool::begin_capture`].
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let memory = Pool::new(CpuDevice::new()?)?.child().for_graphs().build()?;
/// let capture = memory.begin_capture()?;
/// // Begin the driver's capture, run a request on blocks of `memory`, and end that capture.
/// drop(capture);
/// // Keep `memory` for as long as the graph is replayed.
/// # Ok::<(), device_arena::Error>(())
/// ```
#[must_use = "dropping this ends the capture"]
pub struct Capture {
    /// Dropped before `memory`, whose end may wait for the GPU.
    #[cfg(feature = "cuda")]
    _announcement: Option<cuda::Announcement>,
    memory: Pool,
}

impl Pool {
    /// Tells of a capture that you are about to begin through the driver, and whose blocks will come
    /// from this pool. Drop the result just after the capture has ended.
    ///
    /// Until then, whatever would wait for the whole GPU, and so ruin the capture, fails with
    /// `Capturing` on every thread. Blocks of the family's other pools that are dropped on the
    /// captured streams stay live for as long as this pool does.
    ///
    /// # Errors
    /// `InvalidInput` unless the pool is [for graphs](crate::pool::ChildBuilder::for_graphs).
    pub fn begin_capture(&self) -> Result<Capture> {
        if !self.state().for_graphs {
            return Err(error!(InvalidInput, "a capture needs a child pool with `for_graphs`"));
        }
        // If this fails, the capture only has fewer addresses to choose from.
        let _ = self.state().lender.wait_for_left_behind();
        self.state().announced.count.fetch_add(1, SeqCst);
        #[cfg(feature = "cuda")]
        let queue = self.device().stream().and_then(Stream::downcast_ref);
        Ok(Capture {
            #[cfg(feature = "cuda")]
            _announcement: queue.map(cuda::Queue::announce_capture),
            memory: self.clone(),
        })
    }

    /// Spares each free a driver call: outside the captures that it has been told of, the pool's
    /// family no longer asks whether the block's stream is being captured.
    ///
    /// # Safety
    /// From now on, every capture that uses the family's blocks is made by `Pool::capture`, or has
    /// a [`begin_capture`](Self::begin_capture).
    pub unsafe fn announce_all_captures(&self) {
        self.state().announced.is_complete.store(true, SeqCst);
    }
}

impl Drop for Capture {
    /// Keeps with the graph's pool the blocks that were dropped in any capture that has ended.
    fn drop(&mut self) {
        let core = &self.memory.core;
        let mut parking = core.family.parking.lock();
        let blocks = parking.extract_if(.., |block| !block.is_being_captured()).collect();
        drop(parking);
        core.kept.lock().push(Box::new(super::Captured { blocks }));
        core.state.announced.count.fetch_sub(1, SeqCst);
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("memory", &self.memory).finish()
    }
}
