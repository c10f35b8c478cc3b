//! The tensors of one file or of several shards, by name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{CheckpointTensor, Mapped, header};
use crate::block::BlockOf;
use crate::error::{Error, Result, error};
use crate::pool::{Pool, PoolTensor};
use crate::shape::Shape;
use crate::tensor::{Dyn, Weights};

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

/// A tensor as its file has it, perhaps misaligned.
struct Stored {
    bytes: BlockOf<Mapped>,
    shape: Shape,
}

impl Checkpoint {
    /// Maps a `.safetensors` file, or every shard that a `.json` index names, such as
    /// `model.safetensors.index.json`. Only the headers are read.
    ///
    /// # Errors
    /// `Io` if a file cannot be mapped. `InvalidInput` or `Overflow` if one is cut short or
    /// contradicts itself or the index, if a header or the index is over 100 MB, or if a shard is
    /// outside the index's folder. The message names the file and the tensor.
    ///
    /// # Safety
    /// Nothing, in this process or another, changes or shortens the files while the checkpoint or
    /// one of its [tensors](Self::tensor) lives.
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_index = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        Ok(Self {
            // SAFETY: the caller's promise.
            tensors: unsafe { if is_index { map_shards(path)? } else { map_file(path)? } },
            path: path.into(),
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
        let Stored { bytes, shape } = self.stored(name)?;
        bytes.clone().aligned_for(shape.clone())
    }

    /// Copies a tensor from its file into a block of `pool`, labelled with its name.
    ///
    /// On CUDA the bytes pass through 8 MiB of pinned memory, which the checkpoint keeps. The last
    /// of the copy is queued on the tensor's stream, and the host does not wait for it.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such tensor; otherwise as [`Pool::alloc`] and
    /// [`BlockOf::copy_from_host`].
    pub fn load(&self, name: &str, pool: &Pool) -> Result<PoolTensor<Dyn>> {
        let Stored { bytes, shape } = self.stored(name)?;
        let mut tensor = pool.request().label(name).tensor(shape.clone())?;
        #[cfg(feature = "cuda")]
        if tensor.device_id().kind() == crate::DeviceKind::Cuda && tensor.stream().is_some() {
            self.uploader.upload(bytes.as_slice()?, tensor.block_mut()?)?;
            return Ok(tensor);
        }
        tensor.block_mut()?.copy_from(bytes)?;
        Ok(tensor)
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        let missing = || error!(InvalidInput, "{} has no tensor {name:?}", self.path.display());
        self.tensors.get(name).ok_or_else(missing)
    }
}

/// # Safety
/// As [`Checkpoint::map`].
unsafe fn map_file(path: &Path) -> Result<BTreeMap<String, Stored>> {
    // SAFETY: the caller's promise.
    let file = Mapped(Arc::new(unsafe { Weights::map(path)? })).block();
    let store = |(name, shape, start): (String, Shape, usize)| {
        Ok((name, Stored { bytes: file.clone().narrow(start..start + shape.byte_len())?, shape }))
    };
    header::tensors(file.as_slice()?).map_err(in_file(path))?.into_iter().map(store).collect()
}

/// # Safety
/// As [`Checkpoint::map`].
unsafe fn map_shards(index: &Path) -> Result<BTreeMap<String, Stored>> {
    // SAFETY: the caller's promise.
    let text = unsafe { Weights::map(index)? };
    let shards = header::shards(text.block().as_slice()?).map_err(in_file(index))?;
    let contradiction = |what: String| in_file(index)(error!(InvalidInput, "{what}"));

    let mut tensors = BTreeMap::new();
    for shard in BTreeSet::from_iter(shards.values()) {
        // SAFETY: the caller's promise.
        for (name, stored) in unsafe { map_file(&index.with_file_name(shard))? } {
            match shards.get(&name) {
                // Where two shards have one name, the index decides.
                Some(listed) if listed != shard => {}
                None if tensors.contains_key(&name) => {
                    return Err(contradiction(format!("{name:?} is unlisted, and in two shards")));
                }
                _ => _ = tensors.insert(name, stored),
            }
        }
    }
    match shards.iter().find(|(name, _)| !tensors.contains_key(*name)) {
        Some((name, shard)) => Err(contradiction(format!("{shard:?} has no tensor {name:?}"))),
        None => Ok(tensors),
    }
}

/// Puts the file's name before an error's message.
fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |cause| Error::new(cause.kind(), format!("{}: {cause}", path.display()))
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({} tensors of {})", self.tensors.len(), self.path.display())
    }
}
