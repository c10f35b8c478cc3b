//! Tensors and shape blocks from an arena.

use super::Arena;
use crate::align::Alignment;
use crate::block::{Block, Unique};
use crate::device::Device;
use crate::error::Result;
use crate::shape::{DType, Shape};
use crate::tensor::{Allocator, Dyn, Element, Tensor, TensorOf, TensorView, check_nested};

impl<D: Device> Arena<D> {
    /// A row-major tensor whose contents are left-overs of earlier blocks, perhaps of another
    /// request's.
    ///
    /// # Errors
    /// As [`Shape::new`] and [`alloc`](Self::alloc).
    #[inline(always)]
    pub fn empty<T: Element>(&self, dims: &[usize]) -> Result<Tensor<'_, T>> {
        let len = Shape::count(T::DTYPE, dims)?;
        let block = self.alloc_aligned(len * size_of::<T>(), T::DTYPE.alignment())?;
        Ok(TensorOf::new(block, Shape::counted(T::DTYPE, dims, len)))
    }

    /// A row-major tensor of zeros. Pages that the arena has not handed out before stay untouched.
    ///
    /// Its padding is zero too, so that a kernel can treat a run of such tensors as one.
    ///
    /// # Errors
    /// As [`empty`](Self::empty) and [`TensorOf::zero`].
    #[inline]
    pub fn zeros<T: Element>(&self, dims: &[usize]) -> Result<Tensor<'_, T>> {
        let shape = Shape::new(T::DTYPE, dims)?;
        let block = self.alloc_zeroed(shape.byte_len(), T::DTYPE.alignment())?;
        Ok(TensorOf::new(block, shape))
    }

    /// As [`alloc_aligned`](Self::alloc_aligned), but filled as [`zeros`](Self::zeros) is.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc) and [`Block::zero`].
    #[inline]
    pub fn alloc_zeroed(&self, len: usize, alignment: Alignment) -> Result<Block<'_>> {
        // These may run foreign code. Once they have passed, nothing can allocate before this does.
        self.check_limit()?;
        self.check_ready()?;
        let start = self.used_bytes();
        self.filled(len, alignment, |block| {
            if block.is_empty() {
                return Ok(());
            }
            // Asking which pages are untouched is a system call, which a warm arena must not make.
            let is_cold = self.cursor.get() > self.warm.get();
            let fill =
                |all: &mut Block<'_>| if is_cold { all.zero_sparingly() } else { all.zero() };
            // SAFETY: these are the held bytes that the cursor has passed for this block.
            unsafe { block.fill_with_padding(start..self.used_bytes(), fill) }
        })
    }

    /// A tensor of any type, order and strides. Its contents are left-overs.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc), and `InvalidInput` if the strides interleave or repeat elements.
    pub fn tensor(&self, shape: Shape) -> Result<Tensor<'_, Dyn>> {
        check_nested(&shape)?;
        Ok(TensorOf::new(self.alloc_aligned(shape.byte_len(), shape.dtype().alignment())?, shape))
    }

    /// A block that holds the [descriptor](Shape::descriptor) of `shape` for kernels to read,
    /// aligned to at least 256 bytes.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc) and [`TensorOf::copy_from_host`]. During graph capture the upload
    /// is refused: take the descriptor from a [`ShapeCache`](crate::ShapeCache) beforehand.
    pub fn shape_block(&self, shape: &Shape) -> Result<TensorView<'_, i64>> {
        let words = shape.descriptor();
        let shape = Shape::new(DType::I64, &[words.len()])?;
        let upload = |block: &mut Block<'_>| block.copy_from_host(bytemuck::cast_slice(words));
        let block = self.filled(shape.byte_len(), Alignment::DEFAULT, upload)?;
        Ok(TensorOf::new(block.into(), shape))
    }

    /// A block that `fill` has written. If that fails, the block is taken back.
    #[inline]
    fn filled(
        &self,
        len: usize,
        alignment: Alignment,
        fill: impl FnOnce(&mut Block<'_>) -> Result<()>,
    ) -> Result<Block<'_>> {
        let before = self.cursor.get();
        let mut block = self.alloc_aligned(len, alignment)?;
        let after = self.cursor.get();
        let filled = fill(&mut block);
        if filled.is_err() && self.cursor.get() == after {
            self.cursor.set(before);
        }
        filled.map(|()| block)
    }
}

impl<D: Device> Allocator for Arena<D> {
    type Owner<'a>
        = Unique<'a>
    where
        D: 'a;

    #[inline]
    fn alloc(&self, len: usize) -> Result<Block<'_>> {
        self.alloc(len)
    }

    #[inline]
    fn empty<T: Element>(&self, dims: &[usize]) -> Result<Tensor<'_, T>> {
        self.empty(dims)
    }

    #[inline]
    fn zeros<T: Element>(&self, dims: &[usize]) -> Result<Tensor<'_, T>> {
        self.zeros(dims)
    }
}
