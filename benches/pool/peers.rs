//! Other range allocators behind one interface. All serve multiples of 256 bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::ptr::NonNull;

const UNIT: usize = 256;
const CAPACITY: usize = 8 << 30;

pub trait Peer: Send {
    type Handle: Clone;

    fn new() -> Self;
    /// A handle, and the block's offset.
    fn alloc(&mut self, size: usize) -> (Self::Handle, usize);
    fn free(&mut self, handle: Self::Handle);
}

fn units(size: usize) -> usize {
    size.max(1).div_ceil(UNIT)
}

pub struct Offset(offset_allocator::Allocator);

impl Peer for Offset {
    type Handle = offset_allocator::Allocation;

    fn new() -> Self {
        Self(offset_allocator::Allocator::new(units(CAPACITY) as u32))
    }

    #[inline]
    fn alloc(&mut self, size: usize) -> (Self::Handle, usize) {
        let block = self.0.allocate(units(size) as u32).unwrap();
        (block, block.offset as usize * UNIT)
    }

    #[inline]
    fn free(&mut self, handle: Self::Handle) {
        self.0.free(handle);
    }
}

pub struct Ranges(range_alloc::RangeAllocator<usize>);

impl Peer for Ranges {
    type Handle = Range<usize>;

    fn new() -> Self {
        Self(range_alloc::RangeAllocator::new(0..CAPACITY))
    }

    #[inline]
    fn alloc(&mut self, size: usize) -> (Self::Handle, usize) {
        let range = self.0.allocate_range(units(size) * UNIT).unwrap();
        (range.clone(), range.start)
    }

    #[inline]
    fn free(&mut self, handle: Self::Handle) {
        self.0.free_range(handle);
    }
}

pub struct Rlsf(Box<rlsf::Tlsf<'static, u32, u32, 29, 32>>, memmap2::MmapMut);

impl Peer for Rlsf {
    type Handle = NonNull<u8>;

    fn new() -> Self {
        let mut map =
            memmap2::MmapOptions::new().len(CAPACITY).no_reserve_swap().map_anon().unwrap();
        let mut tlsf = Box::new(rlsf::Tlsf::new());
        // SAFETY: the mapping is the allocator's alone, and lives as long.
        unsafe { tlsf.insert_free_block_ptr(NonNull::from(&mut map[..])) }.unwrap();
        Self(tlsf, map)
    }

    #[inline]
    fn alloc(&mut self, size: usize) -> (Self::Handle, usize) {
        let pointer =
            self.0.allocate(std::alloc::Layout::from_size_align(size, UNIT).unwrap()).unwrap();
        (pointer, pointer.addr().get() - self.1.as_ptr().addr())
    }

    #[inline]
    fn free(&mut self, handle: Self::Handle) {
        // SAFETY: each handle is freed once.
        unsafe { self.0.deallocate(handle, UNIT) };
    }
}

/// The smallest free range that fits, and of those the lowest: the yardstick for placement.
pub struct BestFit {
    by_size: BTreeSet<(usize, usize)>,
    by_start: BTreeMap<usize, usize>,
}

impl BestFit {
    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_size.insert((range.len(), range.start));
            self.by_start.insert(range.start, range.end);
        }
    }

    fn remove(&mut self, start: usize) -> Option<usize> {
        let end = self.by_start.remove(&start)?;
        self.by_size.remove(&(end - start, start));
        Some(end)
    }
}

impl Peer for BestFit {
    type Handle = Range<usize>;

    fn new() -> Self {
        Self { by_size: [(CAPACITY, 0)].into(), by_start: [(0, CAPACITY)].into() }
    }

    fn alloc(&mut self, size: usize) -> (Self::Handle, usize) {
        let size = units(size) * UNIT;
        let &(len, start) = self.by_size.range((size, 0)..).next().unwrap();
        self.remove(start);
        self.insert(start + size..start + len);
        (start..start + size, start)
    }

    fn free(&mut self, Range { mut start, end }: Self::Handle) {
        if let Some((&below, _)) =
            self.by_start.range(..start).next_back().filter(|(_, end)| **end == start)
        {
            self.remove(below);
            start = below;
        }
        let end = self.remove(end).unwrap_or(end);
        self.insert(start..end);
    }
}
