use device_arena::ErrorKind::{InvalidInput, Io};
use device_arena::{Alignment, Arena, Bf16, DType, F16, Order, Shape, Weights, WrappedDevice};

use crate::{cpu_arena, refused};

#[test]
fn zeros_clears_what_an_earlier_request_left() {
    let mut arena = cpu_arena();
    arena.empty::<F16>(&[100]).unwrap().as_mut_slice().unwrap().fill(F16(0x3c00));
    arena.reset();
    assert_eq!(arena.zeros::<Bf16>(&[100]).unwrap().as_slice().unwrap(), [Bf16(0); 100]);
}

#[test]
#[cfg(feature = "half")]
fn the_half_crates_types_view_the_same_elements() {
    let arena = cpu_arena();
    let mut x = arena.empty::<half::bf16>(&[1]).unwrap();
    x.copy_from_host(&[half::bf16::ONE]).unwrap();
    assert_eq!(x.into_dyn().typed::<Bf16>().unwrap().as_slice().unwrap(), [Bf16(0x3f80)]);
}

#[test]
fn a_run_time_type_is_checked_and_bool_is_viewed_as_u8() {
    let arena = cpu_arena();
    let mask = arena.tensor(Shape::new(DType::Bool, &[3]).unwrap()).unwrap();
    refused(mask.view().typed::<i8>(), InvalidInput, &["bool [3]", "i8"]);
    assert_eq!(mask.typed::<u8>().unwrap().len(), 3);
}

#[test]
fn copies_between_orders_match_by_index() {
    let arena = cpu_arena();
    let mut rows = arena.empty::<i32>(&[2, 3]).unwrap();
    rows.copy_from_host(&[1, 2, 3, 4, 5, 6]).unwrap();
    let shape = Shape::with_order(DType::I32, &[2, 3], Order::ColumnMajor).unwrap();
    let mut columns = arena.tensor(shape).unwrap().typed().unwrap();
    columns.copy_from(&rows).unwrap();
    assert_eq!(columns.as_slice().unwrap(), [1, 4, 2, 5, 3, 6]);
    assert_eq!(columns.reshape(&[3, 2]).unwrap().get(&[0, 1]), Ok(&5));
}

#[test]
fn a_strided_part_gives_no_slice_over_its_siblings_elements() {
    let arena = cpu_arena();
    let (mut left, _right) = arena.zeros::<f32>(&[2, 4]).unwrap().split_at(1, 2).unwrap();
    refused(left.as_slice(), InvalidInput, &["not contiguous"]);
    refused(left.as_mut_slice(), InvalidInput, &["not contiguous"]);
    refused(left.block_mut(), InvalidInput, &["not contiguous"]);
    refused(left.reshape(&[4]), InvalidInput, &["without a copy"]);
}

#[test]
fn strides_that_repeat_an_element_make_no_tensor() {
    let arena = cpu_arena();
    for strides in [[0, 1], [1, 1], [2, 1]] {
        let shape = Shape::strided(DType::U8, &[2, 3], &strides, Order::RowMajor).unwrap();
        refused(arena.tensor(shape.clone()), InvalidInput, &["overlap"]);
        refused(arena.alloc(64).unwrap().with_shape(shape), InvalidInput, &["overlap"]);
    }
}

#[test]
fn views_and_copies_out_of_range_are_refused() {
    let arena = cpu_arena();
    let mut x = arena.zeros::<f32>(&[2, 3]).unwrap();
    refused(x.view().reshape(&[7]), InvalidInput, &["6 elements"]);
    refused(x.view().narrow(2, 0..1), InvalidInput, &["axis 2"]);
    refused(x.view().narrow(1, 2..4), InvalidInput, &["2..4"]);
    refused(x.view().transpose(0, 2), InvalidInput, &["axis 2"]);
    refused(x.view().split_at(0, 3), InvalidInput, &["0..3"]);
    refused(x.get(&[2, 0]), InvalidInput, &["[2, 0]"]);
    refused(x.get(&[0]), InvalidInput, &["[0]"]);
    refused(x.copy_from_host(&[0.0; 5]), InvalidInput, &["6", "5"]);
    refused(x.copy_from(&arena.zeros(&[3, 2]).unwrap()), InvalidInput, &["[3, 2]"]);
    refused(x.block().unwrap().split_at(25), InvalidInput, &["24 bytes"]);
    refused(x.block().unwrap().into_tensor::<f64>(&[4]), InvalidInput, &["32 bytes"]);
}

#[test]
fn elements_are_aligned_on_a_device_that_is_not() {
    let device = WrappedDevice::from_vec(vec![0; 2048]).with_alignment(Alignment::new(1).unwrap());
    let arena = Arena::new(device);
    arena.alloc(1).unwrap();
    assert!(arena.zeros::<f64>(&[2]).unwrap().as_ptr().unwrap().is_aligned());
    assert_eq!(
        arena.shape_block(&Shape::new(DType::U8, &[]).unwrap()).unwrap().as_ptr().unwrap().addr()
            % 256,
        0
    );
}

#[test]
fn mapped_weights_are_viewed_in_place_at_their_elements_alignment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [&[0; 152][..], bytemuck::cast_slice(&[1.5f32, 2.5])].concat()).unwrap();
    // SAFETY: nothing else has the file.
    let weights = unsafe { Weights::map(&file) }.unwrap();
    let view = weights.tensor::<f32>(152, &[2]).unwrap();
    assert_eq!(view.as_slice().unwrap(), [1.5, 2.5]);
    assert_eq!(
        view.as_ptr().unwrap().addr(),
        weights.block().as_slice().unwrap().as_ptr().addr() + 152
    );
    refused(weights.tensor::<f32>(150, &[1]), InvalidInput, &["offset 150", "not aligned"]);
    refused(weights.tensor::<f32>(152, &[3]), InvalidInput, &["160 bytes"]);
    refused(weights.tensor::<f32>(usize::MAX, &[1]), InvalidInput, &["160 bytes"]);
    // SAFETY: there is no such file.
    refused(unsafe { Weights::map("no-such-file") }, Io, &["no-such-file"]);
}
