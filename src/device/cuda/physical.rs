//! A GPU's physical memory: what kind to ask for, and who may use it.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUmemAccess_flags, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationType, CUmemLocationType,
};

use super::context::{Context, Entered};
use super::driver::{call, directly};
use crate::align::Alignment;
use crate::device::mapping::VirtualMemory;
use crate::device::{DeviceId, DeviceKind};
use crate::error::{Result, Size, error};
use crate::sync::Mutex;

/// Who besides its own GPU is to reach a device's memory, as the builder was told.
#[derive(Clone, Debug, Default)]
pub(super) struct Sharing {
    pub peers: Vec<usize>,
    pub exportable: bool,
    pub rdma: bool,
    /// Whether to ask for those two where the GPU has them, though nobody has to use them.
    pub where_supported: bool,
}

impl Sharing {
    pub fn is_required(&self) -> bool {
        !self.peers.is_empty() || self.exportable || self.rdma
    }
}

/// Makes the allocations of one device.
#[derive(Clone, Debug)]
pub(super) struct Physical {
    context: Context,
    /// The primary contexts of the other GPUs that have access.
    peers: Arc<Mutex<Vec<Context>>>,
    exportable: bool,
    rdma: bool,
    may_be_exported: bool,
}

/// Memory without an address. Its context is current when it is dropped.
#[derive(Debug)]
pub(super) struct Allocation {
    id: DeviceId,
    handle: sys::CUmemGenericAllocationHandle,
}

impl Physical {
    /// `None` if the GPU cannot map memory into a reserved range.
    pub fn new(context: &Context, sharing: &Sharing, _: &Entered) -> Result<Option<Self>> {
        let require = |wanted: bool, attribute, what: &str| {
            if wanted && !has(context, attribute)? {
                return Err(error!(Unavailable, "{}: this GPU has no {what}", context.id));
            }
            Ok(())
        };
        let mapping = Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
        let files = Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
        let rdma = Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        let shares = sharing.is_required();
        require(shares, mapping, "virtual memory management, which sharing its memory needs")?;
        require(sharing.exportable, files, "way to export memory as a file descriptor")?;
        require(sharing.rdma, rdma, "GPUDirect RDMA for mapped memory")?;
        if !has(context, mapping)? {
            return Ok(None);
        }
        let physical = Self {
            context: context.clone(),
            peers: Arc::default(),
            exportable: sharing.exportable || (sharing.where_supported && has(context, files)?),
            rdma: sharing.rdma || (sharing.where_supported && has(context, rdma)?),
            may_be_exported: sharing.exportable || sharing.rdma,
        };
        sharing.peers.iter().try_for_each(|&index| physical.add_peer(index))?;
        Ok(Some(physical))
    }

    pub fn peers(&self) -> Vec<Context> {
        self.peers.lock().clone()
    }

    /// Gives GPU `index` access to whatever is mapped from now on.
    pub fn add_peer(&self, index: usize) -> Result<()> {
        if index != self.context.id.index() {
            let (peer, mut peers) = (open_peer(&self.context, index)?, self.peers.lock());
            if peers.iter().all(|known| known.id != peer.id) {
                peers.push(peer);
            }
        }
        Ok(())
    }

    /// Whether another process or a network card may know the memory by its handle or its address.
    pub fn may_be_exported(&self) -> bool {
        self.may_be_exported
    }

    /// The unit of every allocation and mapping.
    pub fn page_size(&self, _: &Entered) -> Result<Alignment> {
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let (id, mut bytes) = (self.context.id, 0);
        // SAFETY: the driver reads the properties, and writes one integer.
        unsafe { call!(id, cuMemGetAllocationGranularity(&mut bytes, &self.properties(), least))? };
        Alignment::new(bytes)
    }

    fn properties(&self) -> sys::CUmemAllocationProp {
        // SAFETY: zero is the default of every field, and a value of each enumeration.
        let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(&self.context);
        properties.allocFlags.gpuDirectRDMACapable = self.rdma.into();
        if self.exportable {
            properties.requestedHandleTypes =
                CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        properties
    }
}

// SAFETY: each method is the driver's call for it, and `wait` covers every GPU that has access.
unsafe impl VirtualMemory for Physical {
    type Entered = Entered;
    type Memory = Allocation;

    fn id(&self) -> DeviceId {
        self.context.id
    }

    fn enter(&self) -> Result<Entered> {
        self.context.enter_relaxed()
    }

    fn wait(&self) -> Result<Entered> {
        self.peers().iter().try_for_each(|peer| peer.wait(&peer.enter_relaxed()?))?;
        let entered = self.enter()?;
        self.context.wait(&entered).map(|()| entered)
    }

    fn claim(&self, len: usize, alignment: Alignment, _: &Entered) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the driver writes one address.
        unsafe { call!(self.id(), cuMemAddressReserve(&mut address, len, alignment.get(), 0, 0))? };
        Ok(address)
    }

    unsafe fn unclaim(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.id(), cuMemAddressFree(address, len)) }
    }

    fn check_free(&self, bytes: usize, _: &Entered) -> Result<()> {
        let (id, mut free, mut total) = (self.context.id, 0, 0);
        // SAFETY: the driver writes two integers.
        directly(|| unsafe { call!(id, cuMemGetInfo_v2(&mut free, &mut total)) })?;
        // An integrated GPU shares the system's memory, and can have more than is free: the system
        // drops its caches and swaps to make room.
        let integrated = || has(&self.context, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED);
        if bytes <= free || (bytes <= total && integrated()?) {
            return Ok(());
        }
        Err(error!(OutOfMemory, "{id}: the GPU has {} free of {}", Size(free), Size(total)))
    }

    fn allocate(&self, len: usize, _: &Entered) -> Result<Allocation> {
        let (id, mut handle) = (self.context.id, 0);
        // SAFETY: the driver reads the properties, and writes one handle.
        unsafe { call!(id, cuMemCreate(&mut handle, len, &self.properties(), 0))? };
        Ok(Allocation { id, handle })
    }

    unsafe fn map(&self, address: u64, len: usize, memory: &Allocation) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.id(), cuMemMap(address, len, 0, memory.handle, 0)) }
    }

    unsafe fn allow_access(&self, address: u64, len: usize) -> Result<()> {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access: Vec<_> = (self.peers.lock().iter().chain([&self.context]))
            .map(|gpu| sys::CUmemAccessDesc { location: location(gpu), flags })
            .collect();
        // SAFETY: the caller's promise, and the driver reads that many descriptors.
        unsafe { call!(self.id(), cuMemSetAccess(address, len, access.as_ptr(), access.len())) }
    }

    unsafe fn unmap(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.id(), cuMemUnmap(address, len)) }
    }
}

fn has(context: &Context, attribute: Attribute) -> Result<bool> {
    let (gpu, mut value) = (context.cudarc().cu_device(), 0);
    // SAFETY: the driver writes one integer.
    unsafe { call!(context.id, cuDeviceGetAttribute(&mut value, attribute, gpu))? };
    Ok(value != 0)
}

/// The primary context of GPU `index`, if that GPU can reach the memory of `owner`.
fn open_peer(owner: &Context, index: usize) -> Result<Context> {
    let peer = Context::open(DeviceId::new(DeviceKind::Cuda, index))?;
    let (from, to, mut reaches) = (peer.cudarc().cu_device(), owner.cudarc().cu_device(), 0);
    // SAFETY: the driver writes one integer.
    unsafe { call!(owner.id, cuDeviceCanAccessPeer(&mut reaches, from, to))? };
    if reaches == 0 {
        let (id, peer) = (owner.id, peer.id);
        return Err(error!(Unavailable, "{id}: {peer} has no path to this GPU's memory"));
    }
    Ok(peer)
}

fn location(context: &Context) -> sys::CUmemLocation {
    let kind = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
    // SAFETY: a location is its type and then its id. Only the id's name depends on the version
    // of CUDA, which moves it into a union in 13.2.
    unsafe { mem::transmute([kind, context.cudarc().cu_device()]) }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. The driver keeps the memory for any mapping that is left.
        if let Err(error) = unsafe { call!(self.id, cuMemRelease(self.handle)) } {
            tracing::warn!(%error, "cannot return GPU memory");
        }
    }
}
