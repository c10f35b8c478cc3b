//! The model of any device, on this crate's own that need no driver.

use arbitrary::{Result, Unstructured};
use device_arena::{Alignment, CpuDevice, Device, Pool, WrappedDevice};

#[path = "device.rs"]
mod any_device;

pub fn check(input: &mut Unstructured) -> Result<()> {
    let alignment = Alignment::new(1 << input.int_in_range(0..=14)?).unwrap();
    let size = input.int_in_range(1..=300_000)?;
    let cpu = || CpuDevice::builder().capacity(size).alignment(alignment).build().unwrap();
    let device: Box<dyn Device> = match input.int_in_range(0..=3)? {
        0 | 1 => Box::new(cpu()),
        2 => Box::new(WrappedDevice::from_vec(vec![0; size]).with_alignment(alignment)),
        _ => Box::new(Pool::new(cpu()).unwrap().alloc(size / 2).unwrap().into_device().unwrap()),
    };
    any_device::check(device, input)
}
