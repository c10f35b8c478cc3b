//! The memory of one GPU, as a `Device`.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;

use super::Queue;
use super::context::Context;
use super::driver::{call, total_memory};
use super::physical::Physical;
use super::strided::Copier;
use crate::align::Alignment;
use crate::device::mapping::{Mapping, Units};
use crate::device::pages::{check_capacity, check_confinement};
use crate::device::strided::StridedCopy;
use crate::device::{Data, Device, DeviceId, Stream};
use crate::error::{Result, error};

/// Memory on an NVIDIA GPU: one range of addresses, whose pages are taken and returned one by one.
///
/// [`reserve`](Device::reserve) takes large growth in [bundles](Device::first_bundle) of
/// 64 MiB, which is much quicker. [`trim`](Device::trim) still returns every page after the
/// bytes to keep.
///
/// Where the GPU has no virtual memory management, and over wrapped memory, the device is one
/// fixed allocation: its size is its capacity, and it has no [`page_size`](Device::page_size).
///
/// It works on any thread, and leaves that thread's current context as it was. It can grow while a
/// graph is being captured. Returning pages and dropping wait for the whole context. A graph must
/// not be replayed once its memory was trimmed or dropped.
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
    memory: ManuallyDrop<Storage>,
    /// The end that `Device::confine` set.
    confined_to: AtomicUsize,
    copier: Copier,
    stream: Stream,
    context: Context,
}

pub(super) enum Storage {
    Mapped(Box<Mapping<Physical>>),
    /// Dropping the owner frees the memory. The mutex only makes it shareable.
    Fixed {
        _owner: Mutex<Box<dyn Send>>,
    },
}

impl CudaDevice {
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
        memory: Storage,
    ) -> Self {
        let skip = alignment.padding(address as usize);
        let (address, capacity) = (address + skip as u64, len.saturating_sub(skip));
        let (memory, confined_to) = (ManuallyDrop::new(memory), AtomicUsize::new(usize::MAX));
        let copier = Copier::default();
        Self { address, capacity, alignment, memory, confined_to, copier, stream, context }
    }

    fn own(&self) -> &Queue {
        self.stream.downcast_ref().expect("the builder takes only CUDA streams")
    }

    fn queue<'a>(&'a self, stream: Option<&'a Stream>) -> Result<&'a Queue> {
        Queue::of(stream.unwrap_or(&self.stream))
    }

    fn mapping(&self) -> Option<&Mapping<Physical>> {
        match &*self.memory {
            Storage::Mapped(mapping) => Some(mapping),
            Storage::Fixed { .. } => None,
        }
    }

    fn peers(&self) -> Vec<Context> {
        self.mapping().map_or(Vec::new(), |mapping| mapping.driver.peers())
    }

    fn at(&self, offset: usize) -> u64 {
        self.address + offset as u64
    }

    fn grow(&self, range: Range<usize>, units: Units) -> Result<()> {
        check_capacity(self.id(), range.end, self.capacity)?;
        let Some(mapping) = self.mapping() else { return Ok(()) };
        check_confinement(self.id(), range.end, self.confined_to.load(Relaxed))?;
        mapping.commit(range, units)
    }
}

// SAFETY: the device has the range to itself, and the range never moves. A page is unmapped only
// by `release`, `trim` or on drop, each after the whole context has finished its work. An address
// that a page has moved from is unmapped then too, or when the mover allows it to be used again.
unsafe impl Device for CudaDevice {
    fn id(&self) -> DeviceId {
        self.context.id
    }

    fn data(&self) -> Data {
        Data::Device(self.address)
    }

    fn size(&self) -> usize {
        self.mapping().map_or(self.capacity, Mapping::prefix)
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
        self.peers().iter().try_for_each(Context::synchronize)?;
        self.context.synchronize()
    }

    fn reserve(&mut self, size: usize) -> Result<()> {
        self.grow(0..size, Units::Bundles)
    }

    fn trim(&mut self, keep: usize) -> Result<()> {
        let Some(mapping) = self.mapping() else { return Ok(()) };
        let rest = mapping.page.inward(keep.min(self.capacity)..self.capacity);
        // SAFETY: `&mut self` means that no block exists.
        unsafe {
            mapping.release(rest.clone())?;
            mapping.cut_bundle_at(rest.start, self)
        }
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.grow(range, Units::Pages)
    }

    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.mapping().map_or(Ok(()), |mapping| unsafe { mapping.release(range) })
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
        let queue = self.queue(stream)?;
        let (_entered, stream) = (queue.enter_to_queue()?, queue.cudarc().cu_stream());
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
        let queue = self.queue(stream)?;
        let (_entered, stream) = (queue.enter_to_queue()?, queue.cudarc().cu_stream());
        // SAFETY: the caller vouches for both ranges and the stream.
        unsafe { call!(self.id(), cuMemcpyDtoDAsync_v2(self.at(offset), source, len, stream)) }
    }

    unsafe fn move_pages(&self, from: &[Range<usize>], to: &[Range<usize>]) -> Result<bool> {
        match self.mapping() {
            // SAFETY: the caller's promise.
            Some(mapping) if !mapping.driver.may_be_exported() => unsafe {
                mapping.move_pages(from, to)
            },
            _ => Ok(false),
        }
    }

    fn total_memory(&self) -> Option<usize> {
        self.mapping()?;
        total_memory(self.id(), self.context().cu_device()).ok()
    }

    fn allow_peer(&self, index: usize) -> Result<()> {
        let mapping = self.mapping().ok_or_else(|| {
            error!(Unavailable, "{}: only memory that the device maps can get a peer", self.id())
        })?;
        mapping.driver.add_peer(index)?;
        mapping.renew_access()
    }

    unsafe fn confine(&self, end: usize) {
        self.confined_to.store(end, Relaxed);
    }

    fn first_bundle(&self) -> Option<usize> {
        self.mapping()?.first_bundle()
    }

    unsafe fn read_many(
        &self,
        runs: &mut [(usize, &mut [u8])],
        stream: Option<&Stream>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and `finish_each` outlasts the copies.
        let copy = |queue: &Queue, (offset, target): &mut (usize, &mut [u8])| unsafe {
            queue.download(*target, self.at(*offset))
        };
        self.queue(stream)?.finish_each(runs, copy)
    }

    unsafe fn write_many(&self, runs: &[(usize, &[u8])], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and `finish_each` outlasts the copies.
        let copy = |queue: &Queue, &(offset, source): &(usize, &[u8])| unsafe {
            queue.upload(self.at(offset), source)
        };
        self.queue(stream)?.finish_each(runs, copy)
    }

    unsafe fn copy_strided(&self, copy: StridedCopy<'_>) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.copier.copy(copy) }
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let peers = self.peers();
        // SAFETY: the field is not used again.
        let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
        self.context.retire_after(peers, Box::new((memory, self.copier.take_kernel())));
    }
}

impl fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self as &dyn Device).fmt(f)
    }
}
