//! Other tensors over the same memory. None of these touches the device.

use std::ops::Range;

use super::{Tensor, TensorOf, TensorView};
use crate::block::{Borrowed, Owner, Writable};
use crate::error::Result;

impl<T, O: Owner> TensorOf<T, O> {
    /// Borrows the tensor, read-only.
    #[inline]
    pub fn view(&self) -> TensorView<'_, T> {
        TensorOf::new(self.block.view(), self.shape.clone())
    }
}

impl<T, O: Writable> TensorOf<T, O> {
    /// Borrows the tensor, for example to cut it up and have it back whole afterwards.
    #[inline]
    pub fn view_mut(&mut self) -> Tensor<'_, T> {
        TensorOf::new(self.block.view_mut(), self.shape.clone())
    }
}

/// These use up `self`, even when they fail, so that they chain. To keep a tensor, start from its
/// [`view`](TensorOf::view) or [`view_mut`](TensorOf::view_mut).
impl<T, O: Owner> TensorOf<T, O> {
    /// The same elements, in the same order, under other dimensions.
    ///
    /// # Errors
    /// `InvalidInput` if their number differs, or if no strides can express the result.
    pub fn reshape(self, dims: &[usize]) -> Result<Self> {
        Ok(Self::new(self.block, self.shape.reshape(dims)?))
    }

    /// The tensor with two axes exchanged.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such axis.
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        Ok(Self::new(self.block, self.shape.transpose(a, b)?))
    }

    /// The tensor whose axis `n` is this one's axis `axes[n]`.
    ///
    /// # Errors
    /// `InvalidInput` unless `axes` names each axis once.
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        Ok(Self::new(self.block, self.shape.permute(axes)?))
    }
}

impl<T> TensorView<'_, T> {
    /// The elements repeated to fill `dims`, by NumPy's rule: axes are matched from the last, and
    /// one that is missing or has length 1 repeats with a stride of 0.
    ///
    /// ```
    /// use device_arena::{Arena, CpuDevice};
    ///
    /// let arena = Arena::new(CpuDevice::new()?);
    /// let mut bias = arena.empty::<i32>(&[2])?;
    /// bias.copy_from_host(&[1, 2])?;
    /// assert_eq!(bias.view().broadcast(&[3, 2])?.to_vec()?, [1, 2, 1, 2, 1, 2]);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// Only a read-only view has this method, so that no repeated element can be written:
    ///
    /// ```compile_fail,E0599
    /// # let arena = device_arena::Arena::new(device_arena::CpuDevice::new()?);
    /// arena.zeros::<i32>(&[2])?.broadcast(&[3, 2])?;
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the dimensions do not match; otherwise as
    /// [`Shape::new`](crate::Shape::new).
    pub fn broadcast(self, dims: &[usize]) -> Result<Self> {
        let shape = self.shape.broadcast(dims)?;
        // An element that is repeated no times leaves the view without bytes.
        Ok(Self::new(self.block.narrow(0..shape.byte_len())?, shape))
    }
}

/// Likewise, for a tensor that borrows its memory.
impl<T, O: Borrowed> TensorOf<T, O> {
    /// The part in `range` along `axis`.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such axis or range, or if it splits a byte of packed elements.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (shape, start) = self.shape.narrow(axis, range)?;
        Ok(Self::new(self.block.narrow(start..start + shape.byte_len())?, shape))
    }

    /// The parts before `index` and from `index` on, along `axis`. They share no element.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such axis, or it is shorter than `index`.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        let rest = index..self.shape.dim(axis)?;
        // SAFETY: the parts have different indices, hence different elements, and a tensor
        // touches no bytes but its elements'.
        let twin = Self::new(unsafe { self.block.duplicate() }, self.shape.clone());
        Ok((twin.narrow(axis, 0..index)?, self.narrow(axis, rest)?))
    }
}

impl<'a, T> From<Tensor<'a, T>> for TensorView<'a, T> {
    #[inline]
    fn from(tensor: Tensor<'a, T>) -> Self {
        Self::new(tensor.block.into(), tensor.shape)
    }
}
