//! Shapes with any strides.

use super::layout::{MAX, count, splits_a_byte};
use super::{DType, Order, Shape, Walk, words};
use crate::error::{Result, error};

impl Shape {
    /// A shape with the given strides, which count elements. A stride of 0 repeats elements,
    /// and only [`broadcast`](crate::TensorView::broadcast) gives a tensor such a shape.
    ///
    /// # Errors
    /// As [`Shape::new`], and `InvalidInput` unless there is one stride for each dimension.
    pub fn strided(dtype: DType, dims: &[usize], strides: &[usize], order: Order) -> Result<Self> {
        let len = count(dtype, dims)?;
        if strides.len() != dims.len() {
            return Err(error!(
                InvalidInput,
                "strides {strides:?} do not match dimensions {dims:?}"
            ));
        }
        let extent = dims.iter().zip(strides).try_fold(1usize, |extent, (&dim, &stride)| {
            let reach = dim.saturating_sub(1).checked_mul(stride)?;
            extent.checked_add(reach).filter(|_| stride <= MAX)
        });
        let fits = |extent: &usize| extent.checked_mul(dtype.size()).is_some_and(|n| n <= MAX);
        let Some(extent) = extent.filter(fits) else {
            return Err(error!(
                Overflow,
                "strides {strides:?} of {dtype} {dims:?} overflow 63 bits"
            ));
        };
        let step = if len == 0 { 1 } else { element_wise_stride(dims, strides, order) };
        let fill = |words: &mut [i64]| words.copy_from_slice(bytemuck::cast_slice(strides));
        let words = words::build((dtype, dims, order), len == 0, step, fill);
        let extent = if len == 0 { 0 } else { extent };
        let byte_len = dtype.bytes(extent).ok_or_else(|| splits_a_byte(dtype, dims))?;
        let shape = Self { words, len, byte_len, dtype, order };
        // If a byte held packed elements of two views, two threads could write it at once.
        if dtype.is_packed() && Walk::between(&shape, &shape).is_err() {
            return Err(splits_a_byte(dtype, dims));
        }
        Ok(shape)
    }
}

/// The one step that visits every element in `order`, or 0 if there is none.
fn element_wise_stride(dims: &[usize], strides: &[usize], order: Order) -> usize {
    let mut axes = order.axes(dims.len()).filter(|&axis| dims[axis] > 1).peekable();
    let step = axes.peek().map_or(1, |&axis| strides[axis]);
    let mut expected = step;
    for axis in axes {
        if strides[axis] != expected {
            return 0;
        }
        expected = expected.saturating_mul(dims[axis]);
    }
    step
}
