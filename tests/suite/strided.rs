//! Copies between random layouts, large enough for tiles, against one element at a time.

use device_arena::{Arena, Element, Order, Shape};
use fastrand::Rng;

use crate::cpu_arena;

/// A layout of `dims` whose axes nest in any order, some with gaps. If it `repeats`, some have a
/// length of 1, to be broadcast.
fn layout<T: Element>(random: &mut Rng, dims: &[usize], repeats: bool) -> Shape {
    let dims: Vec<_> =
        dims.iter().map(|&dim| if repeats && random.u8(..6) == 0 { 1 } else { dim }).collect();
    let mut axes: Vec<_> = (0..dims.len()).rev().collect();
    if random.bool() {
        random.shuffle(&mut axes);
    }
    let (mut strides, mut stride) = (vec![0; dims.len()], 1);
    for axis in axes {
        strides[axis] = stride + usize::from(random.u8(..4) == 0);
        stride = strides[axis] * dims[axis];
    }
    let order = if random.bool() { Order::RowMajor } else { Order::ColumnMajor };
    Shape::strided(T::DTYPE, &dims, &strides, order).unwrap()
}

/// The position of each element, with the indices in row-major order.
fn positions(shape: &Shape) -> Vec<usize> {
    shape.dims().iter().zip(shape.strides()).fold(vec![0], |starts, (&dim, &stride)| {
        starts.iter().flat_map(|start| (0..dim).map(move |at| start + at * stride)).collect()
    })
}

fn check<T: Element + PartialEq>(arena: &Arena, random: &mut Rng) {
    let rank = random.usize(1..=4);
    let mut dims: Vec<_> = (0..rank).map(|n| random.usize(1..=[140, 80, 3, 2][n])).collect();
    random.shuffle(&mut dims);
    let (from, to) = (layout::<T>(random, &dims, true), layout::<T>(random, &dims, false));
    let [source, mut target] = [&from, &to].map(|shape| {
        let mut block = arena.alloc(shape.byte_len()).unwrap();
        random.fill(block.as_mut_slice().unwrap());
        block
    });
    let view =
        source.view().with_shape(from).unwrap().typed::<T>().unwrap().broadcast(&dims).unwrap();
    let (size, context) = (size_of::<T>(), format!("{} into {to}", view.shape()));

    // The gaps are compared too: they may be another tensor's.
    let (mut copied, mut zeroed) =
        (target.as_slice().unwrap().to_vec(), target.as_slice().unwrap().to_vec());
    for (from, to) in positions(view.shape()).into_iter().zip(positions(&to)) {
        copied[to * size..][..size]
            .copy_from_slice(&source.as_slice().unwrap()[from * size..][..size]);
        zeroed[to * size..][..size].fill(0);
    }
    let mut tensor = target.view_mut().with_shape(to.clone()).unwrap().typed::<T>().unwrap();
    tensor.copy_from(&view).unwrap();
    let listed = tensor.to_vec().unwrap();
    assert!(target.as_slice().unwrap() == copied, "{context}");
    target.view_mut().with_shape(to.clone()).unwrap().zero().unwrap();
    assert!(target.as_slice().unwrap() == zeroed, "{context}");
    target.view_mut().with_shape(to).unwrap().typed().unwrap().copy_from_host(&listed).unwrap();
    assert!(target.as_slice().unwrap() == copied, "{context}");
}

#[test]
fn any_layout_is_copied_to_any_other_and_no_gap_is_touched() {
    let mut arena = cpu_arena();
    for seed in 0..crate::scale::scaled(400) as u64 {
        for check in [check::<u8>, check::<u16>, check::<u32>, check::<u64>] {
            check(&arena, &mut Rng::with_seed(seed));
            arena.reset();
        }
    }
}
