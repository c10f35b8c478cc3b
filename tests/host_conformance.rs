//! The conformance suite on the devices that need no driver.

mod conformance;

use conformance::{ROOM, conformance};
use device_arena::{Alignment, CpuDevice, Data, Device, DeviceId, Result, Stream, WrappedDevice};

conformance!(cpu, CpuDevice::new().unwrap());
conformance!(cpu_by_name, device_arena::open("cpu").unwrap());
conformance!(cpu_with_options, {
    let alignment = Alignment::new(16).unwrap();
    CpuDevice::builder().capacity(2 * ROOM).alignment(alignment).prefault(true).build().unwrap()
});
conformance!(outside, Remote(WrappedDevice::from_vec(vec![0; ROOM + 300])));

/// An outside device that the host can reach only by reading and writing.
struct Remote(WrappedDevice<'static>);

// SAFETY: the wrapped device keeps every promise, and nothing follows the address.
unsafe impl Device for Remote {
    fn id(&self) -> DeviceId {
        "other:0".parse().unwrap()
    }

    fn data(&self) -> Data {
        Data::Device(1 << 40)
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn capacity(&self) -> usize {
        self.0.size()
    }

    unsafe fn read(&self, offset: usize, target: &mut [u8], _: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.read(offset, target, None) }
    }

    unsafe fn write(&self, offset: usize, source: &[u8], _: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.write(offset, source, None) }
    }

    unsafe fn write_zeros(&self, offset: usize, len: usize, _: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.write_zeros(offset, len, None) }
    }
}

conformance!(wrapped, WrappedDevice::from_vec(vec![0; ROOM + 300]));
