//! Strided copies on a device that the host cannot read, checked against the same on the host.

#![allow(dead_code)]

use device_arena::{Arena, CpuDevice, Device, Element, Result};

/// Transposes a square to the device, on it and from it, and zeroes a column and more.
pub fn transpose_every_way(arena: &Arena<impl Device>, side: usize) -> Result<()> {
    let values: Vec<_> = (0..(side * side) as u32).collect();
    let (mut x, mut y) = (arena.empty::<u32>(&[side; 2])?, arena.empty::<u32>(&[side; 2])?);
    x.view_mut().transpose(0, 1)?.copy_from_host(&values)?;
    y.copy_from(&x.view().transpose(0, 1)?)?;
    assert!(y.to_vec()? == values && x.view().transpose(0, 1)?.to_vec()? == values);

    let mut pairs = arena.empty::<u32>(&[side * side, 2])?;
    pairs.copy_from_host(&vec![7; 2 * side * side])?;
    pairs.view_mut().narrow(1, 1..2)?.zero()?;
    assert!(pairs.to_vec()? == [7, 0].repeat(side * side));
    Ok(())
}

/// Random layouts give the same bytes on `device` as on the host, in the gaps between runs too.
pub fn random_layouts_match_the_host(device: impl Device) {
    let (mut arena, mut host) = (Arena::new(device), Arena::new(CpuDevice::new().unwrap()));
    for seed in 0..40 {
        let bytes = (copy_around::<u8>(&arena, seed), copy_around::<u8>(&host, seed));
        let words = (copy_around::<u64>(&arena, seed), copy_around::<u64>(&host, seed));
        assert!(bytes.0.unwrap() == bytes.1.unwrap(), "seed {seed}");
        assert!(words.0.unwrap() == words.1.unwrap(), "seed {seed}");
        arena.reset();
        host.reset();
    }
}

/// Copies between permuted and narrowed views in every direction, and gives all that results.
fn copy_around<T: Element + From<u8>>(
    arena: &Arena<impl Device>,
    seed: u64,
) -> Result<Vec<Vec<T>>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let dims: Vec<_> = (0..random.usize(2..6)).map(|_| random.usize(2..6)).collect();
    let (mut order, axis) = ((0..dims.len()).collect::<Vec<_>>(), random.usize(..dims.len()));
    // Half of the layouts keep the last axis in place, and so have longer runs.
    let moved = dims.len() - random.usize(..2);
    random.shuffle(&mut order[..moved]);
    let mut wider: Vec<_> = order.iter().map(|&axis| dims[axis]).collect();
    let (start, len) = (random.usize(..3), wider[axis]);
    wider[axis] += 2;
    let mut values = |len| (0..len).map(|_| T::from(random.u8(1..))).collect::<Vec<_>>();

    let (mut x, mut y) = (arena.empty::<T>(&dims)?, arena.empty::<T>(&wider)?);
    x.copy_from_host(&values(x.len()))?;
    y.copy_from_host(&values(y.len()))?;
    let mut results = vec![x.view().permute(&order)?.to_vec()?];
    for step in 0..4 {
        let mut part = y.view_mut().narrow(axis, start..start + len)?;
        let source = x.view().permute(&order)?;
        match step {
            0 => part.copy_from(&source)?,
            1 => part.zero()?,
            2 => part.copy_from(&source.narrow(0, 0..1)?.broadcast(part.dims())?)?,
            _ => part.copy_from_host(&values(part.len()))?,
        }
        results.extend([part.to_vec()?, y.to_vec()?]);
    }
    x.view_mut().permute(&order)?.copy_from_host(&values(dims.iter().product()))?;
    results.push(x.to_vec()?);
    Ok(results)
}
