//! Where a device's memory is.

use std::ffi::c_void;
use std::ptr::NonNull;

/// The start of a device's or a block's memory.
///
/// Whoever writes through one of these must leave the bytes initialised.
///
/// ```
/// use device_arena::{CpuDevice, Data, Device};
///
/// assert!(matches!(CpuDevice::new()?.data(), Data::Host(_)));
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Data {
    /// Memory that the host can read and write.
    Host(NonNull<u8>),
    /// An address that only the device can follow, such as a `CUdeviceptr`.
    Device(u64),
    /// A place in a buffer that has no address, such as a `cl_mem`.
    Buffer {
        /// The driver's handle.
        handle: NonNull<c_void>,
        /// Bytes from the start of the buffer.
        offset: usize,
    },
}

// SAFETY: a `Data` only names memory; following it takes `unsafe`.
unsafe impl Send for Data {}
// SAFETY: as for `Send`.
unsafe impl Sync for Data {}

impl Data {
    /// The pointer, if the host can follow it.
    #[inline]
    pub fn host(self) -> Option<NonNull<u8>> {
        match self {
            Self::Host(pointer) => Some(pointer),
            _ => None,
        }
    }

    /// The address that kernels take, if the memory has one.
    #[inline]
    pub fn address(self) -> Option<u64> {
        match self {
            Self::Host(pointer) => Some(pointer.as_ptr().expose_provenance() as u64),
            Self::Device(address) => Some(address),
            Self::Buffer { .. } => None,
        }
    }

    /// The number that alignment applies to: the address, or the offset in a buffer.
    #[inline]
    pub(crate) fn position(self) -> usize {
        match self {
            Self::Host(pointer) => pointer.addr().get(),
            Self::Device(address) => address as usize,
            Self::Buffer { offset, .. } => offset,
        }
    }

    /// The place `bytes` further on, which is within the same device.
    #[inline]
    pub(crate) fn offset_by(self, bytes: usize) -> Self {
        match self {
            Self::Host(pointer) => Self::Host(pointer.map_addr(|at| at.saturating_add(bytes))),
            Self::Device(address) => Self::Device(address + bytes as u64),
            Self::Buffer { handle, offset } => Self::Buffer { handle, offset: offset + bytes },
        }
    }
}
