//! Host memory that a GPU can copy while the host goes on.

use std::ptr::{self, NonNull};

use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;

use super::context::Context;
use super::driver::call;
use crate::align::Alignment;
use crate::device::mapping::while_doing;
use crate::device::{Data, Device, DeviceId, DeviceKind};
use crate::error::{Result, Size, error};

/// Page-locked host memory, for the asynchronous copies of [`Staging`](crate::interop::Staging).
///
/// It is one fixed allocation, because the driver cannot copy across two. Any context can use it.
///
/// ```no_run
/// use device_arena::{Arena, PinnedDevice};
///
/// // SAFETY: no slice of it goes to cudarc.
/// let arena = Arena::new(unsafe { PinnedDevice::new(0, 16 << 20)? });
/// arena.zeros::<f32>(&[1024])?.as_mut_slice()?[0] = 1.0;
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct PinnedDevice {
    data: Data,
    capacity: usize,
    allocation: Option<Allocation>,
    context: Context,
}

/// Whoever drops it has its context current and idle.
#[derive(Debug)]
struct Allocation(DeviceId, Data);

impl PinnedDevice {
    /// `capacity` bytes of zeros, allocated through the primary context of GPU `index`.
    ///
    /// # Errors
    /// `Unavailable` without a driver or that GPU, and in a forked child. `OutOfMemory` if the
    /// system will not lock that much. `System` if the driver fails.
    ///
    /// # Safety
    /// No host slice of this memory is given to cudarc's own copies, such as `memcpy_dtoh`. They
    /// take every slice to be pageable, and would end its borrow while the copy is still running.
    pub unsafe fn new(index: usize, capacity: usize) -> Result<Self> {
        Self::in_context(Context::open(DeviceId::new(DeviceKind::Pinned, index))?, capacity)
    }

    pub(super) fn in_context(context: Context, capacity: usize) -> Result<Self> {
        let (id, entered) = (context.id, context.enter_relaxed()?);
        let (len, mut start) = (capacity.saturating_add(Alignment::DEFAULT.get()), ptr::null_mut());
        // SAFETY: the context is current, and the driver writes one pointer.
        unsafe { call!(id, cuMemHostAlloc(&mut start, len, CU_MEMHOSTALLOC_PORTABLE)) }
            .map_err(|cause| while_doing(id, format_args!("lock {}", Size(capacity)), &cause))?;
        drop(entered);
        let start = NonNull::new(start.cast::<u8>())
            .ok_or_else(|| error!(System, "{id}: cuMemHostAlloc gave a null pointer"))?;
        // SAFETY: the allocation is `len` bytes that nothing uses yet.
        unsafe { start.write_bytes(0, len) };
        let start = Data::Host(start);
        let data = start.offset_by(Alignment::DEFAULT.padding(start.position()));
        Ok(Self { data, capacity, allocation: Some(Allocation(id, start)), context })
    }

    /// All the bytes, for a user inside this crate that queues no work beyond the borrow.
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        let start = self.data.host().expect("pinned memory is the host's");
        // SAFETY: the bytes are initialised, and `&mut self` means that no block exists.
        unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.capacity) }
    }
}

// SAFETY: the device owns the allocation, which was filled with zeros and is one alignment longer
// than the capacity.
unsafe impl Device for PinnedDevice {
    fn id(&self) -> DeviceId {
        self.context.id
    }

    fn data(&self) -> Data {
        self.data
    }

    fn size(&self) -> usize {
        self.capacity
    }

    fn capacity(&self) -> usize {
        self.capacity
    }
}

impl Drop for PinnedDevice {
    fn drop(&mut self) {
        // A kernel can be given this memory too.
        self.context.retire(Box::new(self.allocation.take()));
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self(id, Data::Host(start)) = *self else { return };
        // SAFETY: the allocation is ours, and its context is current and idle.
        if let Err(error) = unsafe { call!(id, cuMemFreeHost(start.as_ptr().cast())) } {
            tracing::warn!(%error, "cannot return a dropped device's memory");
        }
    }
}
