//! The descriptor that kernels read, laid out as libnd4j's `shapeInfo`.

use super::words::{COLUMN_MAJOR, EMPTY, ROW_MAJOR, SCALAR, element_wise_stride, word_count};
use super::{DType, Order, Shape};
use crate::error::{Result, error};

/// Bits 25 to 37, in which libnd4j notes that an array is a view, is padded, needs a copy or
/// takes its offset from an input. They say nothing about the layout.
const NOTES: i64 = (1 << 38) - (1 << 25);

impl Shape {
    /// The words that a kernel reads: `[rank, dims…, strides…, flags, element-wise stride, order]`.
    ///
    /// - A scalar has `0, 1` in place of its dimensions and strides.
    /// - The flags are bf16 2048, f16 4096, f32 8192, f64 16384, i8 32768, i16 65536, i32 131072,
    ///   i64 262144 or bool 524288, plus 8388608 if unsigned and 8 if empty.
    /// - A type that libnd4j lacks sets none of its type bits, so that its kernels cannot take it
    ///   for another. It has a number from bit 48 on: f8e4m3 1, f8e5m2 2, f8e4m3fnuz 3,
    ///   f8e5m2fnuz 4, f8e8m0 5, f6e2m3 6, f6e3m2 7, f4 8, c64 9. Packed types count elements too.
    /// - The element-wise stride is the one step that visits every element in order, or 0.
    /// - The order is 99 (`c`, row-major) or 102 (`f`, column-major).
    #[inline]
    pub fn descriptor(&self) -> &[i64] {
        &self.words
    }

    /// Parses a [descriptor](Shape::descriptor), of this crate or of libnd4j.
    ///
    /// libnd4j has several ways to write one layout, and the shape's own descriptor can differ
    /// from `words` in these:
    ///
    /// - The flags that mark views, padding and pending copies (bits 25 to 37) are dropped.
    /// - An element-wise stride of -1, 0 or 1 is worked out from the strides, because libnd4j
    ///   writes each of them without looking.
    /// - A dimension of 0 makes the shape empty, with or without the flag.
    /// - Rank 0 may have four words, without a dimension and a stride. With the empty flag it has
    ///   no elements, and becomes the shape `[0]`.
    ///
    /// # Errors
    /// `InvalidInput` or `Overflow`, naming the field that is wrong. Strings, sparse arrays and
    /// negative strides have no `Shape`.
    pub fn from_descriptor(words: &[i64]) -> Result<Self> {
        let malformed = |what: String| error!(InvalidInput, "malformed descriptor: {what}");
        let rank = match words.first() {
            None => return Err(malformed("its length is 0".into())),
            Some(&rank) if (0..=Self::MAX_RANK as i64).contains(&rank) => rank as usize,
            Some(rank) => return Err(malformed(format!("rank {rank} is not in 0..=32"))),
        };
        let (found, expected) = (words.len(), word_count(rank));
        let (body, flags, step, order) = match *words {
            [0, flags, step, order] | [0, 0 | 1, -1..=1, flags, step, order] => {
                // One axis, of length 0 and stride 1.
                let body: &[i64] = if flags & EMPTY != 0 { &[0, 1] } else { &[] };
                (body, flags, step, order)
            }
            [0, dim, stride, _, _, _] => {
                return Err(malformed(format!(
                    "a scalar's dimension and stride are {SCALAR:?}, not [{dim}, {stride}]"
                )));
            }
            [_, ref body @ .., flags, step, order] if found == expected => {
                (body, flags, step, order)
            }
            _ => {
                return Err(malformed(format!(
                    "its length is {found} words, and should be {expected}"
                )));
            }
        };
        let rank = body.len() / 2;
        if let Some(at) = body.iter().position(|&word| word < 0) {
            let field = if at < rank { "dimension" } else { "stride" };
            return Err(malformed(format!("{field} {} is negative ({})", at % rank, body[at])));
        }
        let dtype = DType::from_flags(flags & !(EMPTY | NOTES))
            .ok_or_else(|| malformed(format!("flags {flags} name no element type")))?;
        let order = match order {
            ROW_MAJOR => Order::RowMajor,
            COLUMN_MAJOR => Order::ColumnMajor,
            _ => return Err(malformed(format!("order {order} is neither 99 nor 102"))),
        };
        let (dims, strides) = bytemuck::cast_slice(body).split_at(rank);
        let shape = Self::strided(dtype, dims, strides, order)?;
        if flags & EMPTY != 0 && !shape.is_empty() {
            return Err(malformed(format!("the empty bit of flags {flags} contradicts {dims:?}")));
        }
        if shape.len() > 1 && ![-1, 0, 1, element_wise_stride(&shape.words)].contains(&step) {
            return Err(malformed(format!(
                "element-wise stride {step} contradicts strides {strides:?}"
            )));
        }
        Ok(shape)
    }
}
