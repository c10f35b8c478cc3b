//! Blocks and tensors as operands of cudarc's copies and libraries.
//!
//! Those calls are safe, and cudarc's traits cannot fail, so the checks come first.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, SyncOnDrop};

use crate::block::{BlockOf, BlockView, Owner, Writable};
use crate::device::cuda::{Queue, current, is_per_thread};
use crate::device::{Data, DeviceId, Stream, Streams};
use crate::error::{ErrorKind, Result, error};
use crate::tensor::{Element, TensorOf};

/// Contiguous GPU memory that cudarc may read on one stream: a `DevicePtr<T>`.
///
/// Given to another stream of the context it is still safe, but the host waits for that stream.
///
/// It is refused to another context, and to another stream during a capture. A copy then fails.
/// cudarc's `unsafe` library calls, such as cuBLAS's, cannot be stopped: they get a null pointer, and
/// the next call on their stream fails. So make an operand for the stream that will use it, where
/// either fault is an error at once.
///
/// cudarc's `memcpy_dtoh` copies as much as its destination holds, so give it one of the operand's
/// length.
///
/// ```no_run
/// use device_arena::{Arena, CudaDevice};
///
/// let arena = Arena::new(CudaDevice::new(0)?);
/// let stream = arena.device().cuda_stream();
/// let x = arena.zeros::<f32>(&[3])?;
/// assert_eq!(stream.clone_dtoh(&x.cuda_operand(stream)?)?, [0.0; 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct CudaOperand<'a, T> {
    address: u64,
    len: usize,
    id: DeviceId,
    stream: Arc<CudaStream>,
    /// The same stream. Dropped last, so that the thread keeps its current context.
    queue: Stream,
    /// Those of the block. They hear of each use, which may be in a capture that has begun since.
    streams: Option<&'a Streams>,
    borrow: PhantomData<&'a [T]>,
}

/// As [`CudaOperand`], and cudarc may write it: a `DevicePtrMut<T>`.
///
/// ```no_run
/// use device_arena::{Arena, CudaDevice};
///
/// let arena = Arena::new(CudaDevice::new(0)?);
/// let stream = arena.device().cuda_stream();
/// let mut x = arena.empty::<f32>(&[3])?;
/// stream.memcpy_htod(&[1.0, 2.0, 3.0], &mut x.cuda_operand_mut(stream)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct CudaOperandMut<'a, T>(CudaOperand<'a, T>);

impl<O: Owner> BlockOf<O> {
    /// The bytes, for cudarc to read on `stream`. This calls [`use_on`](Self::use_on).
    ///
    /// # Errors
    /// `InvalidInput` unless the block is GPU memory of the stream's context; otherwise as
    /// `use_on`.
    pub fn cuda_operand(&self, stream: &Arc<CudaStream>) -> Result<CudaOperand<'_, u8>> {
        CudaOperand::new(self.view(), stream)
    }
}

impl<O: Writable> BlockOf<O> {
    /// The bytes, for cudarc to write on `stream`.
    ///
    /// # Errors
    /// As [`cuda_operand`](Self::cuda_operand).
    pub fn cuda_operand_mut(&mut self, stream: &Arc<CudaStream>) -> Result<CudaOperandMut<'_, u8>> {
        self.cuda_operand(stream).map(CudaOperandMut)
    }
}

impl<T: Element, O: Owner> TensorOf<T, O> {
    /// The elements, for cudarc to read on `stream`.
    ///
    /// # Errors
    /// `InvalidInput` unless the tensor is contiguous; otherwise as [`BlockOf::cuda_operand`].
    pub fn cuda_operand(&self, stream: &Arc<CudaStream>) -> Result<CudaOperand<'_, T>> {
        CudaOperand::new(self.block()?, stream)
    }
}

impl<T: Element, O: Writable> TensorOf<T, O> {
    /// The elements, for cudarc to write on `stream`.
    ///
    /// # Errors
    /// As [`cuda_operand`](Self::cuda_operand).
    pub fn cuda_operand_mut(&mut self, stream: &Arc<CudaStream>) -> Result<CudaOperandMut<'_, T>> {
        self.cuda_operand(stream).map(CudaOperandMut)
    }
}

/// The address of a block of a CUDA device, and its stream.
pub(super) fn locate<'a>(block: &'a BlockView<'_>) -> Result<(u64, &'a Stream)> {
    match (block.data(), block.stream()) {
        (Data::Device(address), Some(own)) if own.as_cuda().is_some() => Ok((address, own)),
        _ => Err(error!(InvalidInput, "{}: the block is not on a CUDA device", block.device_id())),
    }
}

impl<'a, T: Element> CudaOperand<'a, T> {
    fn new(block: BlockView<'a>, stream: &Arc<CudaStream>) -> Result<Self> {
        let (address, own) = locate(&block)?;
        let queue =
            if own.as_cuda() == Some(stream) { own.clone() } else { Stream::from_cuda(stream)? };
        block.use_on(&queue)?;
        let (len, id) = (block.len() / size_of::<T>(), block.device_id());
        let streams = block.owner.0.streams();
        Ok(Self { address, len, id, stream: stream.clone(), queue, streams, borrow: PhantomData })
    }

    /// Orders `stream` after the operand's. True if it is another stream.
    fn admit(&self, stream: &CudaStream) -> Result<bool> {
        // For a copy between contexts cudarc names the source's own stream, and only the current
        // context shows that the copy will run where nothing of ours waits for it.
        let (own, running) = (self.stream.context().cu_ctx(), current(self.id)?);
        if stream.context().cu_ctx() != own || !(running == own || running.is_null()) {
            return Err(error!(InvalidInput, "{}: the operand is of another context", self.id));
        }
        // The operand may have come from another thread, and so from another default stream.
        let here = is_per_thread(&self.stream).then(|| Stream::per_thread_cuda(stream.context()));
        let queue = here.as_ref().unwrap_or(&self.queue);
        if let Some(streams) = self.streams {
            streams.admit_again(queue)?;
        }
        if stream.cu_stream() == self.stream.cu_stream() {
            return Ok(false);
        }
        let queue = Queue::of(queue)?;
        queue.refuse_capture("give an operand to a second stream")?;
        queue.precede(stream).map(|()| true)
    }
}

impl<T: Element> DevicePtr<T> for CudaOperand<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        match self.admit(stream) {
            // Nothing can keep a borrowed stream, to be waited for when the memory is reused.
            Ok(is_other) => (self.address, SyncOnDrop::Sync(is_other.then_some(stream))),
            Err(error) => {
                // cudarc's error has only a code.
                tracing::error!(%error, "an operand was refused");
                let code = match error.kind() {
                    ErrorKind::Capturing => CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                    ErrorKind::InvalidInput => CUresult::CUDA_ERROR_INVALID_CONTEXT,
                    _ => CUresult::CUDA_ERROR_UNKNOWN,
                };
                stream.context().record_err::<()>(Err(DriverError(code)));
                (0, SyncOnDrop::Sync(None))
            }
        }
    }
}

impl<T> DeviceSlice<T> for CudaOperand<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DeviceSlice<T> for CudaOperandMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }
}

impl<T: Element> DevicePtr<T> for CudaOperandMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T: Element> DevicePtrMut<T> for CudaOperandMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}
