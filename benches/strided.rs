//! Strided copies on the host, beside `ndarray`'s `assign` and a plain blocked loop.
//!
//! All three read and write the same memory. Each figure is the median of rounds in which they
//! take turns, with the middle half as its spread.

mod support;

use std::hint::black_box;

use device_arena::{Arena, CpuDevice, Element, TensorView};
use ndarray::{ArrayView4, ArrayViewMut4, ShapeBuilder};
use support::{Spread, seconds};

const ROUNDS: usize = 15;
/// A round repeats a small copy until it has moved this many bytes.
const ROUND_BYTES: usize = 4 << 20;

type View<T> = fn(TensorView<'_, T>) -> device_arena::Result<TensorView<'_, T>>;

fn main() {
    println!(
        "{:<44}{:>22}{:>22}{:>22}  to the faster",
        "µs for a copy", "copy_from", "ndarray", "blocked loop"
    );
    for side in [64, 1000, 1024, 2048] {
        case::<f32>("transpose", [1, 1, side, side], |x| x.transpose(2, 3));
    }
    case::<f32>("transpose", [1, 1, 768, 3072], |x| x.transpose(2, 3));
    case::<f64>("transpose", [1, 1, 1000, 1000], |x| x.transpose(2, 3));
    case::<f64>("transpose", [1, 1, 1024, 1024], |x| x.transpose(2, 3));
    case::<u16>("transpose", [1, 1, 2048, 2048], |x| x.transpose(2, 3));
    case::<u8>("transpose", [1, 1, 2048, 2048], |x| x.transpose(2, 3));
    case::<f32>("heads first", [8, 512, 12, 64], |x| x.permute(&[0, 2, 1, 3]));
    case::<f32>("heads first", [1, 128, 12, 32], |x| x.permute(&[0, 2, 1, 3]));
    case::<u16>("heads first", [1, 2048, 32, 128], |x| x.permute(&[0, 2, 1, 3]));
    case::<f32>("heads first, keys last", [8, 512, 12, 64], |x| x.permute(&[0, 2, 3, 1]));
    case::<f32>("channels last", [8, 3, 224, 224], |x| x.permute(&[0, 2, 3, 1]));
    case::<u8>("channels first", [8, 224, 224, 3], |x| x.permute(&[0, 3, 1, 2]));
    case::<f32>("a third of each row", [1, 1, 1024, 2304], |x| x.narrow(3, 768..1536));
    case::<f32>("3 of each row", [1, 1, 1 << 18, 4], |x| x.narrow(3, 0..3));
    case::<f32>("1 of each row", [1, 1, 1 << 19, 2], |x| x.narrow(3, 0..1));
    case::<f32>("broadcast column", [1, 1, 1024, 1], |x| x.broadcast(&[1, 1, 1024, 768]));
}

fn case<T: Element + PartialEq>(name: &str, dims: [usize; 4], view: View<T>) {
    let arena = Arena::new(CpuDevice::new().unwrap());
    let mut whole = arena.empty::<T>(&dims).unwrap();
    // Small bytes make no NaN, which would not equal itself.
    whole.block_mut().unwrap().as_mut_slice().unwrap().fill_with(|| fastrand::u8(..64));
    let source = view(whole.view()).unwrap();
    let mut target = arena.zeros::<T>(source.dims()).unwrap();
    let name = format!("{name}, {} {dims:?}", T::DTYPE);

    let dims: [usize; 4] = source.dims().try_into().unwrap();
    let strides: [usize; 4] = source.shape().strides().try_into().unwrap();
    let from = &whole.as_slice().unwrap()[(source.offset() - whole.offset()) / size_of::<T>()..];
    let array = ArrayView4::from_shape(dims.strides(strides), from).unwrap();
    let repeats = ROUND_BYTES.div_ceil(target.shape().byte_len());

    let mut times = [const { Vec::new() }; 5];
    for round in 0..ROUNDS {
        for (contender, times) in times.iter_mut().enumerate() {
            if round == 0 {
                target.zero().unwrap();
            }
            let mut copy = || match (contender, black_box(&mut target).as_mut_slice().unwrap()) {
                (0, _) => target.copy_from(&source).unwrap(),
                (1, to) => ArrayViewMut4::from_shape(dims, to).unwrap().assign(&array),
                (2, to) => blocked::<T, 16>(from, to, dims, strides),
                (3, to) => blocked::<T, 32>(from, to, dims, strides),
                (_, to) => blocked::<T, 64>(from, to, dims, strides),
            };
            times.push(seconds(|| (0..repeats).for_each(|_| copy())) * 1e6 / repeats as f64);
            assert!(round > 0 || array.iter().eq(target.as_slice().unwrap()));
        }
    }
    let [ours, ndarray, loops @ ..] = times.map(Spread::of);
    let best_loop = loops.into_iter().min_by(|a, b| a.median.total_cmp(&b.median)).unwrap();
    let ratio = ours.median / ndarray.median.min(best_loop.median);
    println!("{name:<44}{ours:>22.0}{ndarray:>22.0}{best_loop:>22.0}{ratio:>15.2}");
}

/// What one would write by hand: whole rows where they are adjacent, and otherwise square tiles
/// over the last two axes.
#[inline(never)]
fn blocked<T: Copy, const TILE: usize>(
    from: &[T],
    to: &mut [T],
    dims: [usize; 4],
    strides: [usize; 4],
) {
    let [_, planes, rows, columns] = dims;
    for (plane, to) in to.chunks_exact_mut(rows * columns).enumerate() {
        let from = &from[plane / planes * strides[0] + plane % planes * strides[1]..];
        if strides[3] == 1 {
            for (row, to) in to.chunks_exact_mut(columns).enumerate() {
                to.copy_from_slice(&from[row * strides[2]..][..columns]);
            }
            continue;
        }
        for top in (0..rows).step_by(TILE) {
            for left in (0..columns).step_by(TILE) {
                for row in top..rows.min(top + TILE) {
                    for column in left..columns.min(left + TILE) {
                        to[row * columns + column] = from[row * strides[2] + column * strides[3]];
                    }
                }
            }
        }
    }
}
