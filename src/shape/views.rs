//! The shapes of views.

use std::ops::Range;

use super::Shape;
use super::layout::PerAxis;
use crate::error::{Result, error};

impl Shape {
    fn rearranged(&self, dims: &[usize], strides: &[usize]) -> Result<Self> {
        Self::strided(self.dtype(), dims, strides, self.order())
    }

    pub(crate) fn dim(&self, axis: usize) -> Result<usize> {
        let dim = self.dims().get(axis).copied();
        dim.ok_or_else(|| error!(InvalidInput, "{self} has no axis {axis}"))
    }

    /// The same elements, in the same order, under other dimensions.
    pub(crate) fn reshape(&self, dims: &[usize]) -> Result<Self> {
        let dense = Self::with_order(self.dtype(), dims, self.order())?;
        if dense.len() != self.len() {
            let (from, to) = (self.len(), dense.len());
            return Err(error!(
                InvalidInput,
                "cannot reshape {self} to {dims:?}: {from} elements are not {to}"
            ));
        }
        if self.is_contiguous() {
            return Ok(dense);
        }
        // From the fastest axis outward, each new axis is cut from a run of evenly spaced
        // elements. A run takes in the next old axis only if that continues its spacing.
        let mut old = self.long_axes(self.order().axes(self.rank()));
        let (mut run, mut step) = (1usize, 1usize);
        let mut strides = PerAxis::from_elem(0, dims.len());
        for axis in self.order().axes(dims.len()) {
            while !run.is_multiple_of(dims[axis]) {
                match old.next() {
                    Some(next) if run == 1 => (run, step) = next,
                    Some((dim, stride)) if step.checked_mul(run) == Some(stride) => run *= dim,
                    _ => {
                        return Err(error!(
                            InvalidInput,
                            "cannot reshape {self} to {dims:?} without a copy"
                        ));
                    }
                }
            }
            strides[axis] = step;
            run /= dims[axis];
            if run > 1 {
                step *= dims[axis];
            }
        }
        self.rearranged(dims, &strides)
    }

    /// The part in `range` along `axis`, and the byte at which it starts.
    pub(crate) fn narrow(&self, axis: usize, range: Range<usize>) -> Result<(Self, usize)> {
        if range.start > range.end || range.end > self.dim(axis)? {
            return Err(error!(InvalidInput, "{range:?} is not a range of axis {axis} of {self}"));
        }
        let mut dims = PerAxis::from_slice(self.dims());
        dims[axis] = range.len();
        let part = self.rearranged(&dims, self.strides())?;
        let first = if part.is_empty() { 0 } else { range.start * self.strides()[axis] };
        let start = self.dtype().bytes(first).ok_or_else(|| {
            error!(InvalidInput, "{range:?} of axis {axis} of {self} starts inside a byte")
        })?;
        Ok((part, start))
    }

    pub(crate) fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.dim(a.max(b))?;
        let (mut dims, mut strides) = (PerAxis::from(self.dims()), PerAxis::from(self.strides()));
        dims.swap(a, b);
        strides.swap(a, b);
        self.rearranged(&dims, &strides)
    }

    pub(crate) fn permute(&self, axes: &[usize]) -> Result<Self> {
        if axes.len() != self.rank() || !(0..self.rank()).all(|axis| axes.contains(&axis)) {
            return Err(error!(InvalidInput, "{axes:?} does not name each axis of {self} once"));
        }
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect::<PerAxis>();
        self.rearranged(&pick(self.dims()), &pick(self.strides()))
    }

    /// The elements repeated to fill `dims`, with the axes matched from the last.
    pub(crate) fn broadcast(&self, dims: &[usize]) -> Result<Self> {
        Self::check_rank(dims.len())?;
        let mismatch = || error!(InvalidInput, "cannot broadcast {self} to {dims:?}");
        let added = dims.len().checked_sub(self.rank()).ok_or_else(mismatch)?;
        let mut strides = PerAxis::from_elem(0, dims.len());
        for (axis, (&dim, &stride)) in (added..).zip(self.dims().iter().zip(self.strides())) {
            match dim {
                _ if dim == dims[axis] => strides[axis] = stride,
                1 => {}
                _ => return Err(mismatch()),
            }
        }
        self.rearranged(dims, &strides)
    }

    /// The dimension and stride of each of `axes` that has more than one element.
    fn long_axes(&self, axes: impl Iterator<Item = usize>) -> impl Iterator<Item = (usize, usize)> {
        axes.map(|axis| (self.dims()[axis], self.strides()[axis])).filter(|&(dim, _)| dim > 1)
    }

    /// Whether each axis steps over all that the finer ones reach, so that no two indices can
    /// name one element.
    pub(crate) fn is_nested(&self) -> bool {
        if self.is_contiguous() {
            return true;
        }
        let mut axes: smallvec::SmallVec<[_; 8]> = self.long_axes(0..self.rank()).collect();
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let mut reach = 0;
        axes.iter().all(|&(dim, stride)| {
            let clear = stride > reach;
            reach += (dim - 1) * stride;
            clear
        })
    }

    /// The byte at which the element at `index` starts.
    pub(crate) fn locate(&self, index: &[usize]) -> Result<usize> {
        debug_assert!(!self.dtype().is_packed(), "no Rust type views packed elements");
        if index.len() != self.rank() || index.iter().zip(self.dims()).any(|(i, dim)| i >= dim) {
            return Err(error!(InvalidInput, "{index:?} is not an index of {self}"));
        }
        let element: usize = index.iter().zip(self.strides()).map(|(i, stride)| i * stride).sum();
        Ok(element * self.dtype().size())
    }
}
