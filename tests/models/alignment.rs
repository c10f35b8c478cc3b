//! The alignment math against 128-bit arithmetic. The crate root includes `src/align.rs`.

use arbitrary::{Result, Unstructured};

use crate::align::{Alignment, within};

/// Any number, but most often one near 0, a power of two or the maximum.
fn edgy(input: &mut Unstructured) -> Result<usize> {
    let near = usize::from(input.arbitrary::<u8>()?).wrapping_sub(128);
    Ok(match input.int_in_range(0..=2)? {
        0 => near,
        1 => (1usize << input.int_in_range(0..=63)?).wrapping_add(near),
        _ => input.arbitrary()?,
    })
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let (a, b, len) = (edgy(input)?, edgy(input)?, edgy(input)?);
    assert_eq!(Alignment::new(a).is_ok(), a.count_ones() == 1);
    let unit = 1u128 << input.int_in_range(0..=63)?;
    let alignment = Alignment::new(unit as usize).unwrap();
    let up = |value: usize| (value as u128).div_ceil(unit) * unit;
    let down = |value: usize| value as u128 / unit * unit;
    let narrow = |value: u128| usize::try_from(value).ok();

    assert_eq!(alignment.round_up(a), narrow(up(a)));
    assert_eq!(alignment.round_down(a) as u128, down(a));
    assert_eq!(alignment.padding(a) as u128, up(a) - a as u128);
    assert_eq!(alignment.is_aligned(a), up(a) == a as u128);
    assert_eq!(alignment.place(a, len), narrow(up(a) + len as u128).map(|end| up(a) as usize..end));
    assert_eq!(within(a, len, b).is_ok(), a as u128 + len as u128 <= b as u128);

    let (low, high) = (a.min(b), a.max(b));
    let inward = alignment.inward(low..high);
    assert_eq!((inward.start as u128, inward.end as u128), (up(low).min(down(high)), down(high)));
    if let (true, Some(end)) = (low < high, narrow(up(high))) {
        assert_eq!(alignment.outward(low..high), down(low) as usize..end);
    }
    let next = down(a) + up(len);
    let expected = (down(a) > 0 && next <= down(b)).then_some(next as usize);
    assert_eq!(alignment.bump(down(a) as usize, down(b) as usize, len), expected);
    Ok(())
}
