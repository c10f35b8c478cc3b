//! A pool as the CPU allocator of ONNX Runtime.

use std::ffi::c_void;
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::sys::{OrtAllocator, OrtMemoryInfo};

use super::issued::Issued;
use crate::align::Alignment;
use crate::error::{Result, error};
use crate::pool::Pool;

/// What the runtime's kernels assume of every buffer.
const ALIGNMENT: Alignment = Alignment::from_log2(6);
/// The runtime's own allocator leaves this much after each buffer in some builds, for kernels that
/// read a whole vector past the end.
const OVERREAD: usize = 16;

/// Makes `pool` serve the weights and tensors of every session of `environment` that is built
/// `with_env_allocators()`. The pool then lives as long as the process.
///
/// A request that the pool refuses fails as an `ort` error, and the session stays usable. (That
/// takes a C++ exception through this crate, so a program built with `panic = "abort"` aborts.)
///
/// Build sessions `with_memory_pattern(false)`: a pattern merges a request's tensors into one block,
/// which raises the peak and gains nothing on a pool.
///
/// ```no_run
/// use device_arena::{CpuDevice, Pool};
///
/// let environment = ort::init().with_telemetry(false).build()?;
/// let pool = Pool::builder(CpuDevice::new()?).limit(1 << 30).build()?;
/// device_arena::interop::onnxruntime::register(&environment, &pool)?;
/// let session = ort::session::Session::builder(&environment)?
///     .with_env_allocators()?
///     .with_memory_pattern(false)?
///     .commit_from_file("model.onnx")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// `NotHostMemory` unless the pool is over host memory. `InvalidInput` if its device is aligned to
/// less than 64 bytes. `System` if the runtime refuses the allocator.
pub fn register(environment: &Environment, pool: &Pool) -> Result<()> {
    let device = pool.device();
    device.data().host().ok_or_else(|| device.id().not_host())?;
    if device.alignment() < ALIGNMENT {
        return Err(error!(
            InvalidInput,
            "ONNX Runtime needs alignment {ALIGNMENT}, and the device has {}",
            device.alignment()
        ));
    }
    let refused = |cause| error!(System, "ONNX Runtime refused the allocator: {cause}");
    // The runtime keeps the `Arena` type for allocators of its own.
    let info =
        MemoryInfo::new(AllocationDevice::CPU, 0, AllocatorType::Device, MemoryType::Default)
            .map_err(refused)?;
    // SAFETY: only the runtime calls it, and that expects exceptions.
    let alloc = unsafe { transmute::<Alloc, DeclaredAlloc>(alloc) };
    // SAFETY: the runtime tests every function but these three for null, `Reserve` too.
    let table = OrtAllocator {
        Alloc: Some(alloc),

        Free: Some(free),
        Info: Some(describe),
        ..unsafe { OrtAllocator::default() }
    };
    // Never freed once registered: sessions and their outputs call it for as long as they live.
    let allocator = Box::into_raw(Box::new(Allocator {
        table,
        info,
        pool: pool.clone(),
        issued: Issued::default(),
    }));
    // SAFETY: the environment is live, and the table is the allocator's first field.
    let registered = unsafe {
        ort::Error::result_from_status((ort::api().RegisterAllocator)(
            environment.ptr().cast_mut(),
            allocator.cast(),
        ))
    };
    registered.map_err(|cause| {
        // SAFETY: the runtime did not keep the pointer.
        drop(unsafe { Box::from_raw(allocator) });
        refused(cause)
    })
}

#[repr(C)]
struct Allocator {
    table: OrtAllocator,
    info: MemoryInfo<'static>,
    pool: Pool,
    issued: Issued,
}

static_assertions::assert_impl_all!(Allocator: Sync);

/// `OrtAllocator::Alloc` as the runtime really treats it: a C++ function, which may throw.
type Alloc = unsafe extern "system-unwind" fn(*mut OrtAllocator, usize) -> *mut c_void;
/// The same, as `ort` declares it.
type DeclaredAlloc = unsafe extern "system" fn(*mut OrtAllocator, usize) -> *mut c_void;

unsafe extern "system-unwind" fn alloc(this: *mut OrtAllocator, len: usize) -> *mut c_void {
    // SAFETY: the runtime passes back the pointer that was registered.
    let this = unsafe { &*this.cast::<Allocator>() };
    let serve = || this.issued.keep(this.pool.alloc(len.saturating_add(OVERREAD))?);
    let address = catch_unwind(AssertUnwindSafe(serve)).ok().and_then(Result::ok);
    address
        .map_or_else(throw_bad_alloc, |address| ptr::with_exposed_provenance_mut(address as usize))
}

/// The runtime does not check every allocation for null, and would write through one. What it does
/// handle everywhere is the exception that its own allocator throws, so ask that for the impossible.
fn throw_bad_alloc() -> *mut c_void {
    let mut own = ptr::null_mut();
    // SAFETY: the default allocator is the runtime's for good. The two types of function differ
    // only in whether Rust allows for an exception, and no frame here has anything to drop.
    unsafe {
        drop(ort::Error::result_from_status((ort::api().GetAllocatorWithDefaultOptions)(&mut own)));
        match own.as_ref().and_then(|own| own.Alloc) {
            Some(alloc) => transmute::<DeclaredAlloc, Alloc>(alloc)(own, 1 << 62),
            None => ptr::null_mut(),
        }
    }
}

unsafe extern "system" fn free(this: *mut OrtAllocator, pointer: *mut c_void) {
    // SAFETY: as in `alloc`.
    let this = unsafe { &*this.cast::<Allocator>() };
    // No panic may reach the runtime.
    let _ = catch_unwind(AssertUnwindSafe(|| {
        if !pointer.is_null()
            && let Err(error) = this.issued.take(pointer.addr() as u64)
        {
            tracing::error!(%error, "ONNX Runtime freed memory that is not the pool's");
        }
    }));
}

unsafe extern "system" fn describe(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: as in `alloc`.
    unsafe { &*this.cast::<Allocator>() }.info.ptr()
}
