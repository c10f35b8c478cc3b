//! Fills and copies of tensors. A strided tensor takes one device call for each run of adjacent
//! elements.

use std::ops::Range;

use super::{Element, TensorOf};
use crate::block::{Owner, Writable};
use crate::device::Stream;
use crate::error::{Result, error};
use crate::shape::Shape;

/// The bytes of each run of adjacent elements, in the shape's order.
fn runs(shape: &Shape) -> impl Iterator<Item = Range<usize>> {
    shape.runs(shape.order(), shape.run_len(shape.order()))
}

/// Pairs each run with its bytes in a host slice of `len` elements.
fn host_runs(
    shape: &Shape,
    len: usize,
) -> Result<impl Iterator<Item = (Range<usize>, Range<usize>)>> {
    if len != shape.len() {
        return Err(error!(
            InvalidInput,
            "{shape} has {} elements, and the slice has {len}",
            shape.len()
        ));
    }
    Ok(runs(shape).enumerate().map(|(n, run)| (n * run.len()..(n + 1) * run.len(), run)))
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
        runs(&self.shape).try_for_each(|run| self.block.view_mut().narrow(run)?.zero())
    }

    /// Copies each element of `source` to the same index, whatever their strides and orders.
    ///
    /// # Errors
    /// `InvalidInput` unless the types and dimensions are equal; otherwise as
    /// [`BlockOf::copy_from`](crate::BlockOf::copy_from).
    pub fn copy_from(&mut self, source: &TensorOf<T, impl Owner>) -> Result<()> {
        let (from, to) = (&source.shape, &self.shape);
        if from.dims() != to.dims() || from.dtype() != to.dtype() {
            return Err(error!(InvalidInput, "cannot copy {from} into {to}"));
        }
        let order = to.order();
        let run = from.run_len(order).min(to.run_len(order));
        from.runs(order, run).zip(to.runs(order, run)).try_for_each(|(from, to)| {
            self.block.view_mut().narrow(to)?.copy_from(&source.block.view().narrow(from)?)
        })
    }
}

impl<T: Element, O: Owner> TensorOf<T, O> {
    /// Copies the elements into `target`, in the shape's order.
    ///
    /// # Errors
    /// As [`BlockOf::copy_to_host`](crate::BlockOf::copy_to_host).
    pub fn copy_to_host(&self, target: &mut [T]) -> Result<()> {
        let mut runs = host_runs(&self.shape, target.len())?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(target);
        runs.try_for_each(|(host, run)| {
            self.block.view().narrow(run)?.copy_to_host(&mut bytes[host])
        })
    }

    /// The elements, in the shape's order, copied from any device.
    ///
    /// # Errors
    /// As [`copy_to_host`](Self::copy_to_host).
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); self.len()];
        self.copy_to_host(&mut elements)?;
        Ok(elements)
    }
}

impl<T: Element, O: Writable> TensorOf<T, O> {
    /// Copies `source` into the elements, in the shape's order.
    ///
    /// # Errors
    /// As [`BlockOf::copy_from_host`](crate::BlockOf::copy_from_host).
    pub fn copy_from_host(&mut self, source: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(source);
        host_runs(&self.shape, source.len())?.try_for_each(|(host, run)| {
            self.block.view_mut().narrow(run)?.copy_from_host(&bytes[host])
        })
    }
}
