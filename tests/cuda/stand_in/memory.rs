//! Reserved addresses, the memory behind them, and pinned host memory.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::IntoRawFd;

use crate::driver::*;
use crate::work::Work;

/// Far from anything that the host maps, so that following a GPU address crashes.
const FIRST_ADDRESS: usize = 0x1000_0000_0000;
/// Bytes are stored XOR this, so that new memory costs nothing and yet does not read as zeros.
const GARBAGE: u8 = 0xA5;
const DEVICE: c_int = 1;
const PINNED: c_int = 1;
const FILE_DESCRIPTOR: c_int = 1;
const READ_WRITE: c_int = 3;
const MEMORY_TYPE: c_int = 2;
const ORDINAL: c_int = 9;
const RESERVED_PEAK: c_int = 6;

#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    windows_metadata: usize,
    flags: [u8; 8],
}

#[repr(C)]
pub struct Access {
    location: [c_int; 2],
    flags: c_int,
}

pub struct Physical {
    gpu: usize,
    len: usize,
    /// Empty until it is first written.
    bytes: Vec<u8>,
    /// Its handles that are not released, and its mappings.
    references: usize,
    handles: usize,
    pub exportable: bool,
    pub rdma: bool,
}

pub struct Mapping {
    len: usize,
    physical: usize,
    /// A bit for each GPU that may use it.
    access: u64,
    /// From `cuMemAlloc`, and so in no reservation.
    plain: bool,
}

#[derive(Default)]
pub struct Memory {
    pub reservations: BTreeMap<usize, usize>,
    pub mappings: BTreeMap<usize, Mapping>,
    pub physical: BTreeMap<usize, Physical>,
    pub pinned: BTreeMap<usize, Layout>,
    /// Bytes allocated on each GPU.
    pub used: BTreeMap<usize, usize>,
    pub peak: usize,
    /// Each GPU that may use what `cuMemAlloc` gave another, with that other.
    pub peers: BTreeSet<(usize, usize)>,
    claimed: usize,
}

impl Drop for Memory {
    /// A reset frees the pinned memory that is left, as the end of a context does.
    fn drop(&mut self) {
        for (&address, &layout) in &self.pinned {
            // SAFETY: `cuMemHostAlloc` allocated it with this layout, and nothing has freed it.
            unsafe { alloc::dealloc(address as *mut u8, layout) };
        }
    }
}

impl Memory {
    /// Addresses are never used twice, so a stale one is always caught.
    fn claim(&mut self, len: usize, alignment: usize) -> usize {
        let address = (FIRST_ADDRESS + self.claimed).next_multiple_of(alignment);
        self.claimed = address + len + 1 - FIRST_ADDRESS;
        address
    }

    /// Whether `value` is, or has been, a GPU's address.
    pub fn is_address(&self, value: usize) -> bool {
        (FIRST_ADDRESS..FIRST_ADDRESS + self.claimed).contains(&value)
    }

    fn let_go(&mut self, handle: usize) {
        let physical = self.physical.get_mut(&handle).unwrap();
        physical.references -= 1;
        if physical.references == 0 {
            *self.used.get_mut(&physical.gpu).unwrap() -= physical.len;
            self.physical.remove(&handle);
        }
    }

    pub fn unmap(&mut self, address: usize) {
        if let Some(mapping) = self.mappings.remove(&address) {
            self.let_go(mapping.physical);
        }
    }

    fn owner(&self, mapping: &Mapping) -> usize {
        self.physical[&mapping.physical].gpu
    }

    /// The GPU whose memory is at `address`.
    pub fn owner_at(&self, address: usize) -> Outcome<usize> {
        let found = self.mappings.range(..=address).next_back();
        let found = found.filter(|(start, mapping)| address < *start + mapping.len);
        found.map(|(_, mapping)| self.owner(mapping)).ok_or(INVALID_VALUE)
    }

    pub fn is_plain(&self, address: usize, len: usize) -> bool {
        let found = self.mappings.range(..=address).next_back();
        found.is_some_and(|(start, mapping)| mapping.plain && address + len <= start + mapping.len)
    }

    /// The physical pieces of `range`, if `gpu` may use all of it.
    pub fn pieces(&self, gpu: usize, range: Range<usize>) -> Outcome<Vec<(usize, Range<usize>)>> {
        let (mut at, mut pieces) = (range.start, Vec::new());
        while at < range.end {
            let (&start, mapping) = self.mappings.range(..=at).next_back().ok_or(INVALID_VALUE)?;
            let end = range.end.min(start + mapping.len);
            let is_peer = mapping.plain && self.peers.contains(&(gpu, self.owner(mapping)));
            require(at < end && (mapping.access & 1 << gpu != 0 || is_peer), INVALID_VALUE)?;
            pieces.push((mapping.physical, at - start..end - start));
            at = end;
        }
        Ok(pieces)
    }

    /// The allocations behind `range`, as far as it is mapped: each piece's address, the allocation,
    /// and the bytes within that.
    pub fn behind(&self, range: Range<usize>) -> Vec<(usize, usize, Range<usize>)> {
        let (mut at, mut pieces) = (range.start, Vec::new());
        while at < range.end {
            let mapped = self.mappings.range(..=at).next_back();
            let pinned = self.pinned.range(..=at).next_back();
            let mapped = mapped.map(|(&start, it)| (start, it.len, it.physical));
            let pinned = pinned.map(|(&start, layout)| (start, layout.size(), start));
            let around = mapped.into_iter().chain(pinned).find(|(start, len, _)| at < start + len);
            let Some((start, len, allocation)) = around else { break };
            let end = range.end.min(start + len);
            pieces.push((at, allocation, at - start..end - start));
            at = end;
        }
        pieces
    }

    pub fn read(&self, gpu: usize, address: usize, len: usize) -> Outcome<Vec<u8>> {
        if self.is_pinned(address, len) {
            // SAFETY: the bytes are allocated, and a GPU may read pinned memory.
            return Ok(unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec());
        }
        let mut bytes = Vec::with_capacity(len);
        for (handle, range) in self.pieces(gpu, address..address + len)? {
            match self.physical[&handle].bytes.get(range.clone()) {
                Some(stored) => bytes.extend(stored.iter().map(|byte| byte ^ GARBAGE)),
                None => bytes.resize(bytes.len() + range.len(), GARBAGE),
            }
        }
        Ok(bytes)
    }

    pub fn write(&mut self, gpu: usize, address: usize, mut bytes: &[u8]) -> Outcome {
        if self.is_pinned(address, bytes.len()) {
            // SAFETY: the bytes are allocated, and a GPU may write pinned memory.
            unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
            return Ok(());
        }
        for (handle, range) in self.pieces(gpu, address..address + bytes.len())? {
            let physical = self.physical.get_mut(&handle).unwrap();
            if physical.bytes.is_empty() {
                physical.bytes = vec![0; physical.len];
            }
            let stored = &mut physical.bytes[range];
            stored.iter_mut().zip(bytes).for_each(|(stored, byte)| *stored = byte ^ GARBAGE);
            bytes = &bytes[stored.len()..];
        }
        Ok(())
    }

    pub fn bytes_where(&self, is_wanted: impl Fn(&Physical) -> bool) -> usize {
        self.physical.values().filter(|memory| is_wanted(memory)).map(|it| it.len).sum()
    }

    pub fn is_pinned(&self, address: usize, len: usize) -> bool {
        let allocation = self.pinned.range(..=address).next_back();
        allocation.is_some_and(|(start, layout)| address + len <= start + layout.size())
    }

    /// The mappings that make up exactly `len` bytes at `address`.
    fn whole_mappings(&self, address: usize, len: usize) -> Outcome<Vec<usize>> {
        let (mut at, mut starts) = (address, Vec::new());
        while at < address + len {
            starts.push(at);
            at += self.mappings.get(&at).filter(|found| !found.plain).ok_or(INVALID_VALUE)?.len;
        }
        require(len > 0 && at == address + len, INVALID_VALUE)?;
        Ok(starts)
    }

    fn is_unmapped(&self, address: usize, len: usize) -> bool {
        let last = self.mappings.range(..address + len).next_back();
        last.is_none_or(|(start, mapping)| start + mapping.len <= address)
    }
}

impl Driver {
    fn create(&mut self, gpu: usize, len: usize) -> Outcome<usize> {
        require(len > 0, INVALID_VALUE)?;
        let used = self.memory.used.entry(gpu).or_default();
        require(len <= self.options.memory.saturating_sub(*used), OUT_OF_MEMORY)?;
        *used += len;
        self.memory.peak = self.memory.peak.max(self.memory.used.values().sum());
        let handle = self.new_handle();
        let (bytes, handles, exportable, rdma) = (Vec::new(), 1, false, false);
        let physical = Physical { gpu, len, bytes, references: 1, handles, exportable, rdma };
        self.memory.physical.insert(handle, physical);
        Ok(handle)
    }

    fn allocate(&mut self, len: usize) -> Outcome<usize> {
        let physical = self.create(self.current()?, len)?;
        // Aligned to 256 bytes and no more.
        let address = self.memory.claim(len + 256, 512) + 256;
        let mapping = Mapping { len, physical, access: 1 << self.current()?, plain: true };
        self.memory.mappings.insert(address, mapping);
        Ok(address)
    }

    fn plain(&self, address: usize) -> Outcome<usize> {
        let mapping = self.memory.mappings.get(&address).filter(|mapping| mapping.plain);
        mapping.map(|mapping| mapping.len).ok_or(INVALID_VALUE)
    }

    /// What every call that maps or unmaps must satisfy.
    fn managing(&mut self, sizes: &[usize]) -> Outcome {
        self.current()?;
        require(self.options.virtual_memory, NOT_SUPPORTED)?;
        require(
            sizes.iter().all(|size| size.is_multiple_of(self.options.granularity)),
            INVALID_VALUE,
        )?;
        if self.options.careful_mapping { self.unsafe_during_capture() } else { Ok(()) }
    }

    fn located(&self, properties: &Properties) -> Outcome<usize> {
        let Properties { kind, handle_types, location, windows_metadata, flags } = *properties;
        let [compression, rdma, rest @ ..] = flags;
        let unused = (windows_metadata, compression, rest);
        require((kind, location[0], unused) == (PINNED, DEVICE, (0, 0, [0; 6])), INVALID_VALUE)?;
        require(handle_types & !FILE_DESCRIPTOR == 0 && rdma <= 1, INVALID_VALUE)?;
        require(self.options.sharing || (handle_types, rdma) == (0, 0), NOT_SUPPORTED)?;
        self.gpu(location[1])
    }

    fn require_idle(&mut self, address: usize, len: usize) -> Outcome {
        let mut queued = self.streams.values().flat_map(|stream| &stream.queue);
        if queued.any(|work| work.touches(address..address + len)) {
            self.misuse.push(format!("{len} bytes at {address:#x} were freed under queued work"));
            return Err(INVALID_VALUE);
        }
        self.races.unmap(address..address + len, &self.memory);
        Ok(())
    }
}

export! {
    fn cuMemGetAllocationGranularity(driver, bytes: *mut usize, of: *const Properties, _kind: u32) {
        driver.located(&*of)?;
        *bytes = driver.options.granularity;
    }

    fn cuMemGetInfo_v2(driver, free: *mut usize, total: *mut usize) {
        let used = driver.memory.used.get(&driver.current()?).copied().unwrap_or(0);
        *free = if driver.options.integrated { 0 } else { driver.options.memory - used };
        *total = driver.options.memory;
    }

    // Only the memory's type and its GPU. An unknown address gives zeros, and is no error.
    fn cuPointerGetAttributes(
        driver, count: u32, kinds: *const c_int, values: *const *mut u32, address: usize,
    ) {
        let owner = driver.memory.owner_at(address).ok();
        for at in 0..count as usize {
            **values.add(at) = match *kinds.add(at) {
                MEMORY_TYPE if owner.is_some() => 2,
                MEMORY_TYPE => driver.memory.is_pinned(address, 1).into(),
                ORDINAL => owner.unwrap_or(0) as u32,
                _ => return Err(NOT_SUPPORTED),
            };
        }
    }

    fn cuMemAddressReserve(
        driver, address: *mut usize, len: usize, alignment: usize, _hint: usize, flags: u64,
    ) {
        driver.managing(&[len])?;
        require(len > 0 && flags == 0 && alignment.count_ones() <= 1, INVALID_VALUE)?;
        let reserved: usize = driver.memory.reservations.values().sum();
        let left = driver.options.addresses.saturating_sub(reserved);
        require(len.max(alignment) <= left, OUT_OF_MEMORY)?;
        *address = driver.memory.claim(len, alignment.max(driver.options.granularity));
        driver.memory.reservations.insert(*address, len);
    }

    fn cuMemAddressFree(driver, address: usize, len: usize) {
        driver.managing(&[])?;
        let memory = &mut driver.memory;
        require(memory.reservations.get(&address) == Some(&len), INVALID_VALUE)?;
        require(memory.is_unmapped(address, len), INVALID_VALUE)?;
        memory.reservations.remove(&address);
    }

    fn cuMemCreate(driver, handle: *mut usize, len: usize, of: *const Properties, flags: u64) {
        driver.managing(&[len])?;
        require(flags == 0, INVALID_VALUE)?;
        *handle = driver.create(driver.located(&*of)?, len)?;
        let physical = driver.memory.physical.get_mut(&*handle).unwrap();
        (physical.exportable, physical.rdma) = ((*of).handle_types != 0, (*of).flags[1] != 0);
    }

    fn cuMemRelease(driver, handle: usize) {
        driver.managing(&[])?;
        let physical = driver.memory.physical.get_mut(&handle).filter(|found| found.handles > 0);
        physical.ok_or(INVALID_VALUE)?.handles -= 1;
        driver.memory.let_go(handle);
    }

    fn cuMemRetainAllocationHandle(driver, handle: *mut usize, address: usize) {
        let found = driver.memory.mappings.get(&address).filter(|mapping| !mapping.plain);
        *handle = found.ok_or(INVALID_VALUE)?.physical;
        let physical = driver.memory.physical.get_mut(&*handle).unwrap();
        (physical.references, physical.handles) = (physical.references + 1, physical.handles + 1);
    }

    // The file is /dev/null.
    fn cuMemExportToShareableHandle(
        driver, file: *mut c_int, handle: usize, kind: c_int, flags: u64,
    ) {
        let exportable = driver.memory.physical.get(&handle).is_some_and(|it| it.exportable);
        require(exportable && kind == FILE_DESCRIPTOR && flags == 0, INVALID_VALUE)?;
        *file = std::fs::File::open("/dev/null").map_err(|_| OUT_OF_MEMORY)?.into_raw_fd();
    }

    fn cuMemMap(driver, address: usize, len: usize, offset: usize, handle: usize, flags: u64) {
        driver.managing(&[address, len])?;
        let memory = &mut driver.memory;
        let reservation = memory.reservations.range(..=address).next_back();
        let reserved = reservation.is_some_and(|(start, size)| address + len <= start + size);
        require(reserved && memory.is_unmapped(address, len), INVALID_VALUE)?;
        let physical = memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        let whole = physical.handles > 0 && len == physical.len;
        require(whole && offset == 0 && flags == 0, INVALID_VALUE)?;
        physical.references += 1;
        let mapping = Mapping { len, physical: handle, access: 0, plain: false };
        memory.mappings.insert(address, mapping);
    }

    fn cuMemSetAccess(driver, address: usize, len: usize, access: *const Access, count: usize) {
        driver.managing(&[address, len])?;
        require(count > 0, INVALID_VALUE)?;
        for access in std::slice::from_raw_parts(access, count) {
            require(access.location[0] == DEVICE, INVALID_VALUE)?;
            let gpu = driver.gpu(access.location[1])?;
            for start in driver.memory.whole_mappings(address, len)? {
                let mapping = driver.memory.mappings.get_mut(&start).unwrap();
                let is_own = driver.memory.physical[&mapping.physical].gpu == gpu;
                require(is_own || driver.options.sharing, INVALID_DEVICE)?;
                mapping.access &= !(1 << gpu);
                mapping.access |= u64::from(access.flags == READ_WRITE) << gpu;
            }
        }
    }

    fn cuMemUnmap(driver, address: usize, len: usize) {
        driver.managing(&[address, len])?;
        require(driver.memory.whole_mappings(address, len)?.len() == 1, INVALID_VALUE)?;
        driver.require_idle(address, len)?;
        driver.memory.unmap(address);
    }

    fn cuMemAlloc_v2(driver, address: *mut usize, len: usize) {
        driver.unsafe_during_capture()?;
        *address = driver.allocate(len)?;
    }

    fn cuMemFree_v2(driver, address: usize) {
        driver.current()?;
        driver.unsafe_during_capture()?;
        driver.require_idle(address, driver.plain(address)?)?;
        driver.memory.unmap(address);
    }

    fn cuMemAllocAsync(driver, address: *mut usize, len: usize, stream: usize) {
        driver.stream(stream)?;
        *address = if len == 0 { 0 } else { driver.allocate(len)? };
    }

    fn cuMemFreeAsync(driver, address: usize, stream: usize) {
        driver.plain(address)?;
        driver.queue(stream, Work::Free(address))?;
    }

    fn cuDeviceGetDefaultMemPool(driver, pool: *mut usize, device: c_int) {
        *pool = 1 + driver.gpu(device)?;
    }

    // Only the peak, which here is that of all GPU memory. It is far above a real driver's, since a free
    // waits with the rest of its stream's work.
    fn cuMemPoolGetAttribute(driver, _pool: usize, attribute: c_int, value: *mut usize) {
        require(attribute == RESERVED_PEAK, NOT_SUPPORTED)?;
        *value = driver.memory.peak;
    }

    fn cuMemHostAlloc(driver, pointer: *mut *mut u8, len: usize, _flags: u32) {
        driver.current()?;
        driver.unsafe_during_capture()?;
        require(len > 0, INVALID_VALUE)?;
        require(len <= driver.options.memory, OUT_OF_MEMORY)?;
        let layout = Layout::from_size_align(len, 64).map_err(|_| OUT_OF_MEMORY)?;
        *pointer = alloc::alloc(layout);
        require(!(*pointer).is_null(), OUT_OF_MEMORY)?;
        (*pointer).write_bytes(GARBAGE, len);
        driver.memory.pinned.insert(*pointer as usize, layout);
    }

    fn cuMemFreeHost(driver, pointer: *mut u8) {
        driver.current()?;
        driver.unsafe_during_capture()?;
        let layout = *driver.memory.pinned.get(&(pointer as usize)).ok_or(INVALID_VALUE)?;
        driver.require_idle(pointer as usize, layout.size())?;
        driver.memory.pinned.remove(&(pointer as usize));
        alloc::dealloc(pointer, layout);
    }
}
