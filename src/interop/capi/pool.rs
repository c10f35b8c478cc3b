//! Pools, whose blocks are freed by address.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::boundary::{self, Growing, cleared, create, destroy, given, pointer};
use super::device::da_device;
use super::status::{da_status, guarded};
use super::streams::Known;
use crate::interop::issued::Issued;
use crate::pool::Pool;

/// Serves blocks that are freed in any order. Any number of threads may use it at once.
pub struct da_pool {
    pub(super) pool: Pool,
    issued: Issued,
    streams: Known,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_pool_stats {
    pub struct_size: usize,
    /// The sum of the live blocks' sizes, and its peak.
    pub live_bytes: usize,
    pub live_peak: usize,
    /// The bytes that are backed by memory, which the limit bounds, and their peak.
    pub held_bytes: usize,
    pub held_peak: usize,
    /// The highest offset at which a block has ended.
    pub high_water: usize,
    pub live_blocks: usize,
    /// The requests served and refused.
    pub allocations: u64,
    pub failures: u64,
}

// SAFETY: nine 64-bit integers.
unsafe impl Growing for da_pool_stats {
    const FIRST_SIZE: usize = 72;
}

/// Takes the device out of its handle, which must still be destroyed. `limit` bounds the held
/// bytes; 0 means none.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_create(
    device: Option<&mut da_device>,
    limit: usize,
    pool: Option<&mut MaybeUninit<*mut da_pool>>,
) -> da_status {
    guarded(|| {
        let result = cleared(pool, "pool")?;
        let builder = Pool::builder(given(device, "device")?.take()?);
        let pool = if limit > 0 { builder.limit(limit) } else { builder }.build()?;
        *result = create(da_pool { pool, issued: Issued::default(), streams: Known::default() });
        Ok(())
    })
}

/// A block at `alignment` or the device's, whichever is greater. Its contents are left-overs.
/// A size of 0 counts as 1, so that the block has an address of its own.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_alloc(
    pool: Option<&da_pool>,
    size: usize,
    alignment: usize,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    // SAFETY: there is no stream.
    unsafe { da_pool_alloc_on(pool, size, alignment, std::ptr::null_mut(), block) }
}

/// As da_pool_alloc, for use on `stream`: a cudaStream_t, or null for the default stream. Once
/// freed, the memory serves that stream at once, and others when the GPU has passed the free.
///
/// The pool goes on using the stream. Before you destroy that, and outside any capture, free its
/// blocks and then call da_pool_release_captured and da_pool_trim. Or destroy the pool, its shape
/// caches and their shapes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_alloc_on(
    pool: Option<&da_pool>,
    size: usize,
    alignment: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(block, "block")?;
        let da_pool { pool, issued, streams } = given(pool, "pool")?;
        let alignment = boundary::alignment(alignment)?.unwrap_or(crate::Alignment::ONE);
        // SAFETY: this function's contract.
        let stream = unsafe { streams.get(pool.device(), stream)? };
        let request = stream
            .iter()
            .fold(pool.request().alignment(alignment), |request, stream| request.stream(stream));
        *result = pointer(issued.keep(request.alloc(size.max(1))?)?);
        Ok(())
    })
}

/// Prepares a block for work on another stream, which then waits for the block's earlier work.
/// The memory is not reused until that stream too has passed the free. The stream must live as
/// long as for da_pool_alloc_on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_use_on(
    pool: Option<&da_pool>,
    block: *mut c_void,
    stream: *mut c_void,
) -> da_status {
    guarded(|| {
        let da_pool { pool, issued, streams } = given(pool, "pool")?;
        // SAFETY: this function's contract.
        let stream = unsafe { streams.get(pool.device(), stream)? };
        issued.with(block.addr() as u64, |block| {
            stream.as_ref().or(pool.device().stream()).map_or(Ok(()), |stream| block.use_on(stream))
        })?
    })
}

/// Frees a block, in order on its stream. Null, a block that is already free and an address that
/// this pool did not issue are errors that change nothing.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_free(pool: Option<&da_pool>, block: *mut c_void) -> da_status {
    guarded(|| given(pool, "pool")?.issued.take(block.addr() as u64).map(drop))
}

/// Waits for the GPU, and frees the blocks that were freed during graph capture. Until then they
/// stay live for the graphs' replays.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_release_captured(pool: Option<&da_pool>) -> da_status {
    guarded(|| {
        let pool = &given(pool, "pool")?.pool;
        pool.device().synchronize().map(|()| drop(pool.take_captured_of(None)))
    })
}

/// Returns free pages to the system, wherever they lie, until at most `keep` bytes are held.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_trim(pool: Option<&da_pool>, keep: usize) -> da_status {
    guarded(|| {
        let da_pool { pool, streams, .. } = given(pool, "pool")?;
        streams.forget();
        pool.trim_to(keep)
    })
}

/// The current figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_get_stats(
    pool: Option<&da_pool>,
    stats: *mut da_pool_stats,
) -> da_status {
    guarded(|| {
        let now = given(pool, "pool")?.pool.stats();
        let figures = da_pool_stats {
            struct_size: 0,
            live_bytes: now.live_bytes(),
            live_peak: now.live_peak(),
            held_bytes: now.held_bytes(),
            held_peak: now.held_peak(),
            high_water: now.high_water(),
            live_blocks: now.live_blocks(),
            allocations: now.allocations(),
            failures: now.failures(),
        };
        // SAFETY: the header's contract.
        unsafe { figures.write(stats, "stats") }
    })
}

/// Destroys the pool and its blocks. The device goes once no shape cache or shape needs it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_destroy(pool: *mut da_pool) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(pool, "pool") })
}
