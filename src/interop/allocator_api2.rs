//! Collections such as `Vec` and `hashbrown`'s maps, in an arena or a pool of host memory.
//!
//! A collection may leave uninitialised bytes behind, such as a struct's padding, and the next
//! block may read them as left-overs. So what a collection frees is filled with zeros.

use std::alloc::Layout;
use std::hint::black_box;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use crate::align::Alignment;
use crate::arena::Arena;
use crate::device::Device;

fn alignment(layout: Layout) -> Alignment {
    Alignment::from_log2(layout.align().ilog2())
}

/// An arena or a scope holds collections until it is reset or ends. Memory that a collection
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
// SAFETY: a block stays valid and apart from all others until the arena is reset or dropped, which
// this borrow prevents.
unsafe impl<D: Device> Allocator for &Arena<D> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.device().data().host().ok_or(AllocError)?;
        let block = self.alloc_aligned(layout.size(), alignment(layout));
        // A leaked collection is never filled with zeros. With its address hidden, the compiler
        // cannot carry what it knows of those bytes over to the block that gets them after a reset.
        block.and_then(|block| block.host()).map(black_box).map_err(|_| AllocError)
    }

    #[inline]
    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller gives back a block of this size.
        unsafe { start.write_bytes(0, layout.size()) }
    }
}
