//! A tensor's bytes in a mapped file, and copying them without leaving the file resident too.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::header::{self, in_file};
use super::tensor::{CheckpointTensor, Mapped};
use crate::align::Alignment;
use crate::block::{Block, BlockOf};
use crate::error::Result;
use crate::shape::Shape;
use crate::tensor::{Dyn, Weights, map_file, reserved};

/// A copy takes this much of the file at a time. It is long enough that the fixed cost of a copy
/// to a GPU, some microseconds, does not show.
pub(super) const PIECE_BYTES: usize = 4 << 20;

/// A tensor as its file has it, perhaps misaligned.
pub(super) struct Stored {
    pub shape: Shape,
    bytes: BlockOf<Mapped>,
    file: Arc<Mmap>,
    /// Where the bytes start in the file.
    start: usize,
}

impl Stored {
    /// Maps a safetensors file, and gives its tensors by name.
    ///
    /// # Safety
    /// As [`Checkpoint::map`](super::Checkpoint::map).
    pub unsafe fn map_all(path: &Path) -> Result<BTreeMap<String, Self>> {
        // SAFETY: the caller's promise.
        let file = Arc::new(unsafe { map_file(path)? });
        let whole = Mapped(Arc::new(Weights::over_map(file.clone()))).block();
        let store = |(name, shape, start): (String, Shape, usize)| {
            let bytes = whole.clone().narrow(start..start + shape.byte_len())?;
            Ok((name, Self { shape, bytes, file: file.clone(), start }))
        };
        header::tensors(&file).map_err(in_file(path))?.into_iter().map(store).collect()
    }

    /// A view of the file if the bytes are aligned there for their elements, and otherwise a copy.
    pub fn tensor(&self) -> Result<CheckpointTensor<Dyn>> {
        if self.shape.dtype().alignment().is_aligned(self.bytes.position) {
            return self.bytes.clone().with_shape(self.shape.clone());
        }
        let mut copy = reserved::<u8>(self.bytes.len() + Alignment::DEFAULT.get())?;
        let start = Alignment::DEFAULT.padding(copy.as_ptr().addr());
        copy.resize(start, 0);
        self.copy_in_pieces(|_, piece| {
            copy.extend_from_slice(piece);
            Ok(())
        })?;
        let copy = Mapped(Arc::new(Weights::from_vec(copy))).block();
        copy.narrow(start..start + self.bytes.len())?.with_shape(self.shape.clone())
    }

    pub fn copy_to(&self, mut target: Block<'_>) -> Result<()> {
        self.copy_in_pieces(|place, piece| target.view_mut().narrow(place)?.copy_from_host(piece))
    }

    /// Gives `copy` each piece with its place in the tensor, and then lets the piece's pages go.
    pub fn copy_in_pieces(
        &self,
        mut copy: impl FnMut(Range<usize>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let pieces = self.bytes.as_slice()?.chunks(PIECE_BYTES);
        for (at, piece) in (0..).step_by(PIECE_BYTES).zip(pieces) {
            copy(at..at + piece.len(), piece)?;
            self.release(self.start + at..self.start + at + piece.len());
        }
        Ok(())
    }

    /// Takes these bytes of the file out of the process's resident memory. They stay in the
    /// system's page cache for as long as it has room.
    #[cfg_attr(not(unix), expect(unused_variables))]
    fn release(&self, bytes: Range<usize>) {
        /// Reading a page makes Linux map its neighbours too, up to a huge page of them.
        const AROUND: usize = 2 << 20;
        let start = bytes.start.saturating_sub(AROUND);
        let len = (bytes.end + AROUND).min(self.file.len()) - start;
        // SAFETY: the range is within the map. That is a read-only map of a file that nothing
        // changes, so whoever else reads these pages gets the same bytes again.
        // It fails where the process has locked its memory, and then the pages are meant to stay.
        #[cfg(unix)]
        let _ = unsafe {
            self.file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len)
        };
    }
}
