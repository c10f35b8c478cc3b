//! Arenas, with marks in place of scopes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use device_arena::{Alignment, Arena, Device, Result};

use super::boundary::{self, SizedStruct, address, cleared, given};
use super::device::{Wrapping, da_device};
use super::handles::{create, destroy};
use super::status::{da_status, guarded};

/// Carves blocks out of a device one after another. For one thread at a time.
pub struct da_arena {
    arena: Arena<Box<dyn Device>>,
    /// 0 stands for none.
    limit: usize,
    wrapping: Option<Wrapping>,
}

impl da_arena {
    fn new(device: Box<dyn Device>, limit: usize, wrapping: Option<Wrapping>) -> Result<Self> {
        let mut arena = Arena::new(device);
        if limit > 0 {
            arena.set_limit(limit)?;
        }
        Ok(Self { arena, limit, wrapping })
    }
}

/// A point in one arena's allocations.
pub type da_mark = u64;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_arena_stats {
    pub struct_size: usize,
    /// The bytes that live blocks take, with their padding.
    pub used_bytes: usize,
    /// The most bytes ever used at once.
    pub peak_bytes: usize,
    /// The bytes that are backed by memory.
    pub held_bytes: usize,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_arena_stats {}

/// Takes the device out of its handle, which must still be destroyed. `limit` bounds the used
/// bytes; 0 means none.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_create(
    device: Option<&mut da_device>,
    limit: usize,
    arena: Option<&mut MaybeUninit<*mut da_arena>>,
) -> da_status {
    guarded(|| {
        let (result, device) = (cleared(arena, "arena")?, given(device, "device")?);
        *result = create(da_arena::new(device.take()?, limit, device.wrapping)?);
        Ok(())
    })
}

/// A block at `alignment` or the device's, whichever is greater. Its contents are left-overs.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_alloc(
    arena: Option<&mut da_arena>,
    size: usize,
    alignment: usize,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(block, "block")?;
        let alignment = boundary::alignment(alignment)?.unwrap_or(Alignment::ONE);
        *result = address(given(arena, "arena")?.arena.alloc_aligned(size, alignment)?.data())?;
        Ok(())
    })
}

/// As da_arena_alloc, but filled with zeros. So is its padding, before it and after: a kernel can treat
/// a run of such blocks as one.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_alloc_zeroed(
    arena: Option<&mut da_arena>,
    size: usize,
    alignment: usize,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(block, "block")?;
        let alignment = boundary::alignment(alignment)?.unwrap_or(Alignment::ONE);
        *result = address(given(arena, "arena")?.arena.alloc_zeroed(size, alignment)?.data())?;
        Ok(())
    })
}

/// The present point. It is good until the arena is reset or rewound to an earlier one.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_mark(
    arena: Option<&mut da_arena>,
    mark: Option<&mut MaybeUninit<da_mark>>,
) -> da_status {
    guarded(|| {
        let (arena, result) = (given(arena, "arena")?, given(mark, "mark")?);
        result.write(arena.arena.mark().into());
        Ok(())
    })
}

/// Frees every block made since `mark`.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_rewind(arena: Option<&mut da_arena>, mark: da_mark) -> da_status {
    guarded(|| given(arena, "arena")?.arena.rewind(mark.into()))
}

/// Frees every block. The memory stays held for the next request.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_reset(arena: Option<&mut da_arena>) -> da_status {
    guarded(|| {
        given(arena, "arena")?.arena.reset();
        Ok(())
    })
}

/// Returns to the system the pages after the first `keep` bytes that no block touches.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_trim(arena: Option<&mut da_arena>, keep: usize) -> da_status {
    guarded(|| given(arena, "arena")?.arena.trim_to(keep))
}

/// Moves the limit, and returns the pages beyond it; 0 lifts it. If more is in use, the status is
/// DA_OUT_OF_MEMORY and the limit stays.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_set_limit(arena: Option<&mut da_arena>, limit: usize) -> da_status {
    guarded(|| {
        let handle = given(arena, "arena")?;
        handle.arena.set_limit(boundary::limit(limit))?;
        handle.limit = limit;
        Ok(())
    })
}

/// Where the memory of the arena's device starts. Every block lies in the `used_bytes` from there.
#[unsafe(no_mangle)]
pub extern "C" fn da_arena_data(
    arena: Option<&da_arena>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(data, "data")?;
        *result = address(given(arena, "arena")?.arena.device().data())?;
        Ok(())
    })
}

/// Frees every block of an arena over wrapped memory, and goes on in these `size` bytes instead. The
/// limit stays, and the figures start afresh. After an error the arena is as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_arena_repoint(
    arena: Option<&mut da_arena>,
    data: *mut c_void,
    size: usize,
) -> da_status {
    guarded(|| {
        let handle = given(arena, "arena")?;
        // SAFETY: the contract of `da_device_wrap`.
        let device = unsafe { Wrapping::required(handle.wrapping)?.wrap(data, size)? };
        *handle = da_arena::new(device, handle.limit, handle.wrapping)?;
        Ok(())
    })
}

/// The current figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_arena_get_stats(
    arena: Option<&da_arena>,
    stats: *mut da_arena_stats,
) -> da_status {
    guarded(|| {
        let arena = &given(arena, "arena")?.arena;
        let figures = da_arena_stats {
            struct_size: 0,
            used_bytes: arena.used_bytes(),
            peak_bytes: arena.peak_bytes(),
            held_bytes: arena.held_bytes(),
        };
        // SAFETY: the header's contract.
        unsafe { figures.write(stats, "stats") }
    })
}

/// Destroys the arena, its blocks and its device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_arena_destroy(arena: *mut da_arena) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(arena, "arena") })
}
