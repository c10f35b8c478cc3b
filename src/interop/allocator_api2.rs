//! Collections such as `Vec` and `hashbrown`'s maps, in an arena or a pool of host memory.
//!
//! Safe code may read a new block before writing it, so all memory must stay initialised. But a
//! collection may write uninitialised bytes, such as a struct's padding. So what a collection frees
//! is filled with zeros. Safe code can also leak things, and then:
//!
//! | leaked | its bytes |
//! | --- | --- |
//! | a collection in an arena or a scope | are filled when that is reset or ends, with all that it has used |
//! | the arena too | are out of reach, since the arena owns its device: hence `D: 'static` |
//! | a collection in a pool | stay a live block for ever, which keeps the pool's device alive |

use std::alloc::Layout;
use std::ptr::{self, NonNull};

use allocator_api2::alloc::{AllocError, Allocator};

use crate::align::Alignment;
use crate::arena::Arena;
use crate::device::Device;
use crate::pool::Pool;

fn alignment(layout: Layout) -> Alignment {
    Alignment::from_log2(layout.align().ilog2())
}

/// An arena or a scope keeps a collection's memory until it is reset or ends. What a collection
/// outgrows is not reused before then, so give it its capacity at the start.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use device_arena::{Arena, CpuDevice};
///
/// let arena = Arena::new(CpuDevice::new()?);
/// let best = arena.scope(|scratch| {
///     let mut scores = Vec::with_capacity_in(3, scratch);
///     scores.extend([4, 9, 2]);
///     scores.sort();
///     Ok(scores.pop())
/// })?;
/// assert_eq!((best, arena.used_bytes()), (Some(9), 0));
/// # Ok::<(), device_arena::Error>(())
/// ```
///
/// A request fails where [`Arena::alloc`] would, and on memory that the host cannot reach.
/// `Vec::push` then aborts, as it does on any allocator; `try_reserve` gives an error.
///
/// An arena that only borrows its device or its buffer serves collections in a scope, and not by
/// itself. If it were leaked, the owner could read the padding that a collection left.
///
/// ```compile_fail,E0597
/// # use device_arena::{Arena, WrappedDevice};
/// let mut buffer = [0; 1024];
/// let arena = Arena::new(WrappedDevice::from_slice(&mut buffer));
/// allocator_api2::boxed::Box::new_in((1u8, 2u64), &arena);
/// ```
///
/// ```compile_fail,E0597
/// # use device_arena::{Arena, CpuDevice, Pool};
/// let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
/// let mut block = pool.alloc(1024).unwrap().into_device().unwrap();
/// let arena = Arena::new(&mut block);
/// allocator_api2::boxed::Box::new_in((1u8, 2u64), &arena);
/// ```
// SAFETY: a block stays valid and apart from all others until the arena is reset or dropped, which
// this borrow prevents.
unsafe impl<D: Device + 'static> Allocator for &Arena<D> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.device().data().host().ok_or(AllocError)?;
        let block = self.alloc_aligned(layout.size(), alignment(layout));
        let bytes = block.and_then(|block| block.host()).map_err(|_| AllocError)?;
        // An empty `Box` is given back without having been asked for, so none is counted.
        self.collections.set(self.collections.get() + usize::from(layout.size() > 0));
        Ok(bytes)
    }

    #[inline]
    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        self.collections.set(self.collections.get() - usize::from(layout.size() > 0));
        // A sleep leaves the bytes initialised.
        if !self.is_asleep() {
            // SAFETY: the caller gives back a block of this size.
            unsafe { start.write_bytes(0, layout.size()) }
        }
    }
}

/// A pool's collections count against its limit, and free their blocks when they are dropped.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::builder(CpuDevice::new()?).limit(1 << 20).build()?;
/// let mut tokens = Vec::<u32, _>::with_capacity_in(100, pool.clone());
/// assert_eq!(pool.stats().live_bytes(), 400);
/// assert!(tokens.try_reserve(1 << 20).is_err());
/// # Ok::<(), device_arena::Error>(())
/// ```
// SAFETY: the pool and its clones keep each block, apart from all others, until it is given back.
unsafe impl Allocator for Pool {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.device().data().host().ok_or(AllocError)?;
        let start = if layout.size() == 0 {
            NonNull::new(ptr::without_provenance_mut(layout.align()))
        } else {
            let block = self.request().alignment(alignment(layout)).alloc(layout.size());
            block.and_then(|block| self.block_into_raw(block)).ok()
        };
        Ok(NonNull::slice_from_raw_parts(start.ok_or(AllocError)?, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            // SAFETY: the caller gives back a block of this size, which zeros or a sleep initialise.
            let block = unsafe {
                if !self.is_asleep() {
                    start.write_bytes(0, layout.size());
                }
                self.block_from_raw(start)
            };
            debug_assert!(block.is_ok(), "the block is this pool's");
        }
    }
}

#[cfg(test)]
mod tests {
    use allocator_api2::boxed::Box;

    use crate::{Arena, CpuDevice};

    #[test]
    fn collections_can_be_dropped_while_their_pool_sleeps() {
        let pool = crate::Pool::new(CpuDevice::new().unwrap()).unwrap();
        let arena = Arena::new(pool.alloc(1024).unwrap().into_device().unwrap());
        let boxes = (Box::new_in(1u8, pool.clone()), Box::new_in(1u8, &arena));
        std::mem::forget(Box::new_in(1u8, &arena));
        // SAFETY: the boxes are only dropped.
        unsafe { pool.sleep_discarding() }.unwrap();
        drop(boxes);
        drop(arena);
        assert_eq!(pool.stats().live_blocks(), 0);
    }

    #[test]
    fn a_leaked_collection_leaves_only_zeros() {
        let mut arena = Arena::new(CpuDevice::new().unwrap());
        arena.scope(|scope| Ok(Box::leak(Box::new_in((1u8, 2u64), scope)).0)).unwrap();
        assert_eq!(arena.alloc(16).unwrap().as_slice().unwrap(), [0; 16]);
        arena.reset();
        std::mem::forget(Box::new_in((1u8, 2u64), &arena));
        arena.reset();
        assert_eq!(arena.alloc(16).unwrap().as_slice().unwrap(), [0; 16]);
    }
}
