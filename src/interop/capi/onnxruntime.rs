//! A pool as the allocator of an ONNX Runtime that the caller has loaded.

use std::ffi::c_void;
use std::ptr::NonNull;

use super::boundary::given;
use super::pool::da_pool;
use super::status::{da_status, guarded};
use crate::error::{Result, error};
use crate::pool::Pool;

/// Makes the pool serve each ONNX Runtime session that is made from now on with the config entry
/// "session.use_env_allocators" set to "1". Earlier sessions keep what they have. `api_base` is
/// what OrtGetApiBase gives, of version 1.23 or later; the caller's OrtEnv must exist already.
///
/// The pool's memory then lasts as long as the process. A request that it refuses fails the run.
/// Without the library's feature `onnxruntime`, the status is DA_UNAVAILABLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_register_onnxruntime(
    pool: Option<&da_pool>,
    api_base: *const c_void,
) -> da_status {
    guarded(|| {
        let api_base = given(NonNull::new(api_base.cast_mut()), "api_base")?;
        // SAFETY: this function's contract.
        unsafe { register(&given(pool, "pool")?.pool, api_base) }
    })
}

/// # Safety
/// `api_base` is the `OrtApiBase` of a library that stays loaded.
#[cfg(feature = "onnxruntime")]
unsafe fn register(pool: &Pool, api_base: NonNull<c_void>) -> Result<()> {
    use ort::sys::{ORT_API_VERSION, OrtApiBase, OrtLoggingLevel};

    use crate::interop::onnxruntime::{Runtime, install, owned};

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

#[cfg(not(feature = "onnxruntime"))]
unsafe fn register(_: &Pool, _: NonNull<c_void>) -> Result<()> {
    Err(error!(Unavailable, "this library was built without the feature `onnxruntime`"))
}
