//! GPUs, their primary contexts, and which one is current.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering;

use crate::driver::*;

const INTEGRATED: c_int = 18;
const VIRTUAL_MEMORY_SUPPORTED: c_int = 102;
const FILE_DESCRIPTORS_SUPPORTED: c_int = 103;
const RDMA_SUPPORTED: c_int = 110;
const MEMORY_POOLS_SUPPORTED: c_int = 115;

thread_local!(pub static CURRENT: Cell<usize> = const { Cell::new(0) });

impl Driver {
    /// New after each reset, so that what one test left behind is in no context of the next.
    fn first_context(&self) -> usize {
        (self.resets + 1) << 32
    }

    pub fn gpu(&self, ordinal: c_int) -> Outcome<usize> {
        usize::try_from(ordinal).ok().filter(|&gpu| gpu < self.options.gpus).ok_or(INVALID_DEVICE)
    }

    /// The GPU of the calling thread's context.
    pub fn current(&self) -> Outcome<usize> {
        let gpu = CURRENT.get().wrapping_sub(self.first_context());
        require(self.retained.get(&gpu).is_some_and(|&count| count > 0), INVALID_CONTEXT)?;
        Ok(gpu)
    }
}

export! {
    fn cuInit(driver, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        require(!driver.options.stub, STUB_LIBRARY)?;
        require(driver.options.gpus > 0, NO_DEVICE)?;
        STARTED_IN.store(std::process::id(), Ordering::Relaxed);
    }

    fn cuGetErrorString(_, _code: Code, text: *mut *const c_char) {
        *text = c"an error of the CUDA stand-in".as_ptr();
    }

    fn cuDeviceGetCount(driver, count: *mut c_int) {
        *count = driver.options.gpus as c_int;
    }

    fn cuDeviceGet(driver, device: *mut c_int, ordinal: c_int) {
        *device = driver.gpu(ordinal)? as c_int;
    }

    fn cuDeviceGetName(driver, name: *mut u8, len: c_int, device: c_int) {
        let text = c"CUDA stand-in".to_bytes_with_nul();
        driver.gpu(device)?;
        require(len >= text.len() as c_int, INVALID_VALUE)?;
        name.copy_from(text.as_ptr(), text.len());
    }

    fn cuDeviceTotalMem_v2(driver, bytes: *mut usize, device: c_int) {
        driver.gpu(device)?;
        *bytes = driver.options.memory;
    }

    fn cuDeviceGetAttribute(driver, value: *mut c_int, attribute: c_int, device: c_int) {
        driver.gpu(device)?;
        *value = match attribute {
            VIRTUAL_MEMORY_SUPPORTED => driver.options.virtual_memory.into(),
            FILE_DESCRIPTORS_SUPPORTED | RDMA_SUPPORTED => driver.options.sharing.into(),
            INTEGRATED => driver.options.integrated.into(),
            MEMORY_POOLS_SUPPORTED => 1,
            _ => return Err(NOT_SUPPORTED),
        };
    }

    fn cuDeviceCanAccessPeer(driver, can: *mut c_int, device: c_int, peer: c_int) {
        *can = (driver.gpu(device)? != driver.gpu(peer)? && driver.options.sharing).into();
    }

    fn cuDevicePrimaryCtxRetain(driver, context: *mut usize, device: c_int) {
        let gpu = driver.gpu(device)?;
        *driver.retained.entry(gpu).or_default() += 1;
        *context = driver.first_context() + gpu;
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: c_int) {
        let gpu = driver.gpu(device)?;
        let count = driver.retained.entry(gpu).or_default();
        *count = count.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    }

    fn cuDevicePrimaryCtxGetState(driver, device: c_int, flags: *mut u32, active: *mut c_int) {
        *flags = 0;
        *active = driver.retained.get(&driver.gpu(device)?).is_some_and(|&count| count > 0).into();
    }

    // There are only primary contexts, but a program that links cudarc needs the name.
    fn cuCtxDestroy_v2(_, _context: usize) {
        require(false, INVALID_CONTEXT)?;
    }

    fn cuCtxEnablePeerAccess(driver, context: usize, flags: u32) {
        let (gpu, owner) = (driver.current()?, context.wrapping_sub(driver.first_context()));
        require(flags == 0 && gpu != owner && driver.retained.contains_key(&owner), INVALID_VALUE)?;
        require(driver.options.sharing, NOT_SUPPORTED)?;
        driver.memory.peers.insert((gpu, owner));
    }

    fn cuCtxGetCurrent(_, context: *mut usize) {
        *context = CURRENT.get();
    }

    fn cuStreamGetCtx(driver, handle: usize, context: *mut usize) {
        let made = driver.streams.get(&handle).is_some_and(|stream| stream.live);
        let key = if made { handle } else { driver.stream(handle)? };
        *context = driver.first_context() + driver.streams[&key].gpu;
    }

    fn cuCtxSetCurrent(driver, context: usize) {
        let exists = driver.retained.contains_key(&context.wrapping_sub(driver.first_context()));
        require(context == 0 || exists, INVALID_CONTEXT)?;
        CURRENT.set(context);
    }

    fn cuCtxSynchronize(driver) {
        let gpu = driver.current()?;
        // A capture that began on another GPU counts too, once a stream of this one has joined it.
        let mut own = driver.streams.values().filter(|stream| stream.gpu == gpu);
        if let Some(capture) = own.find_map(|stream| stream.capture) {
            driver.invalidate(capture, CAPTURE_UNSUPPORTED);
            driver.invalidate_if(|capture| capture.gpu == gpu)?;
            return Err(CAPTURE_UNSUPPORTED);
        }
        driver.run_all(Some(gpu));
        driver.sticky.map_or(Ok(()), Err)?;
    }
}
