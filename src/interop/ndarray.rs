//! Tensors in host memory as `ndarray` views.

use ndarray::{ArrayViewD, ArrayViewMutD, IxDyn, ShapeBuilder, StrideShape};

use crate::block::{Owner, Writable};
use crate::error::Result;
use crate::shape::Shape;
use crate::tensor::{Element, TensorOf};

impl<T: Element, O: Owner> TensorOf<T, O> {
    /// The elements as an `ndarray` view with the same dimensions and strides. Nothing is copied.
    ///
    /// ```
    /// use device_arena::{Arena, CpuDevice};
    ///
    /// let arena = Arena::new(CpuDevice::new()?);
    /// let mut x = arena.empty::<i32>(&[2, 3])?;
    /// x.as_array_mut()?.assign(&ndarray::arr1(&[1, 2, 3]));
    /// assert_eq!(x.narrow(1, 1..3)?.as_array()?.sum(), 10);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot read the device.
    pub fn as_array(&self) -> Result<ArrayViewD<'_, T>> {
        // SAFETY: the layout reaches only this tensor's elements, which are aligned and
        // initialised, and `&self` keeps writers away. A `Shape`'s sizes all fit an `isize`.
        Ok(unsafe { ArrayViewD::from_shape_ptr(layout(self.shape()), self.as_ptr()?) })
    }
}

impl<T: Element, O: Writable> TensorOf<T, O> {
    /// The elements as an `ndarray` view, to write.
    ///
    /// # Errors
    /// As [`as_array`](Self::as_array).
    pub fn as_array_mut(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        // SAFETY: as in `as_array`. A writable tensor has its elements to itself, each once.
        Ok(unsafe { ArrayViewMutD::from_shape_ptr(layout(self.shape()), self.as_mut_ptr()?) })
    }
}

fn layout(shape: &Shape) -> StrideShape<IxDyn> {
    let dims = IxDyn(shape.dims());
    // `ndarray` steps along the axes of an empty array too, and there is no memory to step over.
    // Its own strides for one are all 0.
    if shape.is_empty() { dims.into() } else { dims.strides(IxDyn(shape.strides())) }
}
