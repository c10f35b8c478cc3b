//! Fills and copies of tensors, from any layout to any other.

use super::{Element, TensorOf};
use crate::block::{Owner, Source, Target, Writable, copy_strided};
use crate::device::Stream;
use crate::error::{Result, Size, error};
use crate::shape::{Shape, Walk};

/// The layout of a slice of `len` elements that lists those of `shape` in its order.
fn listed(shape: &Shape, len: usize) -> Result<Shape> {
    if len != shape.len() {
        return Err(error!(
            InvalidInput,
            "{shape} has {} elements, and the slice has {len}",
            shape.len()
        ));
    }
    Shape::with_order(shape.dtype(), shape.dims(), shape.order())
}

/// An empty vector with room for `len` elements. `Vec::with_capacity` would abort instead of fail.
pub(crate) fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements.try_reserve_exact(len).map_err(|_| {
        error!(OutOfMemory, "the heap has no room for a copy of {}", Size(len * size_of::<T>()))
    })?;
    Ok(elements)
}

impl<T, O: Owner> TensorOf<T, O> {
    /// As [`BlockOf::stream`](crate::BlockOf::stream).
    pub fn stream(&self) -> Option<&Stream> {
        self.block.stream()
    }

    /// Prepares the tensor for work on another stream.
    ///
    /// # Errors
    /// As [`BlockOf::use_on`](crate::BlockOf::use_on), which has the details.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        self.block.use_on(stream)
    }
}

impl<T, O: Writable> TensorOf<T, O> {
    /// Sets every element to zero.
    ///
    /// # Errors
    /// As [`BlockOf::zero`](crate::BlockOf::zero).
    #[inline]
    pub fn zero(&mut self) -> Result<()> {
        if self.shape.is_contiguous() {
            return self.block.zero();
        }
        let walk = Walk::between(&self.shape, &self.shape)?;
        copy_strided(Source::Zeros, Target::Block(self.block.view_mut()), &walk)
    }

    /// Copies each element of `source` to the same index, whatever their strides and orders.
    ///
    /// # Errors
    /// `InvalidInput` unless the types and dimensions are equal, or if packed elements would have
    /// to move within their bytes; otherwise as [`BlockOf::copy_from`](crate::BlockOf::copy_from).
    pub fn copy_from(&mut self, source: &TensorOf<T, impl Owner>) -> Result<()> {
        let (from, to) = (&source.shape, &self.shape);
        if from.dims() != to.dims() || from.dtype() != to.dtype() {
            return Err(error!(InvalidInput, "cannot copy {from} into {to}"));
        }
        let walk = Walk::between(from, to)?;
        copy_strided(
            Source::Block(source.block.view()),
            Target::Block(self.block.view_mut()),
            &walk,
        )
    }
}

impl<T: Element, O: Owner> TensorOf<T, O> {
    /// Copies the elements into `target`, in the shape's order.
    ///
    /// # Errors
    /// As [`BlockOf::copy_to_host`](crate::BlockOf::copy_to_host).
    pub fn copy_to_host(&self, target: &mut [T]) -> Result<()> {
        let walk = Walk::between(&self.shape, &listed(&self.shape, target.len())?)?;
        let target = Target::Slice(bytemuck::cast_slice_mut(target));
        copy_strided(Source::Block(self.block.view()), target, &walk)
    }

    /// The elements, in the shape's order, copied from any device.
    ///
    /// # Errors
    /// `OutOfMemory` if the heap refuses that much; otherwise as
    /// [`copy_to_host`](Self::copy_to_host).
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = reserved(self.len())?;
        if self.shape.is_contiguous() && self.data().host().is_some() {
            elements.extend_from_slice(self.as_slice()?);
        } else {
            elements.resize(self.len(), T::zeroed());
            self.copy_to_host(&mut elements)?;
        }
        Ok(elements)
    }
}

impl<T: Element, O: Writable> TensorOf<T, O> {
    /// Copies `source` into the elements, in the shape's order.
    ///
    /// # Errors
    /// As [`BlockOf::copy_from_host`](crate::BlockOf::copy_from_host).
    pub fn copy_from_host(&mut self, source: &[T]) -> Result<()> {
        let walk = Walk::between(&listed(&self.shape, source.len())?, &self.shape)?;
        let source = Source::Slice(bytemuck::cast_slice(source));
        copy_strided(source, Target::Block(self.block.view_mut()), &walk)
    }
}
