//! The strided copy in host memory.
//!
//! The plain case copies run after run along the target's innermost axis, which is called the *row*.
//! In a transpose the source's innermost axis is another one, the *column*, and going along a row
//! would read a new cache line for every element. So rows and columns are copied together in small
//! square tiles. A row and a column make a *plane*, and the walk's other loops only repeat that.
//!
//! Every function here has the safety condition of [`copy`], for the runs that it is given.

use std::convert::Infallible;

use crate::shape::{Axis, Walk};

/// The bytes in a cache line. A longer run is left to `memcpy`.
const LINE: usize = 64;
/// The least runs along each side of a tile.
const TILE: usize = 64;
/// The least bytes that each side of a tile spans, so that one whose runs lie close is longer.
const TILE_SPAN: usize = 4096;

/// Copies the runs of `walk`, which has an axis.
///
/// # Safety
/// Each run can be read at `source` and written at `target`, and no run that is read overlaps one
/// that is written.
pub(super) unsafe fn copy(source: *const u8, target: *mut u8, walk: &Walk) {
    let copy = match walk.run {
        1 => planes::<Exactly<1>>,
        2 => planes::<Exactly<2>>,
        3 => planes::<UpToTwice<2>>,
        4 => planes::<Exactly<4>>,
        5..8 => planes::<UpToTwice<4>>,
        8 => planes::<Exactly<8>>,
        9..16 => planes::<UpToTwice<8>>,
        16 => planes::<Exactly<16>>,
        17..=32 => planes::<UpToTwice<16>>,
        33..=64 => planes::<UpToTwice<32>>,
        65..=128 => planes::<UpToTwice<64>>,
        _ => planes::<Long>,
    };
    // SAFETY: the caller's promise, and the mover suits the run.
    unsafe { copy(source, target, walk) }
}

/// Fills the runs of `walk`, which has an axis, with zeros.
///
/// # Safety
/// Each run can be written at `target`.
pub(super) unsafe fn zero(target: *mut u8, walk: &Walk) {
    if walk.run > LINE {
        // SAFETY: the caller's promise.
        return for_each(&walk.axes, |_, to| unsafe { target.add(to).write_bytes(0, walk.run) });
    }
    let axes = walk.axes.iter().map(|&axis| Axis { source: 0, ..axis }).collect();
    // SAFETY: the caller's promise, and every run is read from the start of the zeros.
    unsafe { copy([0; LINE].as_ptr(), target, &Walk { run: walk.run, axes }) }
}

#[inline(always)]
fn for_each(axes: &[Axis], mut visit: impl FnMut(usize, usize)) {
    let Ok(()) = Axis::try_for_each::<Infallible>(axes, |from, to| {
        visit(from, to);
        Ok(())
    });
}

/// A way to copy one run. A call to `memcpy` would cost more than a short run itself.
trait Mover {
    /// The length of every run, if the type fixes it.
    const LEN: Option<usize> = None;

    unsafe fn copy(source: *const u8, target: *mut u8, len: usize);
}

/// For a run of `N` bytes.
struct Exactly<const N: usize>;

/// For a run of `N` to `2 * N` bytes: its first `N`, and its last `N`.
struct UpToTwice<const N: usize>;

/// For a run of any length.
struct Long;

impl<const N: usize> Mover for Exactly<N> {
    const LEN: Option<usize> = Some(N);

    #[inline(always)]
    unsafe fn copy(source: *const u8, target: *mut u8, _: usize) {
        // SAFETY: the caller's promise.
        unsafe { source.copy_to_nonoverlapping(target, N) }
    }
}

impl<const N: usize> Mover for UpToTwice<N> {
    #[inline(always)]
    unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
        debug_assert!((N..=2 * N).contains(&len));
        // SAFETY: both parts lie within the run.
        unsafe {
            source.copy_to_nonoverlapping(target, N);
            source.add(len - N).copy_to_nonoverlapping(target.add(len - N), N);
        }
    }
}

impl Mover for Long {
    #[inline(always)]
    unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { source.copy_to_nonoverlapping(target, len) }
    }
}

unsafe fn planes<M: Mover>(source: *const u8, target: *mut u8, walk: &Walk) {
    let (run, mut outer) = (walk.run, walk.axes.clone());
    let row = outer.remove(0);
    let denser = (0..outer.len()).filter(|&at| (1..row.source).contains(&outer[at].source));
    let transposed = denser.min_by_key(|&at| outer[at].source).filter(|_| run < LINE);
    let column = match transposed {
        None if outer.is_empty() => Axis { count: 1, source: 0, target: 0 },
        _ => outer.remove(transposed.unwrap_or(0)),
    };
    let is_small = row.count.max(column.count) <= TILE;
    // SAFETY: the planes together are the walk's runs.
    unsafe {
        if transposed.is_none() && row.count * run >= LINE {
            for_each(&outer, |from, to| {
                rows::<M>(source.add(from), target.add(to), run, row, column)
            });
        } else if is_small {
            for_each(&outer, |from, to| {
                tile::<M>(source.add(from), target.add(to), run, row, column)
            });
        } else {
            for_each(&outer, |from, to| {
                tiles::<M>(source.add(from), target.add(to), run, row, column)
            });
        }
    }
}

unsafe fn tiles<M: Mover>(source: *const u8, target: *mut u8, run: usize, row: Axis, column: Axis) {
    // Where each piece of an axis starts, and the piece.
    let pieces = |axis: Axis| {
        let side = TILE.max(TILE_SPAN / axis.source.max(axis.target).max(1));
        let piece = move |start| Axis { count: side.min(axis.count - start), ..axis };
        (0..axis.count).step_by(side).map(move |start| (start, piece(start)))
    };
    let row_pieces = pieces(row);
    for (down, column) in pieces(column) {
        for (along, row) in row_pieces.clone() {
            // SAFETY: the tile is a part of the plane.
            unsafe {
                let source = source.add(down * column.source + along * row.source);
                let target = target.add(down * column.target + along * row.target);
                tile::<M>(source, target, run, row, column);
            }
        }
    }
}

#[inline(always)]
unsafe fn tile<M: Mover>(source: *const u8, target: *mut u8, run: usize, row: Axis, column: Axis) {
    #[cfg(target_arch = "x86_64")]
    if let Some(len @ ..=8) = M::LEN
        && (row.target, column.source) == (len, len)
        && row.count.min(column.count) * len >= super::square::BYTES
    {
        // SAFETY: the caller's promise, and the checks above.
        return unsafe { super::square::transpose(source, target, len, row, column) };
    }
    // A short inner loop would spend its time starting and stopping.
    let (row, column) = if row.count < column.count.min(8) { (column, row) } else { (row, column) };
    // SAFETY: the same runs, in either order.
    unsafe { rows::<M>(source, target, run, row, column) }
}

#[inline(always)]
unsafe fn rows<M: Mover>(source: *const u8, target: *mut u8, run: usize, row: Axis, column: Axis) {
    for down in 0..column.count {
        // SAFETY: each offset is that of a run of the plane, and `value` has room for a run.
        unsafe {
            let (source, target) =
                (source.add(down * column.source), target.add(down * column.target));
            match M::LEN {
                // One value fills the row. With constant steps, this loop is vectorised.
                Some(len) if (row.source, row.target) == (0, len) => {
                    let mut value = [0; LINE];
                    M::copy(source, value.as_mut_ptr(), len);
                    (0..row.count)
                        .for_each(|at| M::copy(value.as_ptr(), target.add(at * len), len));
                }
                _ => (0..row.count).for_each(|at| {
                    M::copy(source.add(at * row.source), target.add(at * row.target), run)
                }),
            }
        }
    }
}
