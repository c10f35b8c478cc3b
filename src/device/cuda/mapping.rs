//! A range of GPU addresses, and the memory mapped into it.

use std::ffi::c_int;
use std::mem;
use std::ops::Range;

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUmemAccess_flags, CUmemAllocationGranularity_flags,
    CUmemAllocationType, CUmemLocationType,
};
use parking_lot::Mutex;

use super::context::{Context, Entered};
use super::driver::{call, while_doing};
use crate::align::Alignment;
use crate::device::pages::Held;
use crate::error::{Result, Size, error};

/// Every page is an allocation of its own, because the driver unmaps only whole allocations.
/// Whoever drops a mapping has its context current and idle.
#[derive(Debug)]
pub(super) struct Mapping {
    pub address: u64,
    pub len: usize,
    pub page: Alignment,
    pub held: Mutex<Held>,
    context: Context,
}

/// The size of a page, or `None` if the GPU cannot map memory into a reserved range.
pub(super) fn page_size(context: &Context, _: &Entered) -> Result<Option<Alignment>> {
    let (id, gpu) = (context.id, context.cudarc().cu_device());
    let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let (mut supported, mut bytes) = (0, 0);
    // SAFETY: the driver writes one integer.
    unsafe { call!(id, cuDeviceGetAttribute(&mut supported, attribute, gpu))? };
    if supported == 0 {
        return Ok(None);
    }
    // SAFETY: the driver reads the properties, and writes one integer.
    unsafe { call!(id, cuMemGetAllocationGranularity(&mut bytes, &properties(context), least))? };
    Ok(Alignment::new(bytes).ok())
}

fn location(context: &Context) -> sys::CUmemLocation {
    let kind = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
    // SAFETY: a location is its type and then its id. Only the id's name depends on the version
    // of CUDA, which moves it into a union in 13.2.
    unsafe { mem::transmute([kind, context.cudarc().cu_device()]) }
}

fn properties(context: &Context) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(context),
        // SAFETY: zero is the default of every field, and a value of each enumeration.
        ..unsafe { mem::zeroed() }
    }
}

impl Mapping {
    /// Claims `len` bytes of addresses, rounded up to at least one page.
    pub fn new(
        context: &Context,
        len: usize,
        page: Alignment,
        alignment: Alignment,
        _: &Entered,
    ) -> Result<Self> {
        let id = context.id;
        let len = (page.round_up(len.max(1)))
            .ok_or_else(|| error!(Overflow, "{id}: capacity {len} overflows"))?;
        let mut address = 0;
        // SAFETY: the driver writes one address.
        unsafe {
            call!(id, cuMemAddressReserve(&mut address, len, alignment.max(page).get(), 0, 0))
        }
        .map_err(|cause| {
            let cause = while_doing(id, format_args!("claim {} of addresses", Size(len)), &cause);
            error!(OutOfMemory, "{cause}; ask for a smaller capacity")
        })?;
        Ok(Self { address, len, page, held: Mutex::default(), context: context.clone() })
    }

    /// Backs all of `ranges`, which are whole pages that are not held, or none.
    pub fn map(&self, ranges: &[Range<usize>], _: &Entered) -> Result<()> {
        let mut mapped = Vec::new();
        let result = ranges.iter().try_for_each(|range| {
            self.pages(range.clone()).try_for_each(|page| self.map_page(page, &mut mapped))?;
            self.allow_access(range)
        });
        if result.is_err() {
            for page in mapped {
                // SAFETY: nothing has been told of the page.
                let _ = unsafe { self.unmap(page) };
            }
        }
        result
    }

    fn map_page(&self, offset: usize, mapped: &mut Vec<usize>) -> Result<()> {
        let (id, len, mut memory) = (self.context.id, self.page.get(), 0);
        // SAFETY: the page is ours and unmapped. A mapping keeps its memory without the handle.
        unsafe {
            call!(id, cuMemCreate(&mut memory, len, &properties(&self.context), 0))?;
            let result = call!(id, cuMemMap(self.address + offset as u64, len, 0, memory, 0));
            mapped.extend(result.is_ok().then_some(offset));
            result.and(call!(id, cuMemRelease(memory)))
        }
    }

    fn allow_access(&self, range: &Range<usize>) -> Result<()> {
        let access = sys::CUmemAccessDesc {
            location: location(&self.context),
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let start = self.address + range.start as u64;
        // SAFETY: the range is whole mappings of ours, and the driver reads one descriptor.
        unsafe { call!(self.context.id, cuMemSetAccess(start, range.len(), &access, 1)) }
    }

    /// The offset of each page in `range`.
    pub fn pages(&self, range: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        range.step_by(self.page.get())
    }

    /// # Safety
    /// The page at `offset` is mapped, no queued work uses it, and the context is current.
    pub unsafe fn unmap(&self, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.id, cuMemUnmap(self.address + offset as u64, self.page.get())) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let held = mem::take(self.held.get_mut());
        let pages = held.present(0..self.len).flat_map(|range| self.pages(range));
        // SAFETY: held pages are mapped, and the context is current and idle.
        let unmapped = pages.map(|page| unsafe { self.unmap(page) }).fold(Ok(()), Result::and);
        // SAFETY: this is exactly what was reserved, and nothing is mapped in it.
        let free = |()| unsafe { call!(self.context.id, cuMemAddressFree(self.address, self.len)) };
        if let Err(error) = unmapped.and_then(free) {
            tracing::warn!(%error, "cannot return a dropped device's memory");
        }
    }
}
