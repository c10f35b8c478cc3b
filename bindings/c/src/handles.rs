//! Handles. Every live one is registered, so that destroying one twice is an error.

use std::any::TypeId;
use std::ptr::NonNull;

use device_arena::Result;

use super::boundary::given;
use super::fork::globals;
use super::status::error;

/// The address inverted, or a leak checker would take the registry for a use of the handle.
fn key<T>(handle: *mut T) -> usize {
    !handle.addr()
}

pub(super) fn register<T: 'static>(handle: *mut T) -> *mut T {
    globals().handles.insert(key(handle), TypeId::of::<T>());
    handle
}

pub(super) fn unregister<T: 'static>(handle: *mut T, name: &str) -> Result<()> {
    given(NonNull::new(handle), name)?;
    let handles = &mut globals().handles;
    if handles.get(&key(handle)) != Some(&TypeId::of::<T>()) {
        return Err(error!(
            InvalidInput,
            "`{name}` is not a live handle of its type: was it destroyed already?"
        ));
    }
    handles.remove(&key(handle));
    Ok(())
}

pub(super) fn create<T: 'static>(value: T) -> *mut T {
    register(Box::into_raw(Box::new(value)))
}

/// # Safety
/// If `handle` is live, no other thread is using it.
pub(super) unsafe fn destroy<T: 'static>(handle: *mut T, name: &str) -> Result<()> {
    unregister(handle, name)?;
    // SAFETY: `create` made it from a box of this type, and it has not been destroyed.
    drop(unsafe { Box::from_raw(handle) });
    Ok(())
}
