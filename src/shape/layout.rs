//! `Shape`: how a tensor's elements lie in memory.

use std::fmt;
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use super::words::{self, Words};
use super::{DType, Order};
use crate::error::{Error, Result, error};

/// One number for each axis, on the stack at usual ranks.
pub(super) type PerAxis = SmallVec<[usize; 8]>;

/// Sizes, dimensions and strides must fit a descriptor's `i64` and a pointer's offset.
pub(super) const MAX: usize = i64::MAX as usize;

/// A tensor's element type, dimensions, strides and order.
///
/// No size that a `Shape` reports has overflowed. Up to rank 6 it makes no heap allocation.
///
/// ```
/// use device_arena::{DType, Shape};
///
/// let shape = Shape::new(DType::F32, &[2, 3])?;
/// assert_eq!((shape.strides(), shape.len(), shape.byte_len()), (&[3, 1][..], 6, 24));
/// assert_eq!(shape.descriptor(), [2, 2, 3, 3, 1, 8192, 1, 99]);
/// assert!(Shape::new(DType::F32, &[1 << 32, 1 << 32]).is_err());
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone)]
pub struct Shape {
    /// The descriptor is the only copy of the dimensions and strides.
    pub(super) words: Words,
    pub(super) len: usize,
    pub(super) byte_len: usize,
    pub(super) dtype: DType,
    pub(super) order: Order,
}

impl Shape {
    /// The most axes that a shape can have.
    pub const MAX_RANK: usize = 32;

    /// A contiguous, row-major shape. No dimensions make a scalar.
    ///
    /// # Errors
    /// `InvalidInput` above rank 32, or if packed elements end inside a byte. `Overflow` if the
    /// size in bytes or a stride exceeds `i64`.
    #[inline]
    pub fn new(dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::with_order(dtype, dims, Order::RowMajor)
    }

    /// The first half of [`Shape::new`], for a type of whole bytes: the number of elements.
    #[inline(always)]
    pub(crate) fn count(dtype: DType, dims: &[usize]) -> Result<usize> {
        count(dtype, dims)
    }

    /// The second half. It cannot fail, so a tensor's shape is written once, in its place.
    #[inline(always)]
    pub(crate) fn counted(dtype: DType, dims: &[usize], len: usize) -> Self {
        Self::dense(dtype, dims, Order::RowMajor, len, len * dtype.size())
    }

    /// A contiguous shape in either order.
    ///
    /// # Errors
    /// As [`Shape::new`].
    #[inline]
    pub fn with_order(dtype: DType, dims: &[usize], order: Order) -> Result<Self> {
        let len = count(dtype, dims)?;
        let byte_len = dtype.bytes(len).ok_or_else(|| splits_a_byte(dtype, dims))?;
        Ok(Self::dense(dtype, dims, order, len, byte_len))
    }

    /// A contiguous shape whose sizes have been checked.
    #[inline(always)]
    fn dense(dtype: DType, dims: &[usize], order: Order, len: usize, byte_len: usize) -> Self {
        let words = words::build((dtype, dims, order), len == 0, 1, |strides| {
            let mut stride = 1;
            for axis in order.axes(dims.len()) {
                strides[axis] = stride as i64;
                stride *= dims[axis].max(1);
            }
        });
        Self { words, len, byte_len, dtype, order }
    }

    /// The bytes of block-quantised data, such as GGUF's, whose rows are cut into groups of
    /// `group_len` elements that take `group_bytes` each.
    ///
    /// The result is a row-major `u8` shape in which the last of `dims` has become two axes: the
    /// groups of a row, and the bytes of a group. (GGUF lists dimensions in the opposite order.)
    ///
    /// ```
    /// use device_arena::Shape;
    ///
    /// let q4_0 = Shape::quantized(&[576, 1536], 32, 18)?;
    /// assert_eq!((q4_0.dims(), q4_0.byte_len()), (&[576, 48, 18][..], 497_664));
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Shape::new`], and `InvalidInput` if a group is empty or a row is not whole groups.
    pub fn quantized(dims: &[usize], group_len: usize, group_bytes: usize) -> Result<Self> {
        Self::check_rank(dims.len() + 1)?;
        match dims.split_last() {
            Some((row, outer)) if row.checked_rem(group_len) == Some(0) && group_bytes > 0 => {
                let mut dims = PerAxis::from_slice(outer);
                dims.extend([row / group_len, group_bytes]);
                Self::new(DType::U8, &dims)
            }
            _ => Err(error!(
                InvalidInput,
                "the rows of {dims:?} cannot be cut into groups of {group_len} elements in \
                 {group_bytes} bytes"
            )),
        }
    }

    pub(crate) fn check_rank(rank: usize) -> Result<()> {
        if rank > Self::MAX_RANK {
            return Err(error!(
                InvalidInput,
                "rank {rank} is above the maximum of {}",
                Self::MAX_RANK
            ));
        }
        Ok(())
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.words[0] as usize
    }

    /// The length of each axis.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        bytemuck::cast_slice(&self.words[1..][..self.rank()])
    }

    /// The distance between neighbours along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        bytemuck::cast_slice(&self.words[1 + self.rank()..][..self.rank()])
    }

    /// The order in which slices and copies list the elements.
    #[inline]
    pub fn order(&self) -> Order {
        self.order
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether a dimension is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes from the start of the first element to the end of the last.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// Whether the elements follow one another, without gaps, in the shape's order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        words::element_wise_stride(&self.words) == 1
    }
}

/// The number of elements. A dimension of 0 does not excuse the others from the overflow check,
/// because the strides are still their products.
#[inline]
pub(super) fn count(dtype: DType, dims: &[usize]) -> Result<usize> {
    let bytes = dims.iter().try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)));
    if dims.len() > Shape::MAX_RANK || bytes.is_none_or(|bytes| bytes > MAX) {
        return Err(too_large(dtype, dims));
    }
    Ok(dims.iter().product())
}

#[cold]
fn too_large(dtype: DType, dims: &[usize]) -> Error {
    let overflow = || error!(Overflow, "the size of {dtype} {dims:?} overflows 63 bits");
    Shape::check_rank(dims.len()).err().unwrap_or_else(overflow)
}

#[cold]
pub(super) fn splits_a_byte(dtype: DType, dims: &[usize]) -> Error {
    error!(
        InvalidInput,
        "the {}-bit elements of {dtype} {dims:?} do not fill whole bytes",
        dtype.bits()
    )
}

impl PartialEq for Shape {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.words == other.words
    }
}

impl Eq for Shape {}

impl Hash for Shape {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.descriptor().hash(state);
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.dims())?;
        if self.order == Order::ColumnMajor {
            f.write_str(" column-major")?;
        }
        if !self.is_contiguous() {
            write!(f, " with strides {:?}", self.strides())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shape({self})")
    }
}
