//! The descriptor parser, on damaged descriptors, against 128-bit arithmetic.

use arbitrary::{Result, Unstructured};
use device_arena::{DType, Order, Shape};

pub fn check(input: &mut Unstructured) -> Result<()> {
    let dims: Vec<usize> = (0..input.int_in_range(0..=8)?)
        .map(|_| input.int_in_range(0..=5))
        .collect::<Result<_>>()?;
    let dtype = *input.choose(&[DType::Bool, DType::U16, DType::Bf16, DType::F32, DType::I64])?;
    let shape =
        Shape::with_order(dtype, &dims, *input.choose(&[Order::RowMajor, Order::ColumnMajor])?)
            .unwrap();
    assert_eq!(Shape::from_descriptor(shape.descriptor()).as_ref(), Ok(&shape));

    let mut words = shape.descriptor().to_vec();
    let step = words.len() - 2;
    words[step] = 0;
    for _ in 0..input.int_in_range(1..=3)? {
        let at = input.choose_index(words.len())?;
        words[at] = input.arbitrary::<i64>()? >> input.int_in_range(0..=63)?;
    }
    if input.ratio(1, 8)? {
        words = input.arbitrary()?;
    }
    let Ok(parsed) = Shape::from_descriptor(&words) else { return Ok(()) };

    let step = words.len() - 2;
    words[step] = parsed.descriptor()[step];
    assert_eq!(parsed.descriptor(), words);
    let len = parsed.dims().iter().fold(1u128, |len, &dim| len.checked_mul(dim as u128).unwrap());
    let reach = parsed
        .dims()
        .iter()
        .zip(parsed.strides())
        .map(|(&dim, &stride)| dim.saturating_sub(1) as u128 * stride as u128);
    let bytes =
        if len == 0 { 0 } else { (reach.sum::<u128>() + 1) * parsed.dtype().size() as u128 };
    assert_eq!((parsed.len() as u128, parsed.byte_len() as u128), (len, bytes));
    assert!(!parsed.is_contiguous() || bytes == len * parsed.dtype().size() as u128);
    Ok(())
}
