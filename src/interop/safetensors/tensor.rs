//! A read-only tensor that keeps its file mapped.

use std::sync::Arc;

use crate::block::{Backing, BlockOf, Borrowed, Duplicate, Owner, Sealed};
use crate::tensor::{Dyn, TensorOf, Weights};

/// A read-only tensor of a [`Checkpoint`](super::Checkpoint). It has no lifetime, so a model can
/// keep it in a struct, and a clone shares its memory.
///
/// ```no_run
/// use device_arena::{Checkpoint, CheckpointTensor};
///
/// struct Model {
///     words: CheckpointTensor<f32>,
/// }
///
/// // SAFETY: nothing changes the file while it is mapped.
/// let checkpoint = unsafe { Checkpoint::map("model.safetensors")? };
/// let model = Model { words: checkpoint.tensor("wte.weight")?.typed()? };
/// drop(checkpoint);
/// let first_word = model.words.view().narrow(0, 0..1)?;
/// # Ok::<(), device_arena::Error>(())
/// ```
pub type CheckpointTensor<T> = TensorOf<T, Mapped>;

static_assertions::assert_impl_all!(CheckpointTensor<Dyn>: Send, Sync, Clone);

/// The owner of a [`CheckpointTensor`]: a share in the file's mapping, or in an aligned copy.
#[derive(Clone, Debug)]
pub struct Mapped(pub(super) Arc<Weights<'static>>);

impl Mapped {
    /// All the bytes.
    pub(super) fn block(&self) -> BlockOf<Self> {
        let all = self.0.block();
        // SAFETY: the owner keeps these bytes, and nothing writes them.
        unsafe { BlockOf::new(all.position, all.len(), self.clone()) }
    }
}

impl Sealed for Mapped {
    #[inline]
    fn backing(&self) -> &dyn Backing {
        self.0.backing()
    }
}

impl Duplicate for Mapped {
    unsafe fn duplicate(&self) -> Self {
        self.clone()
    }
}

impl Owner for Mapped {}
impl Borrowed for Mapped {}
