use device_arena::ErrorKind::{InvalidInput, Overflow};
use device_arena::{Alignment, DType, Order, Shape};

use crate::{cpu_arena, refused};

#[test]
fn alignments_that_are_no_power_of_two_are_refused() {
    for bytes in [0, 3, 257, usize::MAX] {
        refused(Alignment::new(bytes), InvalidInput, &[&bytes.to_string(), "power of two"]);
    }
}

#[test]
fn descriptors_have_the_documented_words() {
    let words = |shape: device_arena::Result<Shape>| shape.unwrap().descriptor().to_vec();
    assert_eq!(words(Shape::new(DType::F32, &[2, 3])), [2, 2, 3, 3, 1, 8192, 1, 99]);
    assert_eq!(words(Shape::new(DType::F32, &[])), [0, 0, 1, 8192, 1, 99]);
    assert_eq!(words(Shape::new(DType::U8, &[0])), [1, 0, 1, 32768 + 8388608 + 8, 1, 99]);
    assert_eq!(
        words(Shape::strided(DType::Bf16, &[2, 3], &[6, 2], Order::RowMajor)),
        [2, 2, 3, 6, 2, 2048, 2, 99]
    );
    assert_eq!(
        words(Shape::strided(DType::F16, &[2, 3], &[4, 1], Order::RowMajor)),
        [2, 2, 3, 4, 1, 4096, 0, 99]
    );
    for (dtype, flags) in
        [(DType::I16, 65536), (DType::I32, 131072), (DType::I64, 262144), (DType::Bool, 524288)]
    {
        assert_eq!(words(Shape::new(dtype, &[1]))[3], flags);
    }
}

#[test]
fn rank_32_works_and_33_does_not() {
    let shape = Shape::new(DType::I8, &[2; 32]).unwrap();
    assert_eq!((shape.len(), shape.strides()[0], shape.descriptor().len()), (1 << 32, 1 << 31, 68));
    assert_eq!(Shape::from_descriptor(shape.descriptor()), Ok(shape));
    refused(Shape::new(DType::I8, &[1; 33]), InvalidInput, &["rank 33"]);
}

#[test]
fn a_product_that_overflows_is_an_error_never_a_short_block() {
    let arena = cpu_arena();
    for dims in [&[1 << 32, 1 << 32][..], &[usize::MAX, 2], &[1 << 62], &[0, 1 << 40, 1 << 40]] {
        refused(arena.zeros::<f32>(dims), Overflow, &["overflows"]);
    }
    refused(Shape::strided(DType::F32, &[3], &[1 << 62], Order::RowMajor), Overflow, &["strides"]);
    assert_eq!(arena.used_bytes(), 0);
}

#[test]
fn a_malformed_descriptor_is_refused_by_field() {
    let cases: [(&[i64], _); 12] = [
        (&[], "length"),
        (&[2, 2, 3, 3, 1, 8192, 1], "length"),
        (&[2, 2, 3, 3, 1, 8192, 1, 99, 0], "length"),
        (&[33, 0, 0, 0], "rank 33"),
        (&[-1, 0, 1, 8192, 1, 99], "rank -1"),
        (&[1, -2, 1, 8192, 1, 99], "dimension 0"),
        (&[2, 2, 3, 3, -1, 8192, 1, 99], "stride 1"),
        (&[1, 2, 1, 8192 + 4096, 1, 99], "flags"),
        (&[1, 2, 1, 8192 + 8, 1, 99], "flags"),
        (&[1, 2, 1, 8192, 1, 100], "order 100"),
        (&[1, 2, 2, 8192, 3, 99], "element-wise stride"),
        (&[0, 5, 1, 8192, 1, 99], "scalar"),
    ];
    for (words, field) in cases {
        refused(Shape::from_descriptor(words), InvalidInput, &[field]);
    }
    refused(
        Shape::from_descriptor(&[2, 1 << 40, 1 << 40, 1 << 40, 1, 8192, 1, 99]),
        Overflow,
        &["overflow"],
    );
}

#[test]
fn libnd4js_scalars_empty_arrays_and_views_are_read() {
    const F32: i64 = 8192;
    const EMPTY: i64 = 8;
    const VIEW: i64 = 1 << 25;
    let cases: [(&[i64], &[usize], &[usize]); 13] = [
        // Scalars: of six words, and of the four that older versions have.
        (&[0, 0, 1, F32 | VIEW, -1, 99], &[], &[]),
        (&[0, 0, 0, F32, 0, 99], &[], &[]),
        (&[0, F32, 1, 99], &[], &[]),
        // Empty arrays: without axes, with strides of 0, and without the flag.
        (&[0, 0, 1, F32 | EMPTY, 1, 99], &[0], &[1]),
        (&[0, F32 | EMPTY, 1, 99], &[0], &[1]),
        (&[2, 0, 3, 0, 0, F32 | EMPTY, -1, 99], &[0, 3], &[0, 0]),
        (&[1, 0, 1, F32, 1, 99], &[0], &[1]),
        (&[1, 0, 4, F32 | EMPTY | VIEW, 4, 99], &[0], &[4]),
        // Views, whose element-wise stride may be a 1 that nobody worked out.
        (&[2, 3, 2, 1, 3, F32 | VIEW, 1, 99], &[3, 2], &[1, 3]),
        (&[1, 2, 2, F32, 1, 99], &[2], &[2]),
        (&[2, 1, 1, 7, 5, F32 | VIEW, 5, 99], &[1, 1], &[7, 5]),
        (&[2, 2, 3, 3, 1, F32 | 1 << 26 | 1 << 27, 0, 99], &[2, 3], &[3, 1]),
        (&[2, 2, 3, 3, 1, F32 | 1 << 37, 0, 99], &[2, 3], &[3, 1]),
    ];
    for (words, dims, strides) in cases {
        let expected = Shape::strided(DType::F32, dims, strides, Order::RowMajor);
        assert_eq!(Shape::from_descriptor(words), expected, "{words:?}");
    }
    // Sparse arrays and strings are laid out in other ways.
    for flags in [F32 | 2, 1 << 20] {
        refused(Shape::from_descriptor(&[1, 2, 1, flags, 1, 99]), InvalidInput, &["flags"]);
    }
}

#[test]
fn types_that_libnd4j_lacks_have_their_sizes_and_none_of_its_flags() {
    use DType::*;
    let types = [F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F6E2M3, F6E3M2, F4, C64];
    for ((dtype, bytes), number) in
        types.into_iter().zip([12, 12, 12, 12, 12, 9, 9, 6, 96]).zip(1..)
    {
        let shape = Shape::new(dtype, &[3, 4]).unwrap();
        assert_eq!(shape.descriptor(), [2, 3, 4, 4, 1, number << 48, 1, 99]);
        assert_eq!(shape.byte_len(), bytes);
        assert_eq!(Shape::from_descriptor(shape.descriptor()), Ok(shape));
    }
}

#[test]
fn packed_elements_must_fill_whole_bytes() {
    let strided = |strides| Shape::strided(DType::F4, &[3, 2], strides, Order::RowMajor);
    assert_eq!(strided(&[4, 1]).unwrap().byte_len(), 5);
    assert_eq!(Shape::new(DType::F4, &[1 << 62]).unwrap().byte_len(), 1 << 61);
    for shape in [
        strided(&[3, 1]),
        strided(&[5, 3]),
        Shape::new(DType::F4, &[3]),
        Shape::new(DType::F6E2M3, &[2]),
    ] {
        refused(shape, InvalidInput, &["whole bytes"]);
    }
}

#[test]
fn quantized_rows_must_be_whole_groups() {
    assert_eq!(Shape::quantized(&[2, 512], 256, 144), Shape::new(DType::U8, &[2, 2, 144]));
    for (dims, len, bytes) in [(&[2, 48][..], 32, 18), (&[], 1, 1), (&[0], 0, 1), (&[32], 32, 0)] {
        refused(Shape::quantized(dims, len, bytes), InvalidInput, &["groups"]);
    }
    refused(Shape::quantized(&[1 << 62], 1, 18), Overflow, &["overflows"]);
}
