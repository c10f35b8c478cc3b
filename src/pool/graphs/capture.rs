//! Captures that the caller makes through the driver, and making a pool ready for any capture.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Parking;
#[cfg(feature = "cuda")]
use crate::device::cuda;
use crate::device::{GraphHold, GraphRecord, Stream, UnderWay};
use crate::error::{Result, error};
use crate::pool::{Pool, PoolState};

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
    /// These two are dropped before `memory`, whose end may wait for the GPU.
    _under_way: Option<UnderWay>,
    #[cfg(feature = "cuda")]
    _announcement: Option<cuda::Announcement>,
    memory: Pool,
}

/// The blocks of a graph that the user launches, on any stream. Its pool keeps this.
struct UsersGraph {
    hold: Option<GraphHold>,
    pool: Arc<PoolState>,
    parking: Arc<Parking>,
}

impl Pool {
    /// Tells of a capture that you are about to begin through the driver, and whose blocks will come
    /// from this pool. Drop the result just after the capture has ended.
    ///
    /// Until then, whatever would wait for a whole GPU, and so ruin the capture, fails with
    /// `Capturing` on every thread. A block of any other pool that is used or dropped on the captured
    /// streams stays live for as long as this pool does.
    ///
    /// # Errors
    /// `InvalidInput` unless the pool is [for graphs](crate::pool::ChildBuilder::for_graphs).
    pub fn begin_capture(&self) -> Result<Capture> {
        let pool = self.state();
        if !pool.for_graphs {
            return Err(error!(InvalidInput, "a capture needs a child pool with `for_graphs`"));
        }
        pool.sleep.check()?;
        self.prepare_for_capture();
        pool.replays.are_anywhere.store(true, SeqCst);
        let stream = self.device().stream();
        #[cfg(feature = "cuda")]
        let queue = stream.and_then(Stream::downcast_ref::<cuda::Queue>);
        #[cfg(feature = "cuda")]
        let announcement = queue.map(|queue| {
            if pool.lender.has_pytorch_rules() {
                queue.announce_here()
            } else {
                cuda::Announcement::new()
            }
        });
        let announce = |stream: &Stream| {
            let (under_way, hold) = GraphRecord::announce(stream, pool.allocator());
            let parking = self.core.family.parking.clone();
            let graph = UsersGraph { hold: Some(hold), pool: pool.clone(), parking };
            self.core.kept.lock().push(Box::new(graph));
            under_way
        };
        let under_way = stream.map(announce);
        #[cfg(feature = "cuda")]
        announcement.iter().for_each(cuda::Announcement::wait_for_passes);
        Ok(Capture {
            _under_way: under_way,
            #[cfg(feature = "cuda")]
            _announcement: announcement,
            memory: self.clone(),
        })
    }

    /// Has the pool's family reuse memory only where PyTorch's CUDA allocator would, for programs
    /// that are written against that one. Call it before the first request.
    ///
    /// - Freed memory reaches another stream, or a pool for graphs, only after a wait for the whole
    ///   GPU. That happens at the limit and in a trim.
    /// - The streams of a capture share no memory, and a block that several have used is not reused
    ///   in that capture.
    /// - A child for graphs keeps its free pages from its first capture on, and not before.
    /// - A [`begin_capture`](Self::begin_capture) rules out waits for its own GPU alone.
    /// - A free makes no driver call.
    ///
    /// # Safety
    /// Every capture that uses the family's blocks is made by `Pool::capture`, or has a
    /// [`begin_capture`](Self::begin_capture).
    pub unsafe fn use_pytorch_rules(&self) {
        self.state().lender.has_pytorch_rules.store(true, Relaxed);
    }

    /// Makes the pool ready for a capture whose blocks come from it.
    pub(crate) fn prepare_for_capture(&self) {
        self.state().has_graphs.store(true, Relaxed);
        self.state().prepare_for_capture(Some(&self.core.family.parking));
    }

    /// The streams that have a heap in this pool.
    #[cfg(feature = "cuda")]
    pub(crate) fn streams(&self) -> Vec<Stream> {
        self.core.heaps.all().iter().filter_map(|heap| heap.stream.clone()).collect()
    }
}

impl PoolState {
    /// Does now the waiting that a capture rules out, so that all of the family's free pages can serve
    /// requests meanwhile. Whatever fails here only leaves them fewer pages.
    pub(in crate::pool) fn prepare_for_capture(&self, parking: Option<&Parking>) {
        let (lender, device) = (&self.lender, self.lender.device());
        if device.stream().is_none() || lender.has_pytorch_rules() {
            return;
        }
        if let Some(parking) = parking {
            let _ = parking.clear(device);
        }
        let _ = lender.finish_all_work().and_then(|()| lender.release_unmovable());
    }
}

impl Drop for UsersGraph {
    fn drop(&mut self) {
        let Some(hold) = self.hold.take().filter(|hold| hold.0.borrows()) else { return };
        self.parking.keep_until_idle(Box::new(hold));
        // If there is no wait now, the next trim makes it.
        if !self.pool.lender.has_pytorch_rules() {
            let _ = self.parking.clear(self.pool.lender.device());
        }
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("memory", &self.memory).finish()
    }
}
