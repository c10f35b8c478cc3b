//! A pool as the allocator of an ONNX Runtime that the caller has loaded.

use std::ffi::c_void;
use std::ptr::NonNull;

use device_arena::{Pool, Result};

use super::boundary::given;
use super::pool::da_pool;
use super::status::{da_status, guarded};

/// Makes the pool serve each ONNX Runtime session that is made from now on with the config entry
/// "session.use_env_allocators" set to "1". Earlier sessions keep what they have. `api_base` is
/// what OrtGetApiBase gives, of version 1.23 or later; the caller's OrtEnv must exist already.
///
/// The pool's memory then lasts as long as the process. A request that it refuses fails the run.
/// The status is DA_UNAVAILABLE without the library's feature `onnxruntime`, and where a refusal would
/// crash the runtime; see docs/onnxruntime.md.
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
    // SAFETY: the caller's promise.
    unsafe { device_arena::interop::onnxruntime::register_raw(api_base, pool) }
}

#[cfg(not(feature = "onnxruntime"))]
unsafe fn register(_: &Pool, _: NonNull<c_void>) -> Result<()> {
    Err(super::status::error!(
        Unavailable,
        "this library was built without the feature `onnxruntime`"
    ))
}
