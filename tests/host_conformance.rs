//! The conformance suite on the devices that need no driver.

mod conformance;

use conformance::{ROOM, conformance};
use device_arena::{Alignment, CpuDevice, WrappedDevice};

conformance!(cpu, CpuDevice::new().unwrap());
conformance!(cpu_by_name, device_arena::open("cpu").unwrap());
conformance!(cpu_with_options, {
    let alignment = Alignment::new(16).unwrap();
    CpuDevice::builder().capacity(2 * ROOM).alignment(alignment).prefault(true).build().unwrap()
});
conformance!(wrapped, WrappedDevice::from_vec(vec![0; ROOM + 300]));
