//! A pool as the CPU allocator of ONNX Runtime.

mod allocator;
mod loops;
mod probe;
mod runtime;
mod stack;

use std::ffi::c_void;
use std::ptr::NonNull;

use ort::environment::Environment;
use ort::sys::{ORT_API_VERSION, OrtApiBase, OrtLoggingLevel};

use self::allocator::install;
use self::runtime::{Runtime, owned};
use crate::error::{Result, error};
use crate::pool::Pool;

/// Makes `pool` serve the weights and tensors of every session of `environment` that is built
/// `with_env_allocators()`. The pool then lives as long as the process.
///
/// A request that the pool refuses fails as an `ort` error, and the session stays usable.
///
/// The runtime cannot survive a failure inside a parallel loop, so the scratch memory that an
/// operator takes there is served even past the limit. The excess shows in the pool's held bytes.
///
/// Build sessions `with_memory_pattern(false)`: a pattern merges a request's tensors into one
/// block, which raises the peak and gains nothing on a pool.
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
///
/// `Unavailable` where a refused request would end the process: if the program is built with
/// `panic = "abort"`, since a refusal is a C++ exception that passes through this crate; or if the
/// runtime's parallel loops cannot be recognised. After an error the runtime is as it was.
pub fn register(environment: &Environment, pool: &Pool) -> Result<()> {
    install(Runtime::of(environment), pool)
}

/// As [`register`], for a runtime that other code than the `ort` crate has loaded. `api_base` is what
/// its `OrtGetApiBase` gives. The pool serves the sessions whose config entry
/// `session.use_env_allocators` is `1`.
///
/// That code must have made its `OrtEnv` already, since the allocator goes with the environment.
///
/// # Errors
/// `Unavailable` if the runtime is older than 1.23; otherwise as [`register`].
///
/// # Safety
/// `api_base` is the `OrtApiBase` of a library that stays loaded.
pub unsafe fn register_raw(api_base: NonNull<c_void>, pool: &Pool) -> Result<()> {
    let too_old = || error!(Unavailable, "ONNX Runtime is older than 1.{ORT_API_VERSION}");
    let (level, name) = (OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, c"device-arena".as_ptr());
    // SAFETY: the caller's promise. A process has one environment, and this is a reference to it.
    unsafe {
        let api = (api_base.cast::<OrtApiBase>().as_ref().GetApi)(ORT_API_VERSION);
        let api = api.as_ref().ok_or_else(too_old)?;
        let environment = owned(api, |out| (api.CreateEnv)(level, name, out), api.ReleaseEnv)?;
        install(Runtime { api, environment: &**environment }, pool)
    }
}
