//! Blocks that were dropped during graph capture.

use std::fmt;

use crate::device::Stream;
use crate::pool::Pool;
use crate::pool::heap::Freed;

/// The blocks that a captured graph still uses. Keep this beside the graph, and drop it after the
/// last replay has been launched: that waits for the device, and frees them.
///
/// ```
/// fn serve_from_a_graph(pool: &device_arena::Pool, stream: &device_arena::Stream) {
///     // Begin a capture on `stream`, run a request, and end the capture.
///     let scratch = pool.take_captured(stream);
///     // Replay the graph.
///     drop(scratch);
/// }
/// ```
#[must_use = "dropping this frees the graph's memory"]
pub struct Captured {
    pub(super) blocks: Vec<Freed>,
}

impl Pool {
    /// Takes the blocks of `stream` that were dropped during graph capture. For a capture that
    /// spans several streams, take each one's.
    ///
    /// Each replay of the graph uses them again, so they stay live until the result is dropped.
    pub fn take_captured(&self, stream: &Stream) -> Captured {
        self.take_captured_of(Some(stream))
    }

    /// As [`take_captured`](Self::take_captured), for every stream.
    pub fn take_all_captured(&self) -> Captured {
        self.take_captured_of(None)
    }

    /// `None` stands for every stream.
    fn take_captured_of(&self, stream: Option<&Stream>) -> Captured {
        let wanted = |block: &mut Freed| {
            let streams = block.extra.streams.as_ref();
            block.heap.pool.lineage().any(|pool| pool.id == self.core.state.id)
                && stream.is_none_or(|stream| streams.is_some_and(|it| it.contains(stream)))
        };
        Captured { blocks: self.core.family.parking.lock().extract_if(.., wanted).collect() }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        let Some(first) = self.blocks.first() else { return };
        // A graph can be replayed on any stream.
        let waited = first.heap.pool.lender.device().synchronize();
        for mut block in self.blocks.drain(..) {
            block.extra.parked = waited.is_err();
            block.free();
        }
        if let Err(error) = waited {
            tracing::warn!(%error, "captured blocks stay live until they are taken again");
        }
    }
}

impl fmt::Debug for Captured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Captured").field("blocks", &self.blocks.len()).finish()
    }
}
