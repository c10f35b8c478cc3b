//! Transposes in SSE2's registers, which every x86-64 processor has.

use std::arch::x86_64::*;

use crate::shape::Axis;

/// The bytes in a register, and so in each side of a square.
pub(super) const BYTES: usize = size_of::<__m128i>();

/// Copies a tile of elements of `len` bytes, one square at a time.
///
/// # Safety
/// As [`copy`](super::host::copy). `len` is 1, 2, 4 or 8. Elements are adjacent along `row` in the
/// target and along `column` in the source, and each axis has at least [`BYTES`] of them.
#[inline(always)]
pub(super) unsafe fn transpose(
    source: *const u8,
    target: *mut u8,
    len: usize,
    row: Axis,
    column: Axis,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            1 => squares::<16>(source, target, row, column),
            2 => squares::<8>(source, target, row, column),
            4 => squares::<4>(source, target, row, column),
            _ => squares::<2>(source, target, row, column),
        }
    }
}

/// A square has `SIDE` by `SIDE` elements. The last one along an axis overlaps the one before it,
/// so that no elements are left over.
#[inline]
unsafe fn squares<const SIDE: usize>(source: *const u8, target: *mut u8, row: Axis, column: Axis) {
    let len = BYTES / SIDE;
    let starts =
        |count: usize| (0..count.div_ceil(SIDE)).map(move |n| (n * SIDE).min(count - SIDE));
    for down in starts(column.count) {
        for along in starts(row.count) {
            // SAFETY: the square lies within the tile, and each of its lines is adjacent elements.
            unsafe {
                let source = source.add(down * len + along * row.source);
                let target = target.add(down * column.target + along * len);
                let mut lines: [__m128i; SIDE] =
                    std::array::from_fn(|n| _mm_loadu_si128(source.add(n * row.source).cast()));
                for _ in 0..SIDE.ilog2() {
                    lines = riffle(lines);
                }
                for (n, line) in lines.into_iter().enumerate() {
                    _mm_storeu_si128(target.add(n * column.target).cast(), line);
                }
            }
        }
    }
}

/// Interleaves the first half of the elements with the second. That rotates the bits of each
/// element's position by one, so `log2(SIDE)` riffles exchange its line and its place in the line.
#[inline(always)]
fn riffle<const SIDE: usize>(lines: [__m128i; SIDE]) -> [__m128i; SIDE] {
    let mut mixed = lines;
    for n in 0..SIDE / 2 {
        let (a, b) = (lines[n], lines[n + SIDE / 2]);
        // SAFETY: SSE2 is a part of x86-64.
        (mixed[2 * n], mixed[2 * n + 1]) = unsafe {
            match SIDE {
                16 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                8 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
            }
        };
    }
    mixed
}
