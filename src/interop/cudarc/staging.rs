//! Copies between pinned host memory and a GPU that the host does not wait for.

use std::fmt;
use std::ptr::NonNull;

use super::operand::locate;
use crate::align::within;
use crate::block::{BlockOf, BlockView, Owner, Writable};
use crate::device::cuda::Queue;
use crate::device::{Data, Device, DeviceId, DeviceKind, Event, PinnedDevice, Stream};
use crate::error::{Result, error};

/// What a [`Staging`] can own: a whole [`PinnedDevice`], or an owned block of one. Sealed.
///
/// It borrows nothing, so forgetting a `Staging` cannot free memory under a copy.
pub trait PinnedBuffer: Sealed + Send + 'static {}

pub trait Sealed {
    /// The bytes that the value has to itself. They stay in place when it moves.
    fn parts(&self) -> (DeviceId, Data, usize);
}

impl PinnedBuffer for PinnedDevice {}

impl Sealed for PinnedDevice {
    fn parts(&self) -> (DeviceId, Data, usize) {
        (self.id(), self.data(), self.size())
    }
}

impl<O: Writable + 'static> PinnedBuffer for BlockOf<O> {}

impl<O: Writable> Sealed for BlockOf<O> {
    fn parts(&self) -> (DeviceId, Data, usize) {
        (self.device_id(), self.data(), self.len())
    }
}

/// A pinned buffer, and the copies in flight between it and a GPU.
///
/// It owns the buffer, and lends its bytes or gives it back only once the copies are done.
/// Dropping it waits for them. Each copy runs on its block's stream.
///
/// ```no_run
/// use device_arena::interop::Staging;
/// use device_arena::{Arena, CudaDevice, PinnedDevice};
///
/// let arena = Arena::new(CudaDevice::new(0)?);
/// let mut block = arena.alloc(4)?;
/// // SAFETY: no slice of it goes to cudarc.
/// let mut staging = Staging::new(unsafe { PinnedDevice::new(0, 8)? })?;
/// staging.wait()?[..4].copy_from_slice(b"ping");
/// staging.upload(0, &mut block)?;
/// staging.download(4, &block)?;
/// assert_eq!(staging.wait()?, b"pingping");
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct Staging<B: PinnedBuffer> {
    /// `None` only on the way out.
    buffer: Option<B>,
    bytes: NonNull<[u8]>,
    flight: Option<Flight>,
}

/// The copies in flight, all on one stream.
struct Flight {
    stream: Stream,
    /// The end of the last copy, unless the driver refused to mark it.
    end: Option<Box<dyn Event>>,
}

// SAFETY: `bytes` belongs to `buffer`, which is `Send`.
unsafe impl<B: PinnedBuffer> Send for Staging<B> {}

impl<B: PinnedBuffer> Staging<B> {
    /// Takes `buffer`.
    ///
    /// # Errors
    /// `InvalidInput` if it is a block of any but a `pinned` device.
    pub fn new(buffer: B) -> Result<Self> {
        match buffer.parts() {
            (id, Data::Host(start), len) if id.kind() == DeviceKind::Pinned => {
                let bytes = NonNull::slice_from_raw_parts(start, len);
                Ok(Self { buffer: Some(buffer), bytes, flight: None })
            }
            (id, ..) => Err(error!(InvalidInput, "{id}: staging needs pinned host memory")),
        }
    }

    /// Queues a copy that fills `target` from the buffer's bytes at `offset`.
    ///
    /// If the last copy ran on another stream, the host waits for it first.
    ///
    /// # Errors
    /// `InvalidInput` if the buffer is too short or the block is not on a CUDA device;
    /// `Capturing` or `System`.
    pub fn upload(&mut self, offset: usize, target: &mut BlockOf<impl Writable>) -> Result<()> {
        // SAFETY: the block is held and writable, and `start` keeps the host from the bytes.
        self.start(offset, target.view(), |queue, host, gpu| unsafe { queue.upload(gpu, host) })
    }

    /// Queues a copy of all of `source` to the buffer's bytes at `offset`.
    ///
    /// # Errors
    /// As [`upload`](Self::upload).
    pub fn download(&mut self, offset: usize, source: &BlockOf<impl Owner>) -> Result<()> {
        // SAFETY: the block is held, and `start` keeps the host from the bytes.
        self.start(offset, source.view(), |queue, host, gpu| unsafe { queue.download(host, gpu) })
    }

    fn start(
        &mut self,
        offset: usize,
        block: BlockView<'_>,
        copy: impl FnOnce(&Queue, *mut [u8], u64) -> Result<()>,
    ) -> Result<()> {
        let (address, stream) = locate(&block)?;
        if within(offset, block.len(), self.bytes.len())?.is_empty() {
            return Ok(());
        }
        if self.flight.as_ref().is_some_and(|flight| flight.stream != *stream) {
            self.wait()?;
        }
        block.use_on(stream)?;
        let host = self.bytes.as_ptr().cast::<u8>().wrapping_add(offset);
        copy(Queue::of(stream)?, std::ptr::slice_from_raw_parts_mut(host, block.len()), address)?;
        self.flight.insert(Flight { stream: stream.clone(), end: None }).end().map(drop)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    ///
    /// # Errors
    /// `System` if the driver fails.
    pub fn is_done(&mut self) -> Result<bool> {
        self.flight.as_mut().map_or(Ok(true), |flight| flight.end()?.is_done())
    }

    /// Waits for the copies, and lends the buffer's bytes.
    ///
    /// # Errors
    /// `System` if the driver fails.
    pub fn wait(&mut self) -> Result<&mut [u8]> {
        if let Some(flight) = &mut self.flight {
            flight.end()?.wait()?;
        }
        self.flight = None;
        // SAFETY: the bytes are the buffer's, initialised, and no copy is in flight.
        Ok(unsafe { self.bytes.as_mut() })
    }

    /// Waits for the copies, and gives the buffer back.
    ///
    /// # Errors
    /// As [`wait`](Self::wait). The buffer is leaked if a copy may still use it.
    pub fn into_inner(mut self) -> Result<B> {
        self.wait()?;
        self.buffer.take().ok_or_else(|| error!(InvalidInput, "the buffer is gone"))
    }
}

impl Flight {
    fn end(&mut self) -> Result<&dyn Event> {
        let end = self.end.take().map_or_else(|| self.stream.raw().record(), Ok)?;
        Ok(&**self.end.insert(end))
    }
}

impl<B: PinnedBuffer> Drop for Staging<B> {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            std::mem::forget(self.buffer.take());
            tracing::warn!(%error, "leaking a pinned buffer that a copy may still use");
        }
    }
}

impl<B: PinnedBuffer> fmt::Debug for Staging<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Staging")
            .field("len", &self.bytes.len())
            .field("stream", &self.flight.as_ref().map(|flight| &flight.stream))
            .finish()
    }
}
