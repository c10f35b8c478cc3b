//! Devices.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use device_arena::{
    Alignment, CpuDevice, Device, DeviceId, DeviceKind, Result, WrappedDevice, open,
};

use super::boundary::{SizedStruct, address, alignment, cleared, give, given, text};
use super::handles::{create, destroy};
use super::status::{da_status, error, guarded};

/// A range of memory that never moves. For one thread at a time.
pub struct da_device {
    /// `None` once an arena or a pool has taken it.
    device: Option<Box<dyn Device>>,
    /// `None` if the memory is the device's own.
    pub(super) wrapping: Option<Wrapping>,
}

impl da_device {
    pub(super) fn get(&mut self) -> Result<&mut Box<dyn Device>> {
        self.device
            .as_mut()
            .ok_or_else(|| error!(InvalidInput, "the device now belongs to an arena or a pool"))
    }

    pub(super) fn take(&mut self) -> Result<Box<dyn Device>> {
        self.get()?;
        given(self.device.take(), "device")
    }
}

/// How the caller's memory is made a device.
#[derive(Clone, Copy)]
pub(super) struct Wrapping {
    id: DeviceId,
    alignment: Alignment,
}

impl Wrapping {
    pub fn required(wrapping: Option<Self>) -> Result<Self> {
        wrapping.ok_or_else(|| {
            error!(
                InvalidInput,
                "only wrapped memory can be pointed elsewhere; this is the device's own"
            )
        })
    }

    /// # Safety
    /// The caller gives up the bytes.
    pub unsafe fn wrap(self, data: *mut c_void, size: usize) -> Result<Box<dyn Device>> {
        let (Self { id, alignment }, start) = (self, given(NonNull::new(data), "data")?);
        if data.addr().saturating_add(size) > isize::MAX as usize {
            return Err(error!(Overflow, "{size} bytes at {data:p} overflow the address space"));
        }
        // SAFETY: the caller's promise. From C, nothing reads a byte that it has not written.
        Ok(unsafe {
            match id.kind() {
                #[cfg(feature = "cuda")]
                DeviceKind::Cuda => Box::new(
                    super::streams::on_default_stream(id)?
                        .alignment(alignment)
                        .wrap_raw(data.addr() as u64, size)?,
                ),
                _ => Box::new(
                    WrappedDevice::from_raw(start.cast(), size)
                        .with_id(id)
                        .with_alignment(alignment),
                ),
            }
        })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_device_options {
    pub struct_size: usize,
    /// The most that the device can grow to. Not for wrapped memory.
    pub capacity: usize,
    /// The least alignment of every block; 256 by default. Not for pinned memory.
    pub alignment: usize,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_device_options {}

/// The device's id, capacity and alignment.
///
/// # Safety
/// The header's contract.
unsafe fn describe(
    name: *const c_char,
    options: *const da_device_options,
) -> Result<(DeviceId, Option<usize>, Alignment)> {
    given(NonNull::new(name.cast_mut()), "name")?;
    // SAFETY: the caller's promise.
    let (name, options) =
        unsafe { (CStr::from_ptr(name), da_device_options::read_options(options)?) };
    let id: DeviceId = name.to_string_lossy().parse().map_err(|_| {
        error!(InvalidInput, "{name:?} is not a device; try cpu, cuda:N, pinned:N or file:FOLDER")
    })?;
    if id.kind() == DeviceKind::OpenCl {
        return Err(error!(
            Unavailable,
            "{id}: the C interface deals in addresses, and OpenCL memory has none"
        ));
    }
    Ok((
        id,
        Some(options.capacity).filter(|&bytes| bytes > 0),
        alignment(options.alignment)?.unwrap_or_default(),
    ))
}

/// Opens "cpu", "cuda:N" or "pinned:N". `options` may be null. Pinned memory is allocated at
/// once, 64 MiB by default. "file:FOLDER" is a temporary file in that folder, for a pool that others
/// sleep in. It has no addresses, and takes no options.
///
/// A CUDA device is in the GPU's primary context, and its stream is the legacy default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_device_open(
    name: *const c_char,
    options: *const da_device_options,
    device: Option<&mut MaybeUninit<*mut da_device>>,
) -> da_status {
    guarded(|| {
        let result = cleared(device, "device")?;
        // SAFETY: the header's contract.
        if let Some(file) = unsafe { text(name, "name")? }.filter(|it| it.starts_with("file:")) {
            *result = create(da_device { device: Some(open(file)?), wrapping: None });
            return Ok(());
        }
        // SAFETY: the header's contract.
        let (id, capacity, alignment) = unsafe { describe(name, options)? };
        let device: Box<dyn Device> = match (id.kind(), capacity) {
            _ if id == DeviceId::CPU => {
                let builder = CpuDevice::builder().alignment(alignment);
                Box::new(
                    capacity
                        .into_iter()
                        .fold(builder, |builder, bytes| builder.capacity(bytes))
                        .build()?,
                )
            }
            #[cfg(feature = "cuda")]
            (DeviceKind::Cuda, _) => {
                let builder = super::streams::on_default_stream(id)?.alignment(alignment);
                Box::new(
                    capacity
                        .into_iter()
                        .fold(builder, |builder, bytes| builder.capacity(bytes))
                        .build()?,
                )
            }
            (DeviceKind::Pinned, _) if alignment != Alignment::DEFAULT => {
                return Err(error!(
                    InvalidInput,
                    "{id}: the alignment of pinned memory cannot be set"
                ));
            }
            #[cfg(feature = "cuda")]
            (DeviceKind::Pinned, _) => {
                // SAFETY: C has no slices.
                Box::new(unsafe {
                    device_arena::PinnedDevice::new(id.index(), capacity.unwrap_or(64 << 20))?
                })
            }
            _ => open(&id.to_string())?,
        };
        *result = create(da_device { device: Some(device), wrapping: None });
        Ok(())
    })
}

/// Wraps `size` bytes of the caller's, on the device `name`. They are never freed, and nothing else
/// may use them while the device or its allocator exists. The device starts at their first aligned
/// address. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_device_wrap(
    name: *const c_char,
    data: *mut c_void,
    size: usize,
    options: *const da_device_options,
    device: Option<&mut MaybeUninit<*mut da_device>>,
) -> da_status {
    guarded(|| {
        let result = cleared(device, "device")?;
        // SAFETY: the header's contract.
        let (id, capacity, alignment) = unsafe { describe(name, options)? };
        if capacity.is_some() {
            return Err(error!(InvalidInput, "wrapped memory has its size as its capacity"));
        }
        let wrapping = Wrapping { id, alignment };
        // SAFETY: this function's contract.
        let device = Some(unsafe { wrapping.wrap(data, size)? });
        *result = create(da_device { device, wrapping: Some(wrapping) });
        Ok(())
    })
}

/// Has a device from da_device_wrap let go of its memory, and wrap these `size` bytes instead. Its name
/// and its alignment stay. For one that an arena has, see da_arena_repoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_device_repoint(
    device: Option<&mut da_device>,
    data: *mut c_void,
    size: usize,
) -> da_status {
    guarded(|| {
        let handle = given(device, "device")?;
        let wrapping = Wrapping::required(handle.wrapping)?;
        let device = handle.get()?;
        // SAFETY: the contract of `da_device_wrap`.
        *device = unsafe { wrapping.wrap(data, size)? };
        Ok(())
    })
}

/// Backs the first `size` bytes with memory. Nothing moves, and the device never shrinks.
#[unsafe(no_mangle)]
pub extern "C" fn da_device_reserve(device: Option<&mut da_device>, size: usize) -> da_status {
    guarded(|| given(device, "device")?.get()?.reserve(size))
}

/// Returns to the system every whole page after the first `keep` bytes. The addresses stay the
/// device's, and da_device_reserve backs them again. Wrapped and pinned memory stay as they are.
#[unsafe(no_mangle)]
pub extern "C" fn da_device_trim(device: Option<&mut da_device>, keep: usize) -> da_status {
    guarded(|| given(device, "device")?.get()?.trim(keep))
}

/// Where the device's memory starts. For one that an arena has, see da_arena_data.
#[unsafe(no_mangle)]
pub extern "C" fn da_device_data(
    device: Option<&mut da_device>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(data, "data")?;
        *result = address(given(device, "device")?.get()?.data())?;
        Ok(())
    })
}

/// The length of the prefix that is backed by memory.
#[unsafe(no_mangle)]
pub extern "C" fn da_device_size(
    device: Option<&mut da_device>,
    size: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(size, "size", given(device, "device")?.get()?.size()))
}

/// 1 if the host can read and write the device's memory, or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn da_device_is_host(
    device: Option<&mut da_device>,
    is_host: Option<&mut MaybeUninit<c_int>>,
) -> da_status {
    guarded(|| {
        let host = given(device, "device")?.get()?.data().host();
        give(is_host, "is_host", host.is_some().into())
    })
}

/// Destroys the handle, and the device unless an arena or a pool has taken it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_device_destroy(device: *mut da_device) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(device, "device") })
}
