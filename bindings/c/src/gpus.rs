//! Where a pool's memory lies, and which GPUs and streams may use it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::boundary::{address, cleared, give, given};
use super::device::da_device;
use super::pool::da_pool;
use super::status::{da_status, guarded};

/// Lets kernels and copies on another GPU use the device's memory at the same addresses, now and
/// as it grows. cudaDeviceEnablePeerAccess does not do that for such memory. Returning pages then
/// waits for that GPU too. The status is DA_UNAVAILABLE if it has no path to the memory.
#[unsafe(no_mangle)]
pub extern "C" fn da_device_allow_peer(device: Option<&mut da_device>, gpu: usize) -> da_status {
    guarded(|| given(device, "device")?.get()?.allow_peer(gpu))
}

/// As da_device_allow_peer, for the device of a pool.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_allow_peer(pool: Option<&da_pool>, gpu: usize) -> da_status {
    guarded(|| given(pool, "pool")?.pool.allow_peer(gpu))
}

/// Waits for `stream`, and has every pool and cache of its context forget it. You can then destroy
/// it at once. Its blocks stay valid, and can be freed or prepared for another stream. The status is
/// DA_INVALID_INPUT for a default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_forget_stream(
    pool: Option<&da_pool>,
    stream: *mut c_void,
) -> da_status {
    guarded(|| {
        let da_pool { pool, family } = given(pool, "pool")?;
        // SAFETY: the stream is alive until this returns.
        unsafe { family.streams.retire(pool.device(), stream) }
    })
}

/// Lets you destroy `stream` as soon as its blocks are freed, with no wait. Call this before the
/// pool's family first sees the stream.
///
/// The pool then cannot ask how far the stream has come, so memory that was freed on it serves
/// other streams only after a wait for the whole GPU. Its captures need da_capture_begin, and a
/// block of an ordinary pool that is freed during one is not kept for the graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_add_transient_stream(
    pool: Option<&da_pool>,
    stream: *mut c_void,
) -> da_status {
    guarded(|| {
        let da_pool { pool, family } = given(pool, "pool")?;
        // SAFETY: this function's contract.
        unsafe { family.streams.add_transient(pool.device(), stream) }
    })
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
