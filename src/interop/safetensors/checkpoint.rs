//! The tensors of one file or of several shards, by name.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::stored::Stored;
use super::tensor::CheckpointTensor;
use super::{folder, shards};
use crate::error::{Result, error};
use crate::pool::{Pool, PoolTensor};
use crate::shape::Shape;
use crate::tensor::Dyn;

/// A model's weights by name, in mapped safetensors files.
///
/// ```
/// use device_arena::{Checkpoint, CpuDevice, Pool};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// # let header = br#"{"bias": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}"#;
/// # let parts = [&header.len().to_le_bytes()[..], header, &0.5f32.to_le_bytes()];
/// # std::fs::write(&path, parts.concat()).unwrap();
/// // SAFETY: nothing changes the file while it is mapped.
/// let checkpoint = unsafe { Checkpoint::map(path)? };
/// assert_eq!(checkpoint.names().collect::<Vec<_>>(), ["bias"]);
/// assert_eq!(checkpoint.tensor("bias")?.typed::<f32>()?.as_slice()?, [0.5]);
///
/// let pool = Pool::new(CpuDevice::new()?)?; // or a pool of any other device
/// assert_eq!(checkpoint.load("bias", &pool)?.typed::<f32>()?.to_vec()?, [0.5]);
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct Checkpoint {
    path: PathBuf,
    tensors: BTreeMap<String, Stored>,
    #[cfg(feature = "cuda")]
    uploader: super::upload::Uploader,
}

static_assertions::assert_impl_all!(Checkpoint: Send, Sync);

impl Checkpoint {
    /// Maps a `.safetensors` file, or every shard that a `.json` index names, such as
    /// `model.safetensors.index.json`. Only the headers are read.
    ///
    /// `path` can also be a model's folder, as Hugging Face lays it out. That opens its
    /// `model.safetensors` or the index of that, or else the only checkpoint that it has.
    ///
    /// # Errors
    /// `Io` if a file cannot be mapped, or a folder has no checkpoint or several. `InvalidInput` or
    /// `Overflow` if a file is cut short or contradicts itself or the index, if a header or the
    /// index is over 100 MB, or if a shard is outside the index's folder. The message names the
    /// file and the tensor.
    ///
    /// # Safety
    /// Nothing, in this process or another, changes or shortens the files while the checkpoint or
    /// one of its [tensors](Self::tensor) lives.
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { folder::weights(path)? } else { path.into() };
        let is_index = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        Ok(Self {
            // SAFETY: the caller's promise.
            tensors: unsafe {
                if is_index { shards::map_all(&path)? } else { Stored::map_all(&path)? }
            },
            path,
            #[cfg(feature = "cuda")]
            uploader: Default::default(),
        })
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The type and dimensions of a tensor, without reading it.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such tensor.
    pub fn shape(&self, name: &str) -> Result<&Shape> {
        Ok(&self.stored(name)?.shape)
    }

    /// A read-only tensor on the host, which keeps its memory when the checkpoint is dropped.
    ///
    /// It is a view of the file if it is aligned there for its elements. Otherwise each call makes
    /// a copy on the heap.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such tensor; `OutOfMemory` if the heap refuses the copy.
    pub fn tensor(&self, name: &str) -> Result<CheckpointTensor<Dyn>> {
        self.stored(name)?.tensor()
    }

    /// Copies a tensor from its file into a block of `pool`, labelled with its name. On Unix the
    /// file's pages leave the process's resident memory as they are copied.
    ///
    /// On CUDA the bytes pass through 8 MiB of pinned memory, which the checkpoint keeps. The last
    /// of the copy is queued on the tensor's stream, and the host does not wait for it.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such tensor; otherwise as [`Pool::alloc`] and
    /// [`copy_from_host`](crate::BlockOf::copy_from_host).
    pub fn load(&self, name: &str, pool: &Pool) -> Result<PoolTensor<Dyn>> {
        let stored = self.stored(name)?;
        let mut tensor = pool.request().label(name).tensor(stored.shape.clone())?;
        #[cfg(feature = "cuda")]
        if tensor.device_id().kind() == crate::DeviceKind::Cuda && tensor.stream().is_some() {
            self.uploader.upload(stored, tensor.block_mut()?)?;
            return Ok(tensor);
        }
        stored.copy_to(tensor.block_mut()?)?;
        Ok(tensor)
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        let missing = || error!(InvalidInput, "{} has no tensor {name:?}", self.path.display());
        self.tensors.get(name).ok_or_else(missing)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({} tensors of {})", self.tensors.len(), self.path.display())
    }
}
