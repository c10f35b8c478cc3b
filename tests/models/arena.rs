//! Arena operations against a model that is one number: the cursor.

use arbitrary::{Result, Unstructured};
use device_arena::{Alignment, Arena, Block, CpuDevice, Device, ErrorKind, WrappedDevice};

struct Model {
    base: u128,
    unit: u128,
    limit: u128,
    cursor: u128,
    peak: u128,
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let alignment = Alignment::new(1 << input.int_in_range(0..=10)?).unwrap();
    let size = input.int_in_range(0..=1 << 18)?;
    let device: Box<dyn Device> = match input.arbitrary()? {
        true => {
            Box::new(CpuDevice::builder().capacity(1 << 19).alignment(alignment).build().unwrap())
        }
        false => Box::new(WrappedDevice::from_vec(vec![0; size]).with_alignment(alignment)),
    };
    let (base, limit) = (device.data().address().unwrap().into(), size.min(device.capacity()));
    let mut model =
        Model { base, unit: alignment.get() as u128, limit: limit as u128, cursor: 0, peak: 0 };
    let mut arena = Arena::new(device).with_limit(limit);
    for _ in 0..3 {
        run(&arena, &mut model, input, 0)?;
        arena.reset();
        model.cursor = 0;
        assert_eq!(arena.peak_bytes() as u128, model.peak.min(arena.device().capacity() as u128));
    }
    Ok(())
}

fn run(
    arena: &Arena<impl Device>,
    model: &mut Model,
    input: &mut Unstructured,
    depth: u32,
) -> Result<()> {
    let mut blocks: Vec<(u8, Block<'_>)> = Vec::new();
    for _ in 0..input.int_in_range(0..=12)? {
        match input.int_in_range(0..=9)? {
            0 | 1 if depth < 3 => {
                let cursor = model.cursor;
                let inner = arena.scope(|scope| {
                    assert_eq!(arena.alloc(0).unwrap_err().kind(), ErrorKind::ScopeOpen);
                    Ok(run(scope, model, input, depth + 1))
                });
                model.cursor = cursor;
                inner.unwrap()?;
            }
            2 => arena.trim_to(input.int_in_range(0..=20_000)?).unwrap(),
            choice => {
                let len = match choice {
                    3 => input.arbitrary()?,
                    4 => model.limit.saturating_sub(model.cursor) as usize,
                    _ => input.int_in_range(0..=30_000)? >> input.int_in_range(0..=12)?,
                };
                let alignment = 1u128 << input.int_in_range(0..=13)?;
                let start = (model.base + model.cursor).next_multiple_of(alignment) - model.base;
                let block = arena.alloc_aligned(len, Alignment::new(alignment as usize).unwrap());
                assert_eq!(block.is_ok(), len == 0 || start + len as u128 <= model.limit);
                if let Ok(mut block) = block {
                    assert_eq!((block.offset() as u128, block.len()), (start, len));
                    if len > 0 {
                        model.cursor = (start + len as u128).next_multiple_of(model.unit);
                        model.peak = model.peak.max(model.cursor);
                    }
                    let mark = input.int_in_range(1..=255)?;
                    block.as_mut_slice().unwrap().fill(mark);
                    blocks.push((mark, block));
                }
            }
        }
        assert_eq!(arena.used_bytes() as u128, model.cursor.min(arena.held_bytes() as u128));
    }
    assert!(
        blocks.iter().all(|(mark, block)| block.as_slice().unwrap() == vec![*mark; block.len()])
    );
    Ok(())
}
