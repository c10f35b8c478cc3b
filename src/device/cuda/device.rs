//! The memory of one GPU, as a `Device`.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;

use super::context::Context;
use super::driver::{call, while_doing};
use super::mapping::Mapping;
use super::{CudaBuilder, Queue};
use crate::align::Alignment;
use crate::device::pages::check_capacity;
use crate::device::{Data, Device, DeviceId, Stream};
use crate::error::{Result, Size, error};

/// Memory on an NVIDIA GPU: one range of addresses, whose pages are taken and returned one by one.
///
/// Where the GPU has no virtual memory management, and over wrapped memory, the device is one
/// fixed allocation: its size is its capacity, and it has no [`page_size`](Device::page_size).
///
/// It works on any thread, and leaves that thread's current context as it was. Returning pages and
/// dropping wait for the whole context. A graph must not be replayed once its memory was trimmed
/// or dropped.
///
/// ```no_run
/// use device_arena::{Arena, CudaDevice};
///
/// let arena = Arena::new(CudaDevice::new(0)?);
/// let mut x = arena.empty::<f32>(&[3])?;
/// x.copy_from_host(&[1.0, 2.0, 3.0])?;
/// assert_eq!(x.to_vec()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct CudaDevice {
    address: u64,
    capacity: usize,
    alignment: Alignment,
    memory: ManuallyDrop<Memory>,
    stream: Stream,
    context: Context,
}

pub(super) enum Memory {
    Mapped {
        mapping: Mapping,
        /// All the memory that the GPU has.
        total: usize,
    },
    /// Dropping the owner frees the memory. The mutex only makes it shareable.
    Fixed { _owner: Mutex<Box<dyn Send>> },
}

impl CudaDevice {
    /// GPU `index`, in its primary context and with the default options.
    ///
    /// # Errors
    /// As [`CudaBuilder::build`].
    pub fn new(index: usize) -> Result<Self> {
        Self::builder().index(index).build()
    }

    /// Starts with the default options.
    pub fn builder() -> CudaBuilder {
        CudaBuilder::default()
    }

    /// The context, for loading kernels and making streams.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.context.cudarc()
    }

    /// The device's own [`stream`](Device::stream), as cudarc's type.
    pub fn cuda_stream(&self) -> &Arc<CudaStream> {
        self.own().cudarc()
    }

    /// `memory` is the `len` bytes at `address`, in the context of `stream`, a CUDA stream.
    pub(super) fn assemble(
        (context, stream): (Context, Stream),
        (address, len): (u64, usize),
        alignment: Alignment,
        memory: Memory,
    ) -> Self {
        let skip = alignment.padding(address as usize);
        let (address, capacity) = (address + skip as u64, len.saturating_sub(skip));
        Self { address, capacity, alignment, memory: ManuallyDrop::new(memory), stream, context }
    }

    fn own(&self) -> &Queue {
        self.stream.downcast_ref().expect("the builder takes only CUDA streams")
    }

    fn queue<'a>(&'a self, stream: Option<&'a Stream>) -> Result<&'a Queue> {
        Queue::of(stream.unwrap_or(&self.stream))
    }

    fn mapping(&self) -> Option<&Mapping> {
        match &*self.memory {
            Memory::Mapped { mapping, .. } => Some(mapping),
            Memory::Fixed { .. } => None,
        }
    }

    fn at(&self, offset: usize) -> u64 {
        self.address + offset as u64
    }
}

// SAFETY: the device has the range to itself, and the range never moves. A page is unmapped only
// by `release` or on drop, each after the whole context has finished its work.
unsafe impl Device for CudaDevice {
    fn id(&self) -> DeviceId {
        self.context.id
    }

    fn data(&self) -> Data {
        Data::Device(self.address)
    }

    fn size(&self) -> usize {
        self.mapping().map_or(self.capacity, |mapping| mapping.held.lock().prefix())
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn alignment(&self) -> Alignment {
        self.alignment
    }

    fn page_size(&self) -> Option<Alignment> {
        self.mapping().map(|mapping| mapping.page)
    }

    fn stream(&self) -> Option<&Stream> {
        Some(&self.stream)
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        let id = self.id();
        check_capacity(id, range.end, self.capacity)?;
        let Memory::Mapped { mapping, total } = &*self.memory else { return Ok(()) };
        let mut held = mapping.held.lock();
        let missing = held.missing(&mapping.page.outward(range));
        let more: usize = missing.iter().map(Range::len).sum();
        if more == 0 {
            return Ok(());
        }
        let action = format!("add {} to the {} held", Size(more), Size(held.bytes()));
        // Finding this out page by page would starve the GPU's other users meanwhile.
        if held.bytes() + more > *total {
            return Err(error!(OutOfMemory, "{id}: cannot {action}: the GPU has {}", Size(*total)));
        }
        let entered = self.own().enter_uncaptured("grow")?;
        mapping.map(&missing, &entered).map_err(|cause| while_doing(id, action, &cause))?;
        missing.into_iter().for_each(|range| held.insert(range));
        Ok(())
    }

    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        let Some(mapping) = self.mapping() else { return Ok(()) };
        let range = mapping.page.inward(range);
        if range.is_empty() || mapping.held.lock().count(range.clone()) == 0 {
            return Ok(());
        }
        let entered = self.context.enter_relaxed()?;
        self.context.wait(&entered)?;
        let mut held = mapping.held.lock();
        let parts: Vec<_> = held.present(range).collect();
        for page in parts.into_iter().flat_map(|part| mapping.pages(part)) {
            // SAFETY: the page is held, earlier work has finished, and the caller queues no more.
            unsafe { mapping.unmap(page)? };
            held.remove(page..page + mapping.page.get());
        }
        Ok(())
    }

    unsafe fn read(&self, offset: usize, target: &mut [u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller vouches for the range, and `finish` outlasts the copy.
        self.queue(stream)?.finish(|queue| unsafe { queue.download(target, self.at(offset)) })
    }

    unsafe fn write(&self, offset: usize, source: &[u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller vouches for the range, and `finish` outlasts the copy.
        self.queue(stream)?.finish(|queue| unsafe { queue.upload(self.at(offset), source) })
    }

    unsafe fn write_zeros(&self, offset: usize, len: usize, stream: Option<&Stream>) -> Result<()> {
        let stream = self.queue(stream)?.cudarc().cu_stream();
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the range and the stream.
        unsafe { call!(self.id(), cuMemsetD8Async(self.at(offset), 0, len, stream)) }
    }

    unsafe fn write_from(
        &self,
        offset: usize,
        source: Data,
        len: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let Data::Device(source) = source else {
            return Err(error!(InvalidInput, "{}: {source:?} is not GPU memory", self.id()));
        };
        let stream = self.queue(stream)?.cudarc().cu_stream();
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for both ranges and the stream.
        unsafe { call!(self.id(), cuMemcpyDtoDAsync_v2(self.at(offset), source, len, stream)) }
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        self.context.retire(Box::new(unsafe { ManuallyDrop::take(&mut self.memory) }));
    }
}

impl fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self as &dyn Device).fmt(f)
    }
}
