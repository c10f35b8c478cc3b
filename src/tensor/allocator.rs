//! Code that runs on any allocator.

use super::{Element, TensorOf};
use crate::block::{BlockOf, Writable};
use crate::error::Result;
use crate::shape::Shape;

/// An [`Arena`](crate::Arena), a [`Pool`](crate::Pool) or a [`PlannedArena`](crate::PlannedArena),
/// so that one forward pass can be recorded on a pool and then served from its plan.
///
/// ```
/// use device_arena::{Allocator, Arena, CpuDevice, Pool, Result};
///
/// fn forward(memory: &impl Allocator) -> Result<f32> {
///     let x = memory.zeros::<f32>(&[2, 3])?;
///     Ok(x.as_slice()?.iter().sum())
/// }
///
/// assert_eq!(forward(&Arena::new(CpuDevice::new()?))?, forward(&Pool::new(CpuDevice::new()?)?)?);
/// # Ok::<(), device_arena::Error>(())
/// ```
pub trait Allocator {
    /// What keeps a block's memory alive.
    type Owner<'a>: Writable
    where
        Self: 'a;

    /// A block of `len` bytes whose contents are left-overs.
    ///
    /// # Errors
    /// As the allocator's own `alloc`.
    fn alloc(&self, len: usize) -> Result<BlockOf<Self::Owner<'_>>>;

    /// A row-major tensor whose contents are left-overs.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc) and [`BlockOf::into_tensor`].
    fn empty<T: Element>(&self, dims: &[usize]) -> Result<TensorOf<T, Self::Owner<'_>>> {
        let shape = Shape::new(T::DTYPE, dims)?;
        self.alloc(shape.byte_len())?.with_shape(shape)?.typed()
    }

    /// A row-major tensor of zeros.
    ///
    /// # Errors
    /// As [`empty`](Self::empty) and [`TensorOf::zero`].
    fn zeros<T: Element>(&self, dims: &[usize]) -> Result<TensorOf<T, Self::Owner<'_>>> {
        let mut tensor = self.empty(dims)?;
        tensor.zero()?;
        Ok(tensor)
    }
}
