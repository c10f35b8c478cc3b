//! Finding the driver and its GPUs, and turning its codes into errors.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::device::{DeviceId, DeviceKind};
use crate::error::{Error, ErrorKind, Result, error};

/// The names that NVIDIA installs: the driver's own, and then the one that cudarc prefers.
///
/// The second can be the toolkit's stub, which answers to the first name too. Loaded first, it
/// would take the driver's place for every other library in the process.
const LIBRARIES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// The codes after which every call in the context fails, as `cuda.h` lists them.
const STICKY: [u32; 13] = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// The newest functions that this crate calls. cudarc panics when a function is missing, and a
/// driver that has these has the others.
const NEWEST: [&str; 3] =
    ["cuMemAddressReserve", "cuDevicePrimaryCtxRelease_v2", "cuThreadExchangeStreamCaptureMode"];

/// `call!(id, function(..))` calls the driver, and names the device and the call in its error.
macro_rules! call {
    ($id:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::check(
            $id,
            stringify!($function),
            ::cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(crate) use call;

thread_local!(static IS_DIRECT: Cell<bool> = const { Cell::new(false) });

/// Makes a call that must reach the driver, also in a program that has defined that function to send
/// it to a pool.
pub(super) fn directly<R>(call: impl FnOnce() -> R) -> R {
    let _restore = scopeguard::guard(IS_DIRECT.replace(true), |before| IS_DIRECT.set(before));
    call()
}

/// Whether this thread is within [`directly`].
#[cfg(target_os = "linux")]
pub(crate) fn is_direct() -> bool {
    IS_DIRECT.get()
}

#[inline]
pub(crate) fn check(id: DeviceId, action: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(id, action, code)) }
}

/// Formats the code itself: cudarc's own error type calls the driver to be shown.
#[cold]
pub(super) fn failure(id: DeviceId, action: &str, code: CUresult) -> Error {
    let (kind, cause) = match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => (ErrorKind::OutOfMemory, ""),
        // `cuInit` precedes every other call, so its effect can only have been lost.
        CUresult::CUDA_ERROR_NOT_INITIALIZED => (
            ErrorKind::Unavailable,
            "; CUDA cannot be used in a child that was forked after CUDA started: \
             fork first, or spawn a new program",
        ),
        CUresult::CUDA_ERROR_NO_DEVICE => (ErrorKind::Unavailable, "; the driver finds no GPU"),
        CUresult::CUDA_ERROR_STUB_LIBRARY => (
            ErrorKind::Unavailable,
            "; `libcuda.so` is the toolkit's stub: take its `stubs` folder out of LD_LIBRARY_PATH",
        ),
        _ if STICKY.contains(&(code as u32)) => (
            ErrorKind::System,
            "; earlier work on the GPU has failed, and CUDA is unusable until the process restarts",
        ),
        _ if (900..=908).contains(&(code as u32)) => {
            (ErrorKind::Capturing, "; a stream is being captured into a graph")
        }
        _ => (ErrorKind::System, ""),
    };
    Error::new(kind, format!("{id}: {action} failed with {code:?}{cause}"))
}

static LOADED: OnceLock<Vec<Library>> = OnceLock::new();

/// A function that only newer drivers have.
///
/// # Safety
/// `F` is its type.
pub(super) unsafe fn function<F: Copy>(name: &str) -> Option<F> {
    load(DeviceId::new(DeviceKind::Cuda, 0)).ok()?;
    // SAFETY: the caller's promise. The library is never unloaded.
    unsafe { LOADED.get()?.last()?.get::<F>(name) }.ok().map(|found| *found)
}

/// Loads the library before cudarc does, which would panic without it.
fn load(id: DeviceId) -> Result<()> {
    if LOADED.get().is_some() {
        return Ok(());
    }
    // SAFETY: the driver's initialisers ask nothing of the process.
    let open = |name: &&str| unsafe { Library::new(*name) }.ok();
    let libraries: Vec<_> = LIBRARIES.iter().filter_map(open).collect();
    // cudarc will call the last of them.
    let library = libraries.last().ok_or_else(|| {
        error!(Unavailable, "{id}: no CUDA driver: cannot load {}", LIBRARIES.join(" or "))
    })?;
    // SAFETY: the symbol is only looked up.
    let is_missing = |name: &&str| unsafe { library.get::<*const ()>(*name) }.is_err();
    if let Some(name) = NEWEST.into_iter().find(is_missing) {
        return Err(error!(Unavailable, "{id}: the CUDA driver is too old: it has no {name}"));
    }
    LOADED.get_or_init(|| libraries);
    Ok(())
}

/// Starts the driver, and counts its GPUs.
fn start(id: DeviceId) -> Result<usize> {
    load(id)?;
    // SAFETY: the library is loaded, and 0 is the only valid flag.
    unsafe { call!(id, cuInit(0)) }.map_err(|cause| error!(Unavailable, "{cause}"))?;
    let mut count = 0;
    // SAFETY: the driver writes one integer.
    unsafe { call!(id, cuDeviceGetCount(&mut count))? };
    Ok(usize::try_from(count).unwrap_or(0))
}

/// Starts the driver, and checks that it has the GPU.
pub(super) fn find(id: DeviceId) -> Result<()> {
    let count = start(id)?;
    if id.index() >= count {
        return Err(error!(Unavailable, "{id}: there is no such GPU: the driver finds {count}"));
    }
    Ok(())
}

pub(super) fn total_memory(id: DeviceId, gpu: sys::CUdevice) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: the driver writes one integer.
    unsafe { call!(id, cuDeviceTotalMem_v2(&mut bytes, gpu))? };
    Ok(bytes)
}

/// Makes no context, which would take memory on each GPU.
pub(crate) fn available() -> Vec<(DeviceId, String)> {
    let gpu = |index| DeviceId::new(DeviceKind::Cuda, index);
    let described = |id| (id, describe(id).unwrap_or_else(|error| error.to_string()));
    (0..start(gpu(0)).unwrap_or(0)).map(gpu).map(described).collect()
}

fn describe(id: DeviceId) -> Result<String> {
    let (mut gpu, mut name) = (0, [0u8; 256]);
    // SAFETY: the driver writes one handle, and at most the given number of bytes.
    unsafe {
        call!(id, cuDeviceGet(&mut gpu, id.index() as c_int))?;
        call!(id, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, gpu))?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    Ok(format!("{name}, {}", bytesize::ByteSize(total_memory(id, gpu)? as u64)))
}
