//! Writing the words of a descriptor, which are also how a shape stores its dimensions and strides.

use smallvec::SmallVec;

use super::{DType, Order};

const INLINE: usize = word_count(6);
pub(super) const EMPTY: i64 = 8;
pub(super) const ROW_MAJOR: i64 = b'c' as i64;
pub(super) const COLUMN_MAJOR: i64 = b'f' as i64;
/// What a scalar has in place of dimensions and strides.
pub(super) const SCALAR: [i64; 2] = [0, 1];

pub(super) type Words = SmallVec<[i64; INLINE]>;

#[inline]
pub(super) const fn word_count(rank: usize) -> usize {
    if rank == 0 { 6 } else { 2 * rank + 4 }
}

/// A descriptor whose strides `strides` fills in. It is built in a plain array, which the compiler
/// can keep in registers where the rank is known.
#[inline(always)]
pub(super) fn build(
    (dtype, dims, order): (DType, &[usize], Order),
    empty: bool,
    step: usize,
    strides: impl FnOnce(&mut [i64]),
) -> Words {
    let count = word_count(dims.len());
    if count > INLINE {
        let mut words = vec![0; count];
        fill(&mut words, (dtype, dims, order), empty, step);
        strides(&mut words[1 + dims.len()..][..dims.len()]);
        return Words::from_vec(words);
    }
    let mut words = [0; INLINE];
    fill(&mut words[..count], (dtype, dims, order), empty, step);
    strides(&mut words[1 + dims.len()..][..dims.len()]);
    Words::from_buf_and_len(words, count)
}

#[inline(always)]
fn fill(
    words: &mut [i64],
    (dtype, dims, order): (DType, &[usize], Order),
    empty: bool,
    step: usize,
) {
    let count = words.len();
    let (head, tail) = words.split_at_mut(count - 3);
    head[0] = dims.len() as i64;
    let body = if dims.is_empty() { &SCALAR } else { bytemuck::cast_slice(dims) };
    head[1..][..body.len()].copy_from_slice(body);
    tail.copy_from_slice(&[
        dtype.flags() | if empty { EMPTY } else { 0 },
        step as i64,
        if order == Order::RowMajor { ROW_MAJOR } else { COLUMN_MAJOR },
    ]);
}

#[inline]
pub(super) fn element_wise_stride(words: &[i64]) -> i64 {
    words[words.len() - 2]
}
