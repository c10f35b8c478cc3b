//! The caller's CUDA streams, as the pool's.

use std::collections::HashMap;
use std::ffi::c_void;

use parking_lot::Mutex;

use crate::device::{Device, Stream};
use crate::error::{Result, error};

/// One `Stream` for each handle, since making one is slow.
#[derive(Default)]
pub(super) struct Known(Mutex<HashMap<usize, Stream>>);

impl Known {
    /// `None` for a null `handle`, which is the device's own stream: the legacy default stream.
    /// `cudaStreamPerThread` is the calling thread's default stream.
    ///
    /// # Safety
    /// `handle` is null, or a stream of the device's context that outlives its use by the pool.
    pub unsafe fn get(&self, device: &dyn Device, handle: *mut c_void) -> Result<Option<Stream>> {
        if handle.is_null() {
            return Ok(None);
        }
        #[cfg(feature = "cuda")]
        if let Some(own) = device.stream().and_then(Stream::as_cuda) {
            use std::collections::hash_map::Entry;
            if handle.addr() == crate::device::cuda::PER_THREAD {
                return Ok(Some(Stream::of_this_thread(own)));
            }
            return Ok(Some(match self.0.lock().entry(handle.addr()) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(new) => {
                    // SAFETY: the caller's promise.
                    let stream = unsafe { own.context().wrap_borrowed_stream(handle.cast()) };
                    new.insert(Stream::from_cuda(&stream)?).clone()
                }
            }));
        }
        Err(error!(InvalidInput, "{}: this device has no streams", device.id()))
    }

    /// Lets go of the streams. Those of live blocks stay with the blocks.
    pub fn forget(&self) {
        self.0.lock().clear();
    }
}

/// C programs queue their work on streams that they know, so a private one would order nothing.
#[cfg(feature = "cuda")]
pub(super) fn on_default_stream(id: crate::DeviceId) -> Result<crate::device::CudaBuilder> {
    let context = crate::device::primary_context(id)?;
    Ok(crate::CudaDevice::builder().stream(&context.default_stream()))
}
