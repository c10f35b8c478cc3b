//! The runtime's C interface, with its statuses as errors. Only `Runtime::of` needs the `ort` crate
//! to have loaded the library and made the environment.

use std::ffi::CStr;
use std::ptr;

use ort::AsPointer;
use ort::environment::Environment;
use ort::sys::{OrtApi, OrtEnv, OrtStatusPtr};
use scopeguard::ScopeGuard;

use crate::error::{Result, error};

/// An environment, and the functions of the library that made it.
#[derive(Clone, Copy)]
pub(super) struct Runtime<'a> {
    pub api: &'static OrtApi,
    pub environment: &'a OrtEnv,
}

impl<'a> Runtime<'a> {
    pub(super) fn of(environment: &'a Environment) -> Self {
        // SAFETY: the `Environment` keeps the runtime's alive.
        Self { api: ort::api(), environment: unsafe { &*environment.ptr() } }
    }
}

/// Turns a status that `api` gave into a result, and releases it.
///
/// # Safety
/// The status is not used again.
pub(super) unsafe fn check(api: &OrtApi, status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise, and the message is copied before it is released.
    unsafe {
        let message = CStr::from_ptr((api.GetErrorMessage)(status.0)).to_string_lossy();
        let error = error!(System, "ONNX Runtime refused the allocator: {message}");
        (api.ReleaseStatus)(status.0);
        Err(error)
    }
}

/// The object that `create` makes, which is released when the result is dropped.
///
/// # Safety
/// `create` gives a status of `api`, and `release` is the function for its object.
pub(super) unsafe fn owned<T>(
    api: &OrtApi,
    create: impl FnOnce(*mut *mut T) -> OrtStatusPtr,
    release: unsafe extern "system" fn(*mut T),
) -> Result<ScopeGuard<*mut T, impl FnOnce(*mut T)>> {
    let mut object = ptr::null_mut();
    // SAFETY: the caller's promise.
    unsafe { check(api, create(&mut object))? };
    // SAFETY: the caller's promise, and the guard is the object's only owner.
    Ok(scopeguard::guard(object, move |object| unsafe { release(object) }))
}
