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
        (&[1, 2, 2, 8192, 1, 99], "element-wise stride"),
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
