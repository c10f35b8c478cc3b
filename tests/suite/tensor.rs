use device_arena::ErrorKind::{InvalidInput, Io, OutOfMemory};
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

#[test]
fn a_broadcast_repeats_elements_and_can_be_cut_and_copied() {
    let arena = cpu_arena();
    let mut column = arena.empty::<i32>(&[2, 1]).unwrap();
    column.copy_from_host(&[1, 2]).unwrap();
    let wide = column.view().broadcast(&[2, 2, 3]).unwrap();
    assert_eq!((wide.shape().strides(), wide.get(&[1, 1, 2])), (&[0, 1, 0][..], Ok(&2)));
    refused(wide.as_slice(), InvalidInput, &["not contiguous"]);
    let mut copy = arena.empty(&[2, 2, 2]).unwrap();
    copy.copy_from(&wide.narrow(2, 1..3).unwrap()).unwrap();
    assert_eq!(copy.into_slice().unwrap(), [1, 1, 2, 2, 1, 1, 2, 2]);
    for dims in [&[3, 1][..], &[2]] {
        refused(column.view().broadcast(dims), InvalidInput, &["cannot broadcast"]);
    }
}

#[test]
fn a_broadcast_to_no_elements_shows_none() {
    let arena = cpu_arena();
    let bias = arena.zeros::<i32>(&[1, 2]).unwrap();
    for dims in [&[0, 2][..], &[0, 3, 2]] {
        let none = bias.view().broadcast(dims).unwrap();
        assert_eq!((none.to_vec(), none.as_slice()), (Ok(vec![]), Ok(&[][..])));
        assert_eq!(none.into_block().unwrap().len(), 0);
    }
}

#[test]
#[cfg_attr(asan, ignore = "AddressSanitizer ends the process where the heap would refuse")]
fn a_vector_too_large_for_the_heap_is_an_error() {
    let arena = cpu_arena();
    let one = arena.zeros::<f32>(&[]).unwrap();
    refused(one.view().broadcast(&[1 << 58]).unwrap().to_vec(), OutOfMemory, &["1.0 EiB"]);
}

#[test]
fn a_permutation_names_each_axis_once() {
    let arena = cpu_arena();
    let x = arena.zeros::<u8>(&[2, 3, 4]).unwrap();
    let moved = x.view().permute(&[2, 0, 1]).unwrap();
    assert_eq!((moved.dims(), moved.shape().strides()), (&[4, 2, 3][..], &[1, 12, 4][..]));
    for axes in [&[0, 1][..], &[0, 1, 1], &[0, 1, 3], &[0, 1, 2, 3]] {
        refused(x.view().permute(axes), InvalidInput, &["each axis"]);
    }
}

#[test]
fn only_a_contiguous_tensor_becomes_a_slice_or_a_block() {
    let pool = crate::cpu_pool(crate::MIB);
    let mut x = pool.zeros::<f32>(&[2, 4]).unwrap();
    refused(x.view_mut().narrow(1, 0..2).unwrap().into_slice(), InvalidInput, &["not contiguous"]);
    refused(x.view().narrow(1, 0..2).unwrap().into_block(), InvalidInput, &["not contiguous"]);
    x.view_mut().narrow(0, 1..2).unwrap().into_slice().unwrap().fill(1.0);
    let block = x.into_block().unwrap();
    assert_eq!((block.len(), pool.stats().live_bytes()), (32, 32));
    assert_eq!(
        block.view().into_tensor::<f32>(&[8]).unwrap().into_slice().unwrap()[3..5],
        [0.0, 1.0]
    );
}

#[test]
fn packed_tensors_are_cut_and_copied_in_whole_bytes_only() {
    let arena = cpu_arena();
    let packed = |dims: &[usize]| arena.tensor(Shape::new(DType::F4, dims).unwrap()).unwrap();
    let (mut x, mut right) = (packed(&[2, 4]), packed(&[2, 2]));
    x.block_mut().unwrap().copy_from_host(&[1, 2, 3, 4]).unwrap();
    right.copy_from(&x.view().narrow(1, 2..4).unwrap()).unwrap();
    x.view_mut().narrow(1, 0..2).unwrap().zero().unwrap();
    assert_eq!(right.block().unwrap().as_slice().unwrap(), [2, 4]);
    assert_eq!(x.block().unwrap().as_slice().unwrap(), [0, 2, 0, 4]);

    refused(x.view().narrow(1, 1..3), InvalidInput, &["inside a byte"]);
    refused(x.view().split_at(1, 1), InvalidInput, &["whole bytes"]);
    refused(x.view().typed::<u8>(), InvalidInput, &["f4"]);
    let turned = x.view().transpose(0, 1).unwrap();
    refused(packed(&[4, 2]).copy_from(&turned), InvalidInput, &["split bytes"]);
}
