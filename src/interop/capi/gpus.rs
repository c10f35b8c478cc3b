//! Where a pool's memory lies, and which other GPUs may use it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::boundary::{address, cleared, give, given};
use super::device::da_device;
use super::pool::da_pool;
use super::status::{da_status, guarded};
use crate::device::Device;
use crate::error::{Result, error};

fn allow_peer(device: &dyn Device, gpu: usize) -> Result<()> {
    let cannot = || error!(Unavailable, "{}: this device has no peers", device.id());
    device.extension().ok_or_else(cannot)?.allow_peer(gpu)
}

/// Lets kernels and copies on another GPU use the device's memory at the same addresses, now and
/// as it grows. cudaDeviceEnablePeerAccess does not do that for such memory. Returning pages then
/// waits for that GPU too. The status is DA_UNAVAILABLE if it has no path to the memory.
#[unsafe(no_mangle)]
pub extern "C" fn da_device_allow_peer(device: Option<&mut da_device>, gpu: usize) -> da_status {
    guarded(|| allow_peer(given(device, "device")?.get()?, gpu))
}

/// The addresses of the pool's device, which never change. Every block of the pool lies within
/// them, and no other memory does, so they tell which pool a block must be freed to.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_get_addresses(
    pool: Option<&da_pool>,
    start: Option<&mut MaybeUninit<*mut c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        let (start, device) = (cleared(start, "start")?, given(pool, "pool")?.pool.device());
        give(size, "size", device.capacity())?;
        *start = address(device.data())?;
        Ok(())
    })
}
