//! Opening a GPU, or wrapping memory on one.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};
use parking_lot::Mutex;

use super::CudaDevice;
use super::context::Context;
use super::device::Storage;
use super::driver::{call, directly, failure, total_memory};
use super::physical::{Physical, Sharing};
use super::stream::is_per_thread;
use crate::align::Alignment;
use crate::device::addresses::claim_share;
use crate::device::mapping::Mapping;
use crate::device::mapping::while_doing;
use crate::device::{DeviceId, DeviceKind, Stream};
use crate::error::{Result, Size, error};

/// A pool steps over free ranges that are too short, so it needs more addresses than memory.
const ADDRESSES_PER_BYTE: usize = 8;
const FIXED_CAPACITY: usize = 1 << 30;

/// Options for a [`CudaDevice`]. Of `index`, `context` and `stream`, the last one given counts.
///
/// ```no_run
/// use cudarc::driver::CudaContext;
/// use device_arena::CudaDevice;
///
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let device = CudaDevice::builder().stream(&stream).capacity(4 << 30).build()?;
/// assert_eq!(device.context(), stream.context());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CudaBuilder {
    place: Option<Place>,
    capacity: Option<usize>,
    alignment: Alignment,
    sharing: Sharing,
}

#[derive(Clone, Debug)]
enum Place {
    Index(usize),
    Context(Context),
    Stream(Context, Result<Stream>),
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
}

impl CudaBuilder {
    /// Uses the primary context of this GPU, and a new stream. The default is GPU 0.
    pub fn index(mut self, index: usize) -> Self {
        self.place = Some(Place::Index(index));
        self
    }

    /// Uses the application's context, and a new stream in it.
    pub fn context(mut self, context: &Arc<CudaContext>) -> Self {
        self.place = Some(Place::Context(Context::share(context)));
        self
    }

    /// Uses the application's stream, and its context.
    pub fn stream(mut self, stream: &Arc<CudaStream>) -> Self {
        let own = if is_per_thread(stream) {
            Err(error!(
                InvalidInput,
                "the per-thread default stream is another stream on each thread, and so cannot be \
                 a device's own; give it to a request or to `use_on`"
            ))
        } else {
            Stream::from_cuda(stream)
        };
        self.place = Some(Place::Stream(Context::share(stream.context()), own));
        self
    }

    /// The addresses to claim, rounded up to a page. The default is eight times the GPU's memory,
    /// or half of what is left where addresses are short.
    ///
    /// Without virtual memory management this much is allocated at once, and the default is 1 GiB
    /// or a quarter of the GPU's memory, whichever is less. Wrapped memory has its own size.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// The least alignment of every block. The default is 256.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = alignment;
        self
    }

    /// Lets kernels and copies on these GPUs read and write the memory, at the same addresses.
    /// The device's own index may be among them. Each one's primary context is opened.
    /// [`Device::allow_peer`](crate::device::Device::allow_peer) adds one later.
    ///
    /// Returning pages, `synchronize` and dropping wait for those contexts too. Reuse of a block
    /// does not: make its stream wait for a peer's work before the block is freed.
    pub fn peers(mut self, indexes: impl IntoIterator<Item = usize>) -> Self {
        self.sharing.peers = indexes.into_iter().collect();
        self.sharing.peers.sort_unstable();
        self.sharing.peers.dedup();
        self
    }

    /// Makes memory that `cuMemExportToShareableHandle` can turn into file descriptors, as NCCL's
    /// registered buffers and other processes need. Off by default.
    pub fn exportable(mut self, exportable: bool) -> Self {
        self.sharing.exportable = exportable;
        self
    }

    /// Makes memory that a network card can reach through GPUDirect RDMA. Off by default.
    pub fn rdma(mut self, rdma: bool) -> Self {
        self.sharing.rdma = rdma;
        self
    }

    /// Makes memory [`exportable`](Self::exportable) and fit for [`rdma`](Self::rdma) as far as the
    /// GPU can, as PyTorch's expandable segments do. Unlike with those two, a pool's free pages still
    /// move, so a block may be shared only while it is live. Off by default.
    pub fn shareable_where_supported(mut self, shareable: bool) -> Self {
        self.sharing.where_supported = shareable;
        self
    }

    /// Opens the device.
    ///
    /// # Errors
    /// `Unavailable` without a driver or that GPU, if the GPU cannot share its memory as was asked,
    /// and in a forked child. `OutOfMemory` or
    /// `Overflow` if the capacity cannot be had. `InvalidInput` for the per-thread default stream.
    /// `Capturing` or `System`.
    pub fn build(mut self) -> Result<CudaDevice> {
        let Self { capacity, alignment, .. } = self;
        let sharing = std::mem::take(&mut self.sharing);
        let place = self.open()?;
        let context = place.0.clone();
        let entered = context.enter_relaxed()?;
        let total = total_memory(context.id, context.cudarc().cu_device())?;
        let Some(physical) = Physical::new(&context, &sharing, &entered)? else {
            let len = capacity.unwrap_or(FIXED_CAPACITY.min(total / 4));
            return allocate(place, len, alignment);
        };
        let page = physical.page_size(&entered)?;
        let claim = |len| Mapping::new(physical.clone(), len, page, alignment, &entered);
        let default = page.round_down(total.saturating_mul(ADDRESSES_PER_BYTE));
        let mapping = match capacity {
            Some(len) => claim(len)?,
            None => claim_share(default, 2, page, claim)?,
        };
        let range = (mapping.address, mapping.len);
        Ok(CudaDevice::assemble(place, range, alignment, Storage::Mapped(Box::new(mapping))))
    }

    /// A device over cudarc's allocation, which it frees when dropped. It starts at the first
    /// aligned address, and its stream waits for the work queued on `slice`.
    ///
    /// Unless an index, context or stream was given, it takes the stream of `slice`.
    ///
    /// # Errors
    /// `InvalidInput` if `slice` is of another context, or sharing was asked for; otherwise as
    /// [`build`](Self::build).
    pub fn wrap_slice(mut self, slice: CudaSlice<u8>) -> Result<CudaDevice> {
        // On an error the slice is dropped first, and cudarc frees it in the current context.
        let home = Context::share(slice.context());
        let _entered = home.enter()?;
        let mut slice = slice;
        if self.place.is_none() {
            self = self.stream(slice.stream());
        }
        let (alignment, place) = (self.alignment, self.open()?);
        let stream = &place.1;
        let earlier = Stream::from_cuda(slice.stream())?;
        Stream::check(Some(stream), &earlier)?;
        let own = slice.stream().clone();
        // This orders the slice's stream after its use on any other.
        let address = slice.device_ptr_mut(&own).0;
        if *stream != earlier {
            stream.raw().wait_for(&earlier)?;
        }
        Ok(CudaDevice::assemble(place, (address, slice.len()), alignment, fixed(slice)))
    }

    /// A device over `len` bytes at `address`, which it never frees. It starts at the first
    /// aligned address.
    ///
    /// # Errors
    /// `InvalidInput` if no allocation can lie there, or sharing was asked for; otherwise as
    /// [`build`](Self::build).
    ///
    /// # Safety
    /// The bytes are GPU memory of the device's context. They stay allocated, and nothing else
    /// uses them, until the device is dropped and its queued work is done. Dropping waits for that
    /// work, except during graph capture.
    pub unsafe fn wrap_raw(self, address: u64, len: usize) -> Result<CudaDevice> {
        // SAFETY: the caller's promise.
        unsafe { self.wrap_raw_with_deleter(address, len, || ()) }
    }

    /// As [`wrap_raw`](Self::wrap_raw), and calls `deleter` exactly once: on an error, or with the
    /// context current once the device is dropped and its work is done.
    ///
    /// # Errors
    /// As [`wrap_raw`](Self::wrap_raw).
    ///
    /// # Safety
    /// As [`wrap_raw`](Self::wrap_raw).
    pub unsafe fn wrap_raw_with_deleter(
        self,
        address: u64,
        len: usize,
        deleter: impl FnOnce() + Send + 'static,
    ) -> Result<CudaDevice> {
        let (alignment, deleter) = (self.alignment, scopeguard::guard(deleter, |call| call()));
        let end = (address as usize).checked_add(len).and_then(|end| alignment.round_up(end));
        if address == 0 || end.is_none_or(|end| end > isize::MAX as usize) {
            return Err(error!(InvalidInput, "{len} bytes at {address:#x} are not GPU memory"));
        }
        Ok(CudaDevice::assemble(self.open()?, (address, len), alignment, fixed(deleter)))
    }

    fn open(self) -> Result<(Context, Stream)> {
        if self.sharing.is_required() {
            return Err(error!(
                InvalidInput,
                "`peers`, `exportable` and `rdma` cannot change memory that is already allocated"
            ));
        }
        match self.place.unwrap_or(Place::Index(0)) {
            Place::Stream(context, stream) => Ok((context, stream?)),
            Place::Context(context) => {
                let cudarc = context.cudarc();
                // cudarc waits for the whole context before it makes the first stream.
                if cudarc.is_event_tracking() && !cudarc.is_in_multi_stream_mode() {
                    context.refuse_captures(&context.enter()?)?;
                }
                new_stream(&context).map(|stream| (context, stream))
            }
            Place::Index(index) => {
                let context = Context::open(DeviceId::new(DeviceKind::Cuda, index))?;
                // SAFETY: this `CudaContext` has no slices yet, so none goes untracked. Without
                // tracking, cudarc does not wait for the context, which would ruin any capture.
                unsafe { context.cudarc().disable_event_tracking() };
                let stream = new_stream(&context)?;
                // SAFETY: it still has no slices.
                unsafe { context.cudarc().enable_event_tracking() };
                Ok((context, stream))
            }
        }
    }
}

fn new_stream(context: &Context) -> Result<Stream> {
    let _entered = context.enter()?;
    let stream = context.cudarc().new_stream();
    Stream::from_cuda(&stream.map_err(|cause| failure(context.id, "making a stream", cause.0))?)
}

fn fixed(owner: impl Send + 'static) -> Storage {
    Storage::Fixed { _owner: Mutex::new(Box::new(owner)) }
}

/// One allocation, with room to align its start. The context is current.
fn allocate(place: (Context, Stream), len: usize, alignment: Alignment) -> Result<CudaDevice> {
    let (id, mut address) = (place.0.id, 0);
    // The driver aligns to 256 bytes, and refuses to allocate none.
    let padded = len.max(1).saturating_add(alignment.get().saturating_sub(256));
    // SAFETY: the driver writes one address.
    directly(|| unsafe { call!(id, cuMemAlloc_v2(&mut address, padded)) }).map_err(|cause| {
        while_doing(id, format_args!("allocate a fixed capacity of {}", Size(len)), &cause)
    })?;
    let free = scopeguard::guard(address, move |address| {
        // SAFETY: the allocation is ours, and its context is current and idle.
        if let Err(error) = unsafe { call!(id, cuMemFree_v2(address)) } {
            tracing::warn!(%error, "cannot return a dropped device's memory");
        }
    });
    let len = padded.min(alignment.padding(address as usize).saturating_add(len));
    Ok(CudaDevice::assemble(place, (address, len), alignment, fixed(free)))
}
