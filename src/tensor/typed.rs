//! The tensor type, and access to its elements from the host.

use std::fmt;
use std::marker::PhantomData;

use super::{Dyn, Element};
use crate::block::{Block, BlockOf, BlockView, Owner, Shared, Unique, Writable};
use crate::device::{Data, DeviceId};
use crate::error::{Error, Result, error};
use crate::shape::{DType, Shape};

/// A block with a [`Shape`]. `T` is an [`Element`] or [`Dyn`]. See the aliases, such as [`Tensor`].
///
/// ```
/// use device_arena::{Arena, CpuDevice};
///
/// let arena = Arena::new(CpuDevice::new()?);
/// let mut x = arena.zeros::<f32>(&[2, 4])?;
/// let (mut left, mut right) = x.view_mut().split_at(1, 2)?;
/// left.copy_from_host(&[1.0, 2.0, 3.0, 4.0])?;
/// *right.get_mut(&[1, 1])? = 9.0;
/// assert_eq!(x.as_slice()?, [1.0, 2.0, 0.0, 0.0, 3.0, 4.0, 0.0, 9.0]);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone)]
pub struct TensorOf<T, O> {
    /// Runs from the first element to the last, and is aligned for them. The bytes between the
    /// elements of a strided tensor may be another tensor's, so such a block never gets out.
    pub(crate) block: BlockOf<O>,
    /// If the block is writable, no two indices name one element.
    pub(super) shape: Shape,
    element: PhantomData<T>,
}

/// A writable tensor that borrows its memory, from an arena or from another tensor.
pub type Tensor<'a, T> = TensorOf<T, Unique<'a>>;

/// A read-only view of a tensor or of [`Weights`](super::Weights).
pub type TensorView<'a, T> = TensorOf<T, Shared<'a>>;

static_assertions::assert_impl_all!(Tensor<'static, f32>: Send, Sync);
static_assertions::assert_not_impl_any!(Tensor<'static, f32>: Clone);
static_assertions::assert_impl_all!(TensorView<'static, Dyn>: Send, Sync, Clone);

impl<O: Owner> BlockOf<O> {
    /// A row-major tensor over the start of the block. To keep the block, call this on a view.
    ///
    /// # Errors
    /// As [`Shape::new`] and [`with_shape`](Self::with_shape).
    pub fn into_tensor<T: Element>(self, dims: &[usize]) -> Result<TensorOf<T, O>> {
        self.with_shape(Shape::new(T::DTYPE, dims)?)?.typed()
    }

    /// A tensor of any type, order and strides over the start of the block.
    ///
    /// # Errors
    /// `InvalidInput` if the block is too short or misaligned for the elements, or if the strides
    /// interleave or repeat them.
    pub fn with_shape(mut self, shape: Shape) -> Result<TensorOf<Dyn, O>> {
        let (len, dtype) = (shape.byte_len(), shape.dtype());
        if len > self.len {
            return Err(error!(
                InvalidInput,
                "{shape} needs {len} bytes, and the block has {}", self.len
            ));
        }
        if !dtype.alignment().is_aligned(self.position) {
            let offset = self.offset();
            return Err(error!(
                InvalidInput,
                "the address at offset {offset} is not aligned for {dtype}"
            ));
        }
        check_nested(&shape)?;
        self.len = len;
        Ok(TensorOf::new(self, shape))
    }
}

pub(crate) fn check_nested(shape: &Shape) -> Result<()> {
    if !shape.is_nested() {
        return Err(error!(InvalidInput, "the axes of {shape} overlap, which a tensor's must not"));
    }
    Ok(())
}

impl<T, O: Owner> TensorOf<T, O> {
    /// The caller upholds what the fields' comments say.
    #[inline]
    pub(crate) fn new(block: BlockOf<O>, shape: Shape) -> Self {
        debug_assert_eq!(block.len, shape.byte_len(), "the block ends with the last element");
        Self { block, shape, element: PhantomData }
    }

    /// The element type, dimensions, strides and order.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The length of each axis.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        self.shape.dims()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.is_empty()
    }

    /// Bytes from the device's [`data`](crate::Device::data) to the first element.
    #[inline]
    pub fn offset(&self) -> usize {
        self.block.offset()
    }

    /// Where the first element is.
    #[inline]
    pub fn data(&self) -> Data {
        self.block.data()
    }

    /// The device that the tensor is on.
    pub fn device_id(&self) -> DeviceId {
        self.block.device_id()
    }

    /// The tensor's bytes.
    ///
    /// # Errors
    /// `InvalidInput` unless the tensor is contiguous.
    #[inline]
    pub fn block(&self) -> Result<BlockView<'_>> {
        self.check_contiguous().map(|()| self.block.view())
    }

    /// Gives up the shape, and keeps the tensor's bytes.
    ///
    /// # Errors
    /// `InvalidInput` unless the tensor is contiguous.
    #[inline]
    pub fn into_block(self) -> Result<BlockOf<O>> {
        self.check_contiguous().map(|()| self.block)
    }

    /// Forgets the element type until run time.
    pub fn into_dyn(self) -> TensorOf<Dyn, O> {
        TensorOf::new(self.block, self.shape)
    }

    #[inline]
    fn check_contiguous(&self) -> Result<()> {
        #[cold]
        fn strided(shape: &Shape) -> Error {
            error!(InvalidInput, "{shape} is not contiguous; copy it, or use its strides")
        }
        if self.shape.is_contiguous() { Ok(()) } else { Err(strided(&self.shape)) }
    }
}

impl<T, O: Writable> TensorOf<T, O> {
    /// The tensor's bytes, to write.
    ///
    /// # Errors
    /// `InvalidInput` unless the tensor is contiguous.
    #[inline]
    pub fn block_mut(&mut self) -> Result<Block<'_>> {
        self.check_contiguous().map(|()| self.block.view_mut())
    }
}

impl<O: Owner> TensorOf<Dyn, O> {
    /// The tensor with its element type known. `bool` and the 8-bit floats are viewed as `u8`.
    /// Packed and complex elements are reached through the tensor's [`block`](Self::block).
    ///
    /// # Errors
    /// `InvalidInput` if the elements are of another type.
    #[inline]
    pub fn typed<T: Element>(self) -> Result<TensorOf<T, O>> {
        use DType::*;
        match (self.shape.dtype(), T::DTYPE) {
            (Bool | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | F8E8M0, U8) => {}
            (found, wanted) if found == wanted => {}
            (_, wanted) => {
                return Err(error!(InvalidInput, "cannot view {} as {wanted}", self.shape));
            }
        }
        Ok(TensorOf::new(self.block, self.shape))
    }
}

impl<T: Element, O: Owner> TensorOf<T, O> {
    /// The elements, in the shape's order.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot read the device; `InvalidInput` unless contiguous.
    #[inline]
    pub fn as_slice(&self) -> Result<&[T]> {
        Ok(bytemuck::cast_slice(self.block()?.into_slice()?))
    }

    /// The element at `index`.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot read the device; `InvalidInput` out of bounds.
    pub fn get(&self, index: &[usize]) -> Result<&T> {
        let at = self.shape.locate(index)?;
        let bytes = self.block.view().narrow(at..at + size_of::<T>())?;
        Ok(bytemuck::from_bytes(bytes.into_slice()?))
    }

    /// The first element, for a kernel that takes a pointer and strides.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot read the device.
    #[inline]
    pub fn as_ptr(&self) -> Result<*const T> {
        Ok(self.block.host()?.cast().as_ptr())
    }
}

impl<T: Element, O: Writable> TensorOf<T, O> {
    /// The elements, to write.
    ///
    /// # Errors
    /// As [`as_slice`](Self::as_slice).
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        Ok(bytemuck::cast_slice_mut(self.block_mut()?.into_slice()?))
    }

    /// The element at `index`, to write.
    ///
    /// # Errors
    /// As [`get`](Self::get).
    pub fn get_mut(&mut self, index: &[usize]) -> Result<&mut T> {
        let at = self.shape.locate(index)?;
        let bytes = self.block.view_mut().narrow(at..at + size_of::<T>())?;
        Ok(bytemuck::from_bytes_mut(bytes.into_slice()?))
    }

    /// The first element, for a kernel that writes through a pointer and strides.
    ///
    /// # Errors
    /// As [`as_ptr`](Self::as_ptr).
    #[inline]
    pub fn as_mut_ptr(&mut self) -> Result<*mut T> {
        self.as_ptr().map(<*const T>::cast_mut)
    }
}

impl<'a, T: Element> Tensor<'a, T> {
    /// The elements, for as long as the tensor could have lived.
    ///
    /// # Errors
    /// As [`as_slice`](Self::as_slice).
    #[inline]
    pub fn into_slice(self) -> Result<&'a mut [T]> {
        Ok(bytemuck::cast_slice_mut(self.into_block()?.into_slice()?))
    }
}

impl<'a, T: Element> TensorView<'a, T> {
    /// The elements, for as long as the view could have lived.
    ///
    /// # Errors
    /// As [`as_slice`](Self::as_slice).
    #[inline]
    pub fn into_slice(self) -> Result<&'a [T]> {
        Ok(bytemuck::cast_slice(self.into_block()?.into_slice()?))
    }
}

impl<T, O: Owner> fmt::Debug for TensorOf<T, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} at offset {} of {})", self.shape, self.offset(), self.device_id())
    }
}
