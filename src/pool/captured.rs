//! Blocks that were dropped during graph capture.

use std::fmt;
use std::sync::Arc;

use super::Pool;
use super::block::Freed;
use super::handle::Shared;

/// The blocks that a captured graph still uses. Keep this beside the graph, and drop it after the
/// last replay has been launched: that waits for the device, and frees them.
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// // On a GPU: begin the capture, run a request, end the capture.
/// let scratch = pool.take_captured();
/// // Replay the graph.
/// drop(scratch);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[must_use = "dropping this frees the graph's memory"]
pub struct Captured {
    shared: Arc<Shared>,
    blocks: Vec<Freed>,
}

impl Pool {
    /// Takes the blocks that have been dropped while one of their streams was being captured.
    ///
    /// Each replay of the graph uses them again, so they stay live until the result is dropped.
    pub fn take_captured(&self) -> Captured {
        let blocks = std::mem::take(&mut self.shared.state.lock().captured);
        Captured { shared: self.shared.clone(), blocks }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        if self.blocks.is_empty() {
            return;
        }
        // A graph can be replayed on any stream.
        match self.shared.device.synchronize() {
            Ok(()) => self.blocks.drain(..).for_each(|block| self.shared.free(block)),
            Err(error) => {
                self.shared.state.lock().captured.append(&mut self.blocks);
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
