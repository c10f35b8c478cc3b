//! The caller's CUDA streams, as the pool's.

use std::ffi::c_void;

use device_arena::{Device, Result, Stream};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::status::error;

/// `cudaStreamPerThread`.
#[cfg(feature = "cuda")]
const PER_THREAD: usize = 2;

/// One `Stream` for each handle, since making one is slow.
#[derive(Default)]
pub(super) struct Known(Mutex<HashMap<usize, Entry>>);

#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
struct Entry {
    stream: Stream,
    is_transient: bool,
}

#[cfg(feature = "cuda")]
impl Entry {
    /// False once the stream is retired. The driver may then give its handle to a new one.
    fn is_alive(&self) -> bool {
        self.stream.as_cuda().is_some()
    }
}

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
            if handle.addr() == PER_THREAD {
                return Ok(Some(Stream::per_thread_cuda(own.context())));
            }
            let mut known = self.0.lock();
            if let Some(known) = known.get(&handle.addr()).filter(|it| it.is_alive()) {
                return Ok(Some(known.stream.clone()));
            }
            known.retain(|_, it| it.is_alive());
            // SAFETY: the caller's promise.
            let stream = unsafe { Stream::from_raw_cuda(own.context(), handle)? };
            known.insert(handle.addr(), Entry { stream: stream.clone(), is_transient: false });
            return Ok(Some(stream));
        }
        Err(error!(InvalidInput, "{}: this device has no streams", device.id()))
    }

    /// From now on, `handle` gives a stream that the pool uses only while it has blocks.
    ///
    /// # Safety
    /// `handle` is null, or a stream of the device's context that outlives those blocks.
    pub unsafe fn add_transient(&self, device: &dyn Device, handle: *mut c_void) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(own) = device.stream().and_then(Stream::as_cuda)
            // The default streams are never destroyed.
            && handle.addr() > PER_THREAD
        {
            let mut known = self.0.lock();
            if !known.get(&handle.addr()).is_some_and(|known| known.is_transient) {
                // SAFETY: the caller's promise.
                let stream = unsafe { Stream::transient_cuda(own.context(), handle)? };
                known.insert(handle.addr(), Entry { stream, is_transient: true });
            }
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.get(device, handle) }.map(drop)
    }

    /// Waits for the stream, and has everything forget it.
    ///
    /// # Safety
    /// `handle` is null, or a stream of the device's context.
    pub unsafe fn retire(&self, device: &dyn Device, handle: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { self.get(device, handle)? } {
            #[cfg(feature = "cuda")]
            Some(stream) => {
                // SAFETY: the caller is about to destroy the stream, and so has done with it.
                unsafe { stream.retire_cuda()? };
                self.0.lock().remove(&handle.addr());
                Ok(())
            }
            _ => Err(error!(InvalidInput, "a default stream is never destroyed")),
        }
    }

    /// Lets go of the streams. Those of live blocks stay with the blocks.
    pub fn forget(&self) {
        self.0.lock().retain(|_, known| known.is_transient);
    }
}

/// C programs queue their work on streams that they know, so a private one would order nothing.
#[cfg(feature = "cuda")]
pub(super) fn on_default_stream(
    id: device_arena::DeviceId,
) -> Result<device_arena::device::CudaBuilder> {
    let stream = Stream::legacy_cuda(id.index())?;
    let builder = device_arena::CudaDevice::builder().shareable_where_supported(true);
    Ok(builder.stream(stream.as_cuda().expect("it is a CUDA stream")))
}
