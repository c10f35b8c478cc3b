//! Blocks and tensors as OpenCL sub-buffers.

use std::marker::PhantomData;
use std::ops::Deref;

use opencl3::error_codes::CL_MISALIGNED_SUB_BUFFER_OFFSET;
use opencl3::memory::Buffer;

use crate::block::{BlockOf, Owner};
use crate::device::opencl::{Counted, failure, sub_buffer};
use crate::device::{Data, Stream};
use crate::error::{Result, error};
use crate::tensor::TensorOf;

/// A block as a buffer of its own, for a kernel that takes no offset. It has the layout of a
/// `cl_mem`, so it is a kernel argument as it is.
///
/// Making one is a driver call. A kernel that takes the buffer and the offset of
/// [`Data::Buffer`] needs none, but is defined only while no other queue uses any of the buffer.
///
/// ```no_run
/// use device_arena::{Arena, OpenClDevice};
/// use opencl3::memory::ClMem;
///
/// let arena = Arena::new(OpenClDevice::new(0)?);
/// let x = arena.zeros::<f32>(&[100])?;
/// assert_eq!(x.sub_buffer()?.size()?, 400);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[repr(transparent)]
pub struct SubBuffer<'a>(Counted<Buffer<u8>>, PhantomData<&'a ()>);

static_assertions::assert_eq_size!(SubBuffer<'static>, opencl3::types::cl_mem);

impl Deref for SubBuffer<'_> {
    type Target = Buffer<u8>;

    fn deref(&self) -> &Buffer<u8> {
        &self.0
    }
}

impl<O: Owner> BlockOf<O> {
    /// The block as a sub-buffer. Whoever queues work on it, which is `unsafe`, answers for not
    /// writing a read-only block, and for [`use_on`](Self::use_on) before using another queue.
    ///
    /// # Errors
    /// `InvalidInput` if the block is not on an OpenCL device, is empty, or was narrowed to an
    /// offset that the device does not accept. `OutOfMemory` or `System`.
    pub fn sub_buffer(&self) -> Result<SubBuffer<'_>> {
        let (id, queue) = (self.device_id(), self.stream().and_then(Stream::as_opencl));
        let (Data::Buffer { handle, offset }, Some(_)) = (self.data(), queue) else {
            return Err(error!(InvalidInput, "{id}: the block is not on an OpenCL device"));
        };
        if self.is_empty() {
            return Err(error!(InvalidInput, "{id}: a sub-buffer cannot be empty"));
        }
        // SAFETY: the block keeps the buffer alive.
        match unsafe { sub_buffer(handle.as_ptr(), offset..offset + self.len()) } {
            Ok(buffer) => Ok(SubBuffer(buffer, PhantomData)),
            Err(CL_MISALIGNED_SUB_BUFFER_OFFSET) => Err(error!(
                InvalidInput,
                "{id}: offset {offset} is not aligned for a sub-buffer; \
                 give the kernel the buffer and the offset from `data`"
            )),
            Err(code) => Err(failure(id, "clCreateSubBuffer")(code)),
        }
    }
}

impl<T, O: Owner> TensorOf<T, O> {
    /// The bytes from the first element to the last as a sub-buffer. Those between the elements of
    /// a strided tensor may be another tensor's.
    ///
    /// # Errors
    /// As [`BlockOf::sub_buffer`].
    pub fn sub_buffer(&self) -> Result<SubBuffer<'_>> {
        self.block.sub_buffer()
    }
}
