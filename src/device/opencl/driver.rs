//! Finding OpenCL's devices, and turning its codes into errors.

use std::fmt::Display;

use opencl3::device::{CL_DEVICE_TYPE_ALL, Device};
use opencl3::error_codes::{
    CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY,
    CL_OUT_OF_RESOURCES, CL_PLATFORM_NOT_FOUND_KHR, ClError, DLOPEN_FUNCTION_NOT_AVAILABLE,
    DLOPEN_RUNTIME_LOAD_FAILED,
};
use opencl3::platform::get_platforms;

use crate::device::{DeviceId, DeviceKind};
use crate::error::{Error, ErrorKind, Result, error};
use crate::sync::{Mutex, Rank};

/// For `map_err`: names the device, or the back end, and the call that failed.
pub(crate) fn failure<E: Into<ClError>>(
    device: impl Display,
    action: impl Display,
) -> impl FnOnce(E) -> Error {
    move |code| {
        let code: ClError = code.into();
        let (kind, cause) = match code.0 {
            CL_MEM_OBJECT_ALLOCATION_FAILURE
            | CL_OUT_OF_RESOURCES
            | CL_OUT_OF_HOST_MEMORY
            | CL_INVALID_BUFFER_SIZE => (ErrorKind::OutOfMemory, ""),
            DLOPEN_RUNTIME_LOAD_FAILED => (
                ErrorKind::Unavailable,
                "; no OpenCL library: install one, or name it in OPENCL_DYLIB_PATH",
            ),
            DLOPEN_FUNCTION_NOT_AVAILABLE => (ErrorKind::Unavailable, "; OpenCL 1.2 is needed"),
            CL_PLATFORM_NOT_FOUND_KHR => {
                (ErrorKind::Unavailable, "; no OpenCL driver is installed")
            }
            _ => (ErrorKind::System, ""),
        };
        Error::new(kind, format!("{device}: {action} failed with {code} ({}){cause}", code.0))
    }
}

fn id(index: usize) -> DeviceId {
    DeviceId::new(DeviceKind::OpenCl, index)
}

/// The devices of every platform that answers, in order.
fn devices(asking: DeviceId) -> Result<Vec<Device>> {
    // Some drivers start up in their first call, and report no devices to a second caller
    // meanwhile.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(Rank::Leaf, ());
    let _turn = ONE_AT_A_TIME.lock();
    let platforms = get_platforms().map_err(failure(asking, "clGetPlatformIDs"))?;
    let lists =
        platforms.iter().filter_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).ok());
    Ok(lists.flatten().map(Device::new).collect())
}

pub(super) fn find(index: usize) -> Result<(DeviceId, Device)> {
    let (id, devices) = (id(index), devices(id(index))?);
    let missing =
        || error!(Unavailable, "{id}: there is no such device: OpenCL has {}", devices.len());
    devices.get(index).map(|&device| (id, device)).ok_or_else(missing)
}

/// The name of an application's device. A sub-device has its parent's.
pub(super) fn identify(device: Device) -> Result<DeviceId> {
    let devices = devices(id(0))?;
    let parent = |child: &Device| child.parent_device().ok().filter(|raw| !raw.is_null());
    std::iter::successors(Some(device), |child| parent(child).map(Device::new))
        .find_map(|device| devices.iter().position(|known| known.id() == device.id()))
        .map(id)
        .ok_or_else(|| error!(Unavailable, "opencl: no platform lists the queue's device"))
}

pub(crate) fn available() -> Vec<(DeviceId, String)> {
    let describe = |device: Device| {
        let (name, bytes) = (device.name()?, device.global_mem_size()?);
        opencl3::Result::Ok(format!("{}, {}", name.trim(), bytesize::ByteSize(bytes)))
    };
    (devices(id(0)).unwrap_or_default().into_iter().enumerate())
        .map(|(index, device)| {
            (id(index), describe(device).unwrap_or_else(|code| code.to_string()))
        })
        .collect()
}
