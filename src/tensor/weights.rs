//! Read-only bytes, viewed as tensors.

use std::fs::File;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::Mmap;

use super::{Element, TensorView};
use crate::align::{Alignment, within};
use crate::block::{BlockOf, BlockView, DeviceInUse, Shared};
use crate::device::{Device, WrappedDevice};
use crate::error::{Result, error};
use crate::shape::Shape;

/// A model's weights, in memory or in a mapped file, viewed as tensors without a copy.
///
/// A view needs only its element's alignment, since files rarely offer more.
///
/// ```
/// use device_arena::Weights;
///
/// let bytes = [0, 0, 1, 2, 3, 4, 5, 6];
/// let weights = Weights::from_bytes(&bytes);
/// assert_eq!(weights.tensor::<u8>(2, &[2, 3])?.get(&[1, 0])?, &4);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct Weights<'a>(DeviceInUse<WrappedDevice<'a>>);

static_assertions::assert_impl_all!(Weights<'static>: Send, Sync);
static_assertions::assert_not_impl_any!(Weights<'static>: Device);

impl<'a> Weights<'a> {
    /// Borrows `bytes`.
    pub fn from_bytes(bytes: &'a [u8]) -> Self {
        // SAFETY: the bytes live for `'a`. They are shared, but this device stays private and
        // yields only read-only views.
        Self::over(unsafe { WrappedDevice::from_raw(NonNull::from(bytes).cast(), bytes.len()) })
    }

    /// Maps the file at `path`. Its pages are read when they are first used.
    ///
    /// # Errors
    /// `Io` if the file cannot be opened or mapped.
    ///
    /// # Safety
    /// Nothing, in this process or another, changes or shortens the file while it is mapped.
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self::over_map(Arc::new(unsafe { map_file(path.as_ref())? })))
    }

    pub(crate) fn over_map(map: Arc<Mmap>) -> Self {
        let (start, len) = (NonNull::from(&map[..]).cast(), map.len());
        // SAFETY: as in `from_bytes`; the deleter keeps the mapping.
        Self::over(unsafe { WrappedDevice::from_raw_with_deleter(start, len, move || drop(map)) })
    }

    #[cfg(feature = "safetensors")]
    pub(crate) fn from_vec(bytes: Vec<u8>) -> Self {
        Self::over(WrappedDevice::from_vec(bytes))
    }

    #[cfg(feature = "safetensors")]
    #[inline]
    pub(crate) fn backing(&self) -> &dyn crate::block::Backing {
        &self.0
    }

    fn over(device: WrappedDevice<'a>) -> Self {
        Self(DeviceInUse::new(device.with_alignment(Alignment::ONE)))
    }

    /// All the bytes: to parse a header, or to cut out a tensor whose type is known at run time.
    pub fn block(&self) -> BlockView<'_> {
        // SAFETY: the bytes live as long as `self`, and nothing writes them.
        unsafe { BlockOf::new(self.0.base, self.0.device.size(), Shared(&self.0)) }
    }

    /// The row-major tensor that starts `offset` bytes in.
    ///
    /// # Errors
    /// `InvalidInput` if it runs past the end or is misaligned for `T`; otherwise as
    /// [`Shape::new`].
    pub fn tensor<T: Element>(&self, offset: usize, dims: &[usize]) -> Result<TensorView<'_, T>> {
        let (block, shape) = (self.block(), Shape::new(T::DTYPE, dims)?);
        block.narrow(within(offset, shape.byte_len(), block.len())?)?.with_shape(shape)?.typed()
    }
}

/// # Safety
/// As [`Weights::map`].
pub(crate) unsafe fn map_file(path: &Path) -> Result<Mmap> {
    if path.is_dir() {
        return Err(error!(Io, "cannot map {}: it is a folder, not a file", path.display()));
    }
    // SAFETY: the caller's promise.
    let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    map.map_err(|cause| error!(Io, "cannot map {}: {cause}", path.display()))
}
