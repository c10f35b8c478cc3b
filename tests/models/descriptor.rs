//! The descriptor parser, on damaged descriptors, against 128-bit arithmetic.

use arbitrary::{Result, Unstructured};
use device_arena::{DType::*, Order, Shape};

pub fn check(input: &mut Unstructured) -> Result<()> {
    let dims: Vec<usize> = (0..input.int_in_range(0..=8)?)
        .map(|_| input.int_in_range(0..=5))
        .collect::<Result<_>>()?;
    let dtype = *input.choose(&[Bool, U16, Bf16, F32, I64, F8E4M3, F6E2M3, F4])?;
    let dtype = if dims.iter().product::<usize>().is_multiple_of(4) { dtype } else { F32 };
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

    assert_eq!(Shape::from_descriptor(parsed.descriptor()).as_ref(), Ok(&parsed));
    let (rank, kept) = (words[0] as usize, parsed.descriptor());
    assert!(rank == 0 || kept[..=2 * rank] == words[..=2 * rank]);
    assert_eq!(kept.last(), words.last());
    let len = parsed.dims().iter().fold(1u128, |len, &dim| len.checked_mul(dim as u128).unwrap());
    let reach = parsed
        .dims()
        .iter()
        .zip(parsed.strides())
        .map(|(&dim, &stride)| dim.saturating_sub(1) as u128 * stride as u128);
    let width = parsed.dtype().bits() as u128;
    let bits = if len == 0 { 0 } else { (reach.sum::<u128>() + 1) * width };
    assert_eq!((parsed.len() as u128, parsed.byte_len() as u128 * 8), (len, bits));
    assert!(!parsed.is_contiguous() || bits == len * width);
    Ok(())
}
