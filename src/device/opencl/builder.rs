//! Opening an OpenCL device, or wrapping a buffer on one.

use std::ptr;
use std::sync::{Arc, Weak};

use opencl3::command_queue::{CommandQueue, create_command_queue};
use opencl3::context::{Context, context::retain_context};
use opencl3::device::Device;
use opencl3::memory::{
    Buffer, CL_MEM_OBJECT_BUFFER, CL_MEM_READ_WRITE, ClMem, create_buffer, retain_mem_object,
};
use opencl3::types::cl_mem;

use super::driver::{find, identify};
use super::place::Place;
use super::queue::queue_of;
use super::{Counted, OpenClDevice, failure};
use crate::align::Alignment;
use crate::device::{DeviceId, Stream};
use crate::error::{Result, Size, error};
use crate::sync::{Mutex, Rank};

const DEFAULT_CAPACITY: usize = 256 << 20;

/// Devices opened by the same index share a context, so that one kernel can use them all.
static CONTEXTS: Mutex<Vec<(DeviceId, Weak<Counted<Context>>)>> =
    Mutex::new(Rank::Contexts, Vec::new());

/// Options for an [`OpenClDevice`]. Of `index` and `queue`, the last one given counts.
///
/// ```no_run
/// use device_arena::OpenClDevice;
///
/// let weights = OpenClDevice::builder().index(1).capacity(2 << 30).build()?;
/// let scratch = OpenClDevice::builder().queue(weights.queue()).build()?;
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenClBuilder {
    index: usize,
    stream: Option<Result<Stream>>,
    capacity: Option<usize>,
    alignment: Alignment,
}

impl OpenClDevice {
    /// The device with this index, counted over all platforms, with the default options.
    ///
    /// # Errors
    /// As [`OpenClBuilder::build`].
    pub fn new(index: usize) -> Result<Self> {
        Self::builder().index(index).build()
    }

    /// Starts with the default options.
    pub fn builder() -> OpenClBuilder {
        OpenClBuilder::default()
    }
}

impl OpenClBuilder {
    /// Uses the device with this index, counted over all platforms, and a new queue. Devices
    /// opened by the same index share a context. The default is device 0.
    pub fn index(mut self, index: usize) -> Self {
        (self.index, self.stream) = (index, None);
        self
    }

    /// Uses the application's in-order queue, with its context and device.
    pub fn queue(mut self, queue: &CommandQueue) -> Self {
        self.stream = Some(Stream::from_opencl(queue));
        self
    }

    /// The size of the buffer. The default is 256 MiB, or the device's largest buffer if that is
    /// less. A wrapped buffer has its own size.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// The least alignment of every block's offset. The default is 256. It is raised to what the
    /// device asks of a sub-buffer.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = alignment;
        self
    }

    /// Opens the device, and makes its buffer. Some drivers take the memory only at its first use.
    ///
    /// # Errors
    /// `Unavailable` without a library, a driver or that device. `OutOfMemory` beyond the device's
    /// largest buffer or its memory. `InvalidInput` as [`Stream::from_opencl`]. `System`.
    pub fn build(self) -> Result<OpenClDevice> {
        let capacity = self.capacity;
        let (place, device) = self.open()?;
        let id = place.id;
        let largest = device.max_mem_alloc_size().map_err(failure(id, "clGetDeviceInfo"))? as usize;
        let len = capacity.unwrap_or(DEFAULT_CAPACITY.min(largest));
        if len > largest {
            let (len, largest) = (Size(len), Size(largest));
            return Err(error!(
                OutOfMemory,
                "{id}: cannot have a capacity of {len}: the device's largest buffer is {largest}"
            ));
        }
        // SAFETY: the context is alive, and there is no host pointer. No buffer can be empty.
        let buffer = unsafe {
            create_buffer(place.context.get(), CL_MEM_READ_WRITE, len.max(1), ptr::null_mut())
        }
        .map_err(failure(id, format_args!("making a buffer of {}", Size(len))))?;
        Ok(OpenClDevice::assemble(place, Counted::new(Buffer::new(buffer)), 0..len))
    }

    /// A device over `buffer`, which may be a sub-buffer, and which it releases when dropped.
    /// Give a [`queue`](Self::queue) of the buffer's context first.
    ///
    /// # Errors
    /// `InvalidInput` if the buffer is of another context; otherwise as [`build`](Self::build).
    pub fn wrap_buffer(self, buffer: Buffer<u8>) -> Result<OpenClDevice> {
        let buffer = Counted::new(buffer);
        // SAFETY: the buffer is alive, and its owner gave it up.
        unsafe { self.wrap_raw(buffer.get()) }
    }

    /// As [`wrap_buffer`](Self::wrap_buffer), but the device takes a reference of its own, and the
    /// caller's is left as it is.
    ///
    /// # Errors
    /// As [`wrap_buffer`](Self::wrap_buffer), and `InvalidInput` for null or an image.
    ///
    /// # Safety
    /// `buffer` is null or a live memory object, and nothing else uses its bytes until the device
    /// is dropped.
    pub unsafe fn wrap_raw(self, buffer: cl_mem) -> Result<OpenClDevice> {
        if buffer.is_null() {
            return Err(error!(InvalidInput, "opencl: cannot wrap a null buffer"));
        }
        let (place, _) = self.open()?;
        let id = place.id;
        let share = |buffer| {
            // SAFETY: the caller vouches for the buffer, which keeps its parent alive.
            unsafe { retain_mem_object(buffer) }.map_err(failure(id, "clRetainMemObject"))?;
            Result::<_>::Ok(Counted::new(Buffer::<u8>::new(buffer)))
        };
        let buffer = share(buffer)?;
        let describe = || {
            let fits = buffer.mem_type()? == CL_MEM_OBJECT_BUFFER
                && buffer.context()? == place.context.get();
            opencl3::Result::Ok((
                fits,
                buffer.associated_memobject()?,
                buffer.offset()?,
                buffer.size()?,
            ))
        };
        let (fits, parent, offset, len) = describe().map_err(failure(id, "clGetMemObjectInfo"))?;
        if !fits {
            return Err(error!(
                InvalidInput,
                "{id}: that is not a buffer of the device's context; give the builder a queue of its own"
            ));
        }
        // A sub-buffer can have no sub-buffers, so its blocks are cut from its parent.
        let whole = if parent.is_null() { buffer } else { share(parent)? };
        Ok(OpenClDevice::assemble(place, whole, offset..offset + len))
    }

    fn open(self) -> Result<(Place, Device)> {
        let (id, device, context, stream) = match self.stream {
            Some(stream) => {
                let stream = stream?;
                let (device, context) = behind(queue_of(&stream)?)?;
                (identify(device)?, device, Arc::new(context), stream)
            }
            None => {
                let (id, device) = find(self.index)?;
                let context = shared_context(id, device)?;
                let stream = new_stream(id, device, &context)?;
                (id, device, context, stream)
            }
        };
        let bits = device.mem_base_addr_align().map_err(failure(id, "clGetDeviceInfo"))?;
        let least = Alignment::new((bits as usize).div_ceil(8).next_power_of_two())?;
        let alignment = self.alignment.max(least);
        Ok((Place { id, alignment, sub_buffer_alignment: least, stream, context }, device))
    }
}

fn behind(queue: &CommandQueue) -> Result<(Device, Counted<Context>)> {
    let device = queue.device().map_err(failure("opencl", "clGetCommandQueueInfo"))?;
    let context = queue.context().map_err(failure("opencl", "clGetCommandQueueInfo"))?;
    // SAFETY: the queue keeps its context alive.
    unsafe { retain_context(context) }.map_err(failure("opencl", "clRetainContext"))?;
    Ok((Device::new(device), Counted::new(Context::new(context, &[device]))))
}

fn shared_context(id: DeviceId, device: Device) -> Result<Arc<Counted<Context>>> {
    let mut contexts = CONTEXTS.lock();
    let mut known = contexts.iter().filter(|(owner, _)| *owner == id);
    if let Some(context) = known.find_map(|(_, context)| context.upgrade()) {
        return Ok(context);
    }
    let context = Context::from_device(&device).map_err(failure(id, "clCreateContext"))?;
    let context = Arc::new(Counted::new(context));
    contexts.retain(|(owner, _)| *owner != id);
    contexts.push((id, Arc::downgrade(&context)));
    Ok(context)
}

fn new_stream(id: DeviceId, device: Device, context: &Context) -> Result<Stream> {
    let dimensions = device.max_work_item_dimensions().map_err(failure(id, "clGetDeviceInfo"))?;
    // SAFETY: the device is of the context.
    let queue = unsafe { create_command_queue(context.get(), device.id(), 0) }
        .map_err(failure(id, "clCreateCommandQueue"))?;
    Stream::from_opencl(&Counted::new(CommandQueue::new(queue, dimensions)))
}
