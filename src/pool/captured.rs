//! Blocks that were dropped during graph capture.

use std::fmt;
use std::sync::Arc;

use super::handle::Pool;
use super::heap::{Freed, Heap};
use crate::device::Stream;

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
    heap: Arc<Heap>,
    blocks: Vec<Freed>,
}

impl Pool {
    /// Takes the blocks of `stream` that were dropped during graph capture. For a capture that
    /// spans several streams, take each one's.
    ///
    /// Each replay of the graph uses them again, so they stay live until the result is dropped.
    pub fn take_captured(&self, stream: &Stream) -> Captured {
        self.take_captured_of(Some(stream))
    }

    /// `None` stands for every stream.
    pub(crate) fn take_captured_of(&self, stream: Option<&Stream>) -> Captured {
        let wanted = |block: &mut Freed| {
            let streams = block.extra.streams.as_ref();
            stream.is_none_or(|stream| streams.is_some_and(|streams| streams.contains(stream)))
        };
        let blocks = self.core.first.state.lock().captured.extract_if(.., wanted).collect();
        Captured { heap: self.core.first.clone(), blocks }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        if self.blocks.is_empty() {
            return;
        }
        // A graph can be replayed on any stream.
        match self.heap.device.device.synchronize() {
            Ok(()) => self.blocks.drain(..).for_each(|block| self.heap.free_captured(block)),
            Err(error) => {
                self.heap.state.lock().captured.append(&mut self.blocks);
                tracing::warn!(%error, "captured blocks stay live until they are taken again");
            }
        }
    }
}

impl fmt::Debug for Captured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Captured").field("blocks", &self.blocks.len()).finish()
    }
}
