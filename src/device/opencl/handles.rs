//! References to OpenCL's objects that are released without a panic.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use opencl3::command_queue::{CommandQueue, release_command_queue};
use opencl3::context::{Context, context::release_context};
use opencl3::event::{Event, release_event};
use opencl3::memory::{Buffer, ClMem, release_mem_object};
use opencl3::types::cl_int;

pub(crate) trait Release {
    /// Gives up the value's reference.
    fn release(self) -> Result<(), cl_int>;
}

/// Owns one reference, as the value inside would.
#[derive(Debug)]
#[repr(transparent)]
pub(crate) struct Counted<T: Release>(ManuallyDrop<T>);

impl<T: Release> Counted<T> {
    pub fn new(object: T) -> Self {
        Self(ManuallyDrop::new(object))
    }
}

impl<T: Release> Deref for Counted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Release> Drop for Counted<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        if let Err(code) = unsafe { ManuallyDrop::take(&mut self.0) }.release() {
            tracing::warn!(code, "cannot release an OpenCL object");
        }
    }
}

macro_rules! release {
    ($($type:ty => $function:ident),*) => {$(
        impl Release for $type {
            fn release(self) -> Result<(), cl_int> {
                // SAFETY: the value owns one reference, and is not dropped.
                unsafe { $function(ManuallyDrop::new(self).get()) }
            }
        }
    )*};
}
release!(Buffer<u8> => release_mem_object, CommandQueue => release_command_queue, Event => release_event);

/// A context also owns a list of devices, which only its own `drop` frees.
impl Release for Context {
    fn release(self) -> Result<(), cl_int> {
        let raw = self.get();
        // SAFETY: the value owns one reference. While a second is held, the release in its `drop`
        // only lowers the count of an object that the driver has just accepted.
        unsafe {
            let context = ManuallyDrop::new(self);
            opencl3::context::context::retain_context(raw)?;
            drop(ManuallyDrop::into_inner(context));
            release_context(raw)
        }
    }
}
