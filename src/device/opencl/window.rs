//! The sub-buffers through which every command of this crate reaches memory.
//!
//! OpenCL leaves it undefined what happens when one queue writes a buffer while another uses it,
//! even in a different range. It allows that for sub-buffers that do not overlap. Every block
//! starts where a sub-buffer can, so a *window* on one block never overlaps a window on another.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::rc::Rc;

use opencl3::command_queue as cl;
use opencl3::memory::{
    Buffer, CL_BUFFER_CREATE_TYPE_REGION, ClMem, cl_buffer_region, create_sub_buffer,
};
use opencl3::types::{CL_BLOCKING, cl_int, cl_mem};

use super::place::Place;
use super::{Counted, failure};
use crate::device::{Data, Stream};
use crate::error::{Result, error};

/// A buffer, and where the bytes of interest start in it. It may be dropped as soon as a command
/// is queued, because OpenCL keeps it for that command.
pub(super) struct Window {
    buffer: Rc<Counted<Buffer<u8>>>,
    pub offset: usize,
}

/// The bytes of `range` as a buffer of their own.
///
/// # Safety
/// `parent` is a live buffer, and not a sub-buffer.
pub(crate) unsafe fn sub_buffer(
    parent: cl_mem,
    range: Range<usize>,
) -> Result<Counted<Buffer<u8>>, cl_int> {
    let region = cl_buffer_region { origin: range.start, size: range.len() };
    let region = (&raw const region).cast::<c_void>();
    // SAFETY: the caller's promise, and the driver reads one region.
    unsafe { create_sub_buffer(parent, 0, CL_BUFFER_CREATE_TYPE_REGION, region) }
        .map(|buffer| Counted::new(Buffer::new(buffer)))
}

impl Window {
    /// All of a buffer that nothing else uses.
    pub fn whole(buffer: cl_mem) -> Self {
        Self { buffer: Rc::new(Counted::new(Buffer::new(buffer))), offset: 0 }
    }

    /// A window on `len` bytes at `data`.
    ///
    /// # Safety
    /// They are held memory of a device in the context of `place`.
    pub unsafe fn open(place: &Place, data: Data, len: usize) -> Result<Self> {
        let Data::Buffer { handle, offset } = data else {
            return Err(error!(InvalidInput, "{}: {data:?} is not in a buffer", place.id));
        };
        let origin = place.sub_buffer_alignment.round_down(offset);
        // SAFETY: a device's data names its whole buffer, which the caller vouches for.
        let buffer = unsafe { sub_buffer(handle.as_ptr(), origin..offset + len) }
            .map_err(failure(place.id, "clCreateSubBuffer"))?;
        Ok(Self { buffer: Rc::new(buffer), offset: offset - origin })
    }

    /// Windows on the two sides of a copy. Sides within one block may be too close for two
    /// sub-buffers, and then share one.
    ///
    /// # Safety
    /// As [`open`](Self::open), for each side.
    pub unsafe fn open_pair(place: &Place, sides: [(Data, usize); 2]) -> Result<[Self; 2]> {
        let [one, other] = sides.map(|(data, len)| {
            place.sub_buffer_alignment.round_down(data.position())..data.position() + len
        });
        // SAFETY: the caller's promise. Two ranges that overlap have nothing between them.
        let open = |(data, len)| unsafe { Self::open(place, data, len) };
        match sides.map(|(data, _)| data) {
            [Data::Buffer { handle, .. }, Data::Buffer { handle: second, .. }]
                if handle == second && one.start < other.end && other.start < one.end =>
            {
                let (offset, end) = (one.start.min(other.start), one.end.max(other.end));
                let Self { buffer, .. } = open((Data::Buffer { handle, offset }, end - offset))?;
                let share = |(data, _): (Data, _)| Self {
                    buffer: buffer.clone(),
                    offset: data.position() - offset,
                };
                Ok(sides.map(share))
            }
            _ => Ok([open(sides[0])?, open(sides[1])?]),
        }
    }

    pub fn buffer(&self) -> cl_mem {
        self.buffer.get()
    }

    /// Fills `target` from the window, and waits for the result.
    pub fn read(&self, place: &Place, target: &mut [u8], stream: &Stream) -> Result<()> {
        let (buffer, at, len) = (self.buffer(), self.offset, target.len());
        let host = target.as_mut_ptr().cast();
        // SAFETY: the driver checks the range, and the call blocks until `target` is filled.
        place.enqueue("clEnqueueReadBuffer", stream, |queue| unsafe {
            cl::enqueue_read_buffer(queue, buffer, CL_BLOCKING, at, len, host, 0, ptr::null())
        })
    }

    /// Copies `source` into the window.
    pub fn write(&self, place: &Place, source: &[u8], stream: &Stream) -> Result<()> {
        let (buffer, at, len) = (self.buffer(), self.offset, source.len());
        let host = source.as_ptr().cast();
        // SAFETY: the driver checks the range, and the call blocks until `source` is read.
        place.enqueue("clEnqueueWriteBuffer", stream, |queue| unsafe {
            cl::enqueue_write_buffer(queue, buffer, CL_BLOCKING, at, len, host, 0, ptr::null())
        })
    }
}
