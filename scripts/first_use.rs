//! A program outside the checkout whose only dependency is this crate.

use device_arena::{CpuDevice, Error, Pool};

fn main() -> Result<(), Error> {
    let pool = Pool::builder(CpuDevice::new()?).limit(1 << 20).build()?;
    let mut tensor = pool.zeros::<f32>(&[2, 2])?;
    tensor.as_mut_slice()?[1] = 1.0;
    assert_eq!(tensor.to_vec()?, [0.0, 1.0, 0.0, 0.0]);
    assert!(pool.alloc(1 << 20).is_err());
    drop(tensor);
    pool.trim()?;
    assert_eq!(pool.stats().held_bytes(), 0);
    Ok(())
}
