//! Choosing a back end by name.

use super::{CpuDevice, Device, DeviceId, DeviceKind};
use crate::error::{Result, error};

/// Opens the device called `name`, with its default options. `file:FOLDER` is a temporary file in
/// that folder.
///
/// ```
/// let device = device_arena::open("cpu")?;
/// assert_eq!(device.id().to_string(), "cpu");
/// # Ok::<(), device_arena::Error>(())
/// ```
///
/// # Errors
/// `InvalidInput` if `name` is not a [`DeviceId`]. `Unavailable` if its back end is not compiled
/// in (the message names the feature), or if the driver or the device is missing.
pub fn open(name: &str) -> Result<Box<dyn Device>> {
    #[cfg(unix)]
    if let Some(folder) = name.strip_prefix("file:") {
        return Ok(Box::new(super::FileDevice::new(folder)?));
    }
    let id: DeviceId = name.parse()?;
    match id.kind() {
        DeviceKind::Cpu if id.index() == 0 => Ok(Box::new(CpuDevice::new()?)),
        #[cfg(feature = "cuda")]
        DeviceKind::Cuda => Ok(Box::new(super::CudaDevice::new(id.index())?)),
        #[cfg(feature = "cuda")]
        DeviceKind::Pinned => Err(error!(
            Unavailable,
            "{id}: pinned memory is made with `PinnedDevice::new`, not opened"
        )),
        #[cfg(not(feature = "cuda"))]
        DeviceKind::Cuda | DeviceKind::Pinned => Err(not_compiled_in(id, "cuda")),
        #[cfg(feature = "opencl")]
        DeviceKind::OpenCl => Ok(Box::new(super::OpenClDevice::new(id.index())?)),
        #[cfg(not(feature = "opencl"))]
        DeviceKind::OpenCl => Err(not_compiled_in(id, "opencl")),
        DeviceKind::File => Err(error!(Unavailable, "a file is opened as `file:FOLDER`, on Unix")),
        DeviceKind::Cpu | DeviceKind::Other => {
            Err(error!(Unavailable, "{id}: there is no such device to open"))
        }
    }
}

/// The devices that are present, each with a description. A back end that is not compiled in, or
/// whose driver is missing, has none.
pub fn available() -> Vec<(DeviceId, String)> {
    let devices = [(DeviceId::CPU, "host memory".to_owned())].into_iter();
    #[cfg(feature = "cuda")]
    let devices = devices.chain(super::cuda::available());
    #[cfg(feature = "opencl")]
    let devices = devices.chain(super::opencl::available());
    devices.collect()
}

#[cfg(not(all(feature = "cuda", feature = "opencl")))]
fn not_compiled_in(id: DeviceId, feature: &str) -> crate::Error {
    error!(
        Unavailable,
        "{id}: this back end is not compiled in; build device-arena with the `{feature}` feature"
    )
}
