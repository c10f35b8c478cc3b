//! References to OpenCL's objects that are released without a panic.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

use opencl3::command_queue::{CommandQueue, release_command_queue};
use opencl3::context::Context;
use opencl3::error_codes::CL_INVALID_CONTEXT;
use opencl3::event::{Event, release_event};
use opencl3::kernel::{Kernel, release_kernel};
use opencl3::memory::{Buffer, ClMem, release_mem_object};
use opencl3::program::release_program;
use opencl3::types::{cl_int, cl_program};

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

/// opencl3's own type can only be made in ways that panic if a later release fails.
#[derive(Debug)]
pub(super) struct Program(pub cl_program);

// SAFETY: OpenCL's programs may be used from any thread.
unsafe impl Send for Program {}
// SAFETY: as for `Send`.
unsafe impl Sync for Program {}

impl Program {
    pub fn get(&self) -> cl_program {
        self.0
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
release!(
    Buffer<u8> => release_mem_object,
    CommandQueue => release_command_queue,
    Event => release_event,
    Kernel => release_kernel,
    Program => release_program
);

/// A context also owns a list of devices, which only its own `drop` frees. That panics if the
/// release fails, so the panic is caught.
impl Release for Context {
    fn release(self) -> Result<(), cl_int> {
        catch_unwind(AssertUnwindSafe(|| drop(self))).map_err(|_| CL_INVALID_CONTEXT)
    }
}
