//! One OpenCL buffer, as a `Device`.

use std::ops::Range;
use std::ptr::{self, NonNull};

use opencl3::command_queue::{self as cl, CommandQueue};
use opencl3::context::Context;
use opencl3::memory::{Buffer, ClMem};

use super::Counted;
use super::place::Place;
use super::queue::finish_context;
use super::strided::Copier;
use super::window::Window;
use crate::align::Alignment;
use crate::device::pages::check_capacity;
use crate::device::strided::StridedCopy;
use crate::device::{Data, Device, DeviceId, Stream};
use crate::error::{Result, error};

/// Memory on an OpenCL device: one buffer of fixed capacity.
///
/// It has no address. Its [`Data::Buffer`] and that of each block are a `cl_mem` and an offset,
/// and every block from an allocator is aligned for a sub-buffer. Where two queues work at once,
/// kernels must take sub-buffers: OpenCL does not let them share the whole buffer.
///
/// ```no_run
/// use device_arena::{Arena, OpenClDevice};
///
/// let arena = Arena::new(OpenClDevice::builder().capacity(1 << 30).build()?);
/// assert_eq!(arena.zeros::<f32>(&[3])?.to_vec()?, [0.0; 3]);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct OpenClDevice {
    /// Never a sub-buffer.
    buffer: Counted<Buffer<u8>>,
    /// The device's part of the buffer. Its start is aligned.
    range: Range<usize>,
    copier: Copier,
    place: Place,
}

impl OpenClDevice {
    /// The context, for building programs and making queues.
    pub fn context(&self) -> &Context {
        &self.place.context
    }

    /// The device's own [`stream`](Device::stream), as opencl3's type.
    pub fn queue(&self) -> &CommandQueue {
        self.place.stream.as_opencl().expect("the builder takes only OpenCL queues")
    }

    /// A device over `range` of `buffer`, from its first aligned offset.
    pub(super) fn assemble(place: Place, buffer: Counted<Buffer<u8>>, range: Range<usize>) -> Self {
        let start = range.start + place.alignment.padding(range.start);
        Self { buffer, range: start..range.end.max(start), copier: Copier::default(), place }
    }

    fn stream_or_own<'a>(&'a self, stream: Option<&'a Stream>) -> &'a Stream {
        stream.unwrap_or(&self.place.stream)
    }

    /// # Safety
    /// The range lies within the device.
    unsafe fn window(&self, offset: usize, len: usize) -> Result<Window> {
        // SAFETY: the caller's promise.
        unsafe { Window::open(&self.place, self.data().offset_by(offset), len) }
    }
}

// SAFETY: the device holds a reference to the buffer, and has its range to itself.
unsafe impl Device for OpenClDevice {
    fn id(&self) -> DeviceId {
        self.place.id
    }

    fn data(&self) -> Data {
        let handle = NonNull::new(self.buffer.get()).unwrap_or(NonNull::dangling());
        Data::Buffer { handle, offset: self.range.start }
    }

    fn size(&self) -> usize {
        self.range.len()
    }

    fn capacity(&self) -> usize {
        self.range.len()
    }

    fn alignment(&self) -> Alignment {
        self.place.alignment
    }

    fn stream(&self) -> Option<&Stream> {
        Some(&self.place.stream)
    }

    fn synchronize(&self) -> Result<()> {
        finish_context(&self.place.stream)
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        check_capacity(self.id(), range.end, self.capacity()).map_err(|cause| {
            error!(OutOfMemory, "{cause}; a buffer cannot grow: raise `OpenClBuilder::capacity`")
        })
    }

    unsafe fn read(&self, offset: usize, target: &mut [u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        let window = unsafe { self.window(offset, target.len())? };
        window.read(&self.place, target, self.stream_or_own(stream))
    }

    unsafe fn write(&self, offset: usize, source: &[u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        let window = unsafe { self.window(offset, source.len())? };
        window.write(&self.place, source, self.stream_or_own(stream))
    }

    unsafe fn write_zeros(&self, offset: usize, len: usize, stream: Option<&Stream>) -> Result<()> {
        const ZEROS: &[u8; 16] = &[0; 16];
        // SAFETY: the caller vouches for the range.
        let window = unsafe { self.window(offset, len)? };
        let (buffer, at) = (window.buffer(), window.offset);
        // The pattern's size must divide the offset and the length, and a wider one fills faster.
        let (zeros, width) =
            (ZEROS.as_ptr().cast(), 1 << (at | len | ZEROS.len()).trailing_zeros());
        // SAFETY: the range is the window's, and the pattern has `width` bytes.
        self.place.enqueue("clEnqueueFillBuffer", self.stream_or_own(stream), |queue| unsafe {
            cl::enqueue_fill_buffer(queue, buffer, zeros, width, at, len, 0, ptr::null())
        })
    }

    unsafe fn write_from(
        &self,
        offset: usize,
        source: Data,
        len: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let sides = [(source, len), (self.data().offset_by(offset), len)];
        // SAFETY: the caller vouches for both ranges.
        let windows = unsafe { Window::open_pair(&self.place, sides)? };
        let [(source, from), (target, to)] = windows.each_ref().map(|at| (at.buffer(), at.offset));
        // SAFETY: the ranges are the windows'.
        self.place.enqueue("clEnqueueCopyBuffer", self.stream_or_own(stream), |queue| unsafe {
            cl::enqueue_copy_buffer(queue, source, target, from, to, len, 0, ptr::null())
        })
    }

    unsafe fn copy_strided(&self, copy: StridedCopy<'_>) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.copier.copy(&self.place, copy) }
    }
}

impl Drop for OpenClDevice {
    /// OpenCL keeps a buffer for its queued work, but whoever lent one expects it back idle.
    fn drop(&mut self) {
        if let Err(error) = self.synchronize() {
            tracing::warn!(%error, "cannot wait for a dropped device's work");
        }
    }
}
