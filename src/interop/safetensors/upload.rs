//! Uploads to a CUDA device through pinned memory.

use super::stored::{PIECE_BYTES, Stored};
use crate::block::Block;
use crate::device::PinnedDevice;
use crate::error::{ErrorKind, Result};
use crate::interop::Staging;
use crate::sync::Mutex;

/// Two pinned buffers, made on first use. The host fills one from the file while the GPU reads the
/// other.
#[derive(Default)]
pub(super) struct Uploader(Mutex<Option<[Staging<PinnedDevice>; 2]>>);

impl Uploader {
    /// Queues a copy of `source` into `target` on the block's stream.
    pub fn upload(&self, source: &Stored, mut target: Block<'_>) -> Result<()> {
        // The buffers are taken out, so that no thread waits for another's copies.
        let spare = self.0.lock().take();
        let mut buffers = match spare.map_or_else(|| pin(target.device_id().index()), Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                tracing::warn!(%error, "loading weights without pinned memory");
                return source.copy_to(target);
            }
            buffers => buffers?,
        };
        source.copy_in_pieces(|place, piece| {
            buffers.swap(0, 1);
            buffers[0].wait()?[..piece.len()].copy_from_slice(piece);
            buffers[0].upload(0, &mut target.view_mut().narrow(place)?)
        })?;
        // Another thread's buffers may be there now. Their drop waits, so it comes after the
        // lock's.
        let others = self.0.lock().replace(buffers);
        drop(others);
        Ok(())
    }
}

fn pin(gpu: usize) -> Result<[Staging<PinnedDevice>; 2]> {
    // SAFETY: the memory stays in this module, which gives no slice of it to cudarc.
    let buffer = || Staging::new(unsafe { PinnedDevice::new(gpu, PIECE_BYTES)? });
    Ok([buffer()?, buffer()?])
}
