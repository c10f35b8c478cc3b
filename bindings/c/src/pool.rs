//! Pools, and their limits.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use device_arena::Pool;

use super::boundary::{self, SizedStruct, cleared, give, given, pointer};
use super::device::da_device;
use super::handles::{create, destroy};
use super::status::{da_status, guarded};
use super::streams::Known;

/// Serves blocks that are freed in any order. Any number of threads may use it at once.
pub struct da_pool {
    pub(super) family: Arc<Family>,
    pub(super) pool: Pool,
}

/// What the handles of a pool and its descendants share.
pub(super) struct Family {
    root: Pool,
    pub streams: Known,
}

impl Drop for Family {
    fn drop(&mut self) {
        // SAFETY: the contract of `da_pool_destroy`: blocks are valid only until the last handle goes.
        unsafe { self.root.free_all_raw() };
    }
}

impl Drop for da_pool {
    /// A cache or a child can keep the pool alive, but the contexts of the hook and the watcher may
    /// go with the handle. A child has no watcher.
    fn drop(&mut self) {
        self.pool.on_out_of_memory(|_| false);
        let _ = self.pool.unwatch();
    }
}

/// Gets the bytes that were asked for and the error's message. Returns 0 to let the request fail,
/// or anything else to have it tried again.
pub type da_out_of_memory_hook = Option<
    unsafe extern "C" fn(context: *mut c_void, requested: usize, message: *const c_char) -> c_int,
>;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_pool_options {
    pub struct_size: usize,
    /// Bounds the held bytes. By default there is no limit.
    pub limit: usize,
    /// A thread returns the free pages that have gone unused for this long. Off by default.
    pub trim_after_ms: u64,
    /// If this is not 0, da_pool_report says where each block was allocated. That takes
    /// microseconds for each block.
    pub tracking: u64,
    /// If this is not 0, the limit is this share, up to 1, of da_pool_get_device_memory.
    pub limit_share: f64,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_pool_options {}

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
    /// The pages that have given up their memory to sleep. They are not held, and their blocks are live.
    pub sleeping_bytes: usize,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_pool_stats {}

/// Takes the device out of its handle, which must still be destroyed. `limit` bounds the held
/// bytes; 0 means none.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_create(
    device: Option<&mut da_device>,
    limit: usize,
    pool: Option<&mut MaybeUninit<*mut da_pool>>,
) -> da_status {
    let options =
        da_pool_options { struct_size: size_of::<da_pool_options>(), limit, ..Default::default() };
    // SAFETY: the options are whole.
    unsafe { da_pool_create_with(device, &options, pool) }
}

/// As da_pool_create, with more to choose. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_create_with(
    device: Option<&mut da_device>,
    options: *const da_pool_options,
    pool: Option<&mut MaybeUninit<*mut da_pool>>,
) -> da_status {
    guarded(|| {
        let result = cleared(pool, "pool")?;
        // SAFETY: the header's contract.
        let options = unsafe { da_pool_options::read_options(options)? };
        let mut builder = Pool::builder(given(device, "device")?.take()?)
            .limit(boundary::limit(options.limit))
            .tracking(options.tracking != 0);
        if options.limit_share != 0.0 {
            builder = builder.limit_share(options.limit_share);
        }
        if options.trim_after_ms > 0 {
            builder = builder.trim_after(Duration::from_millis(options.trim_after_ms));
        }
        let pool = builder.build()?;
        let family = Arc::new(Family { root: pool.clone(), streams: Known::default() });
        *result = create(da_pool { family, pool });
        Ok(())
    })
}

/// Moves the limit, and returns free pages until the pool is within it; 0 lifts it. If live blocks
/// need more, the status is DA_OUT_OF_MEMORY and the limit stays.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_set_limit(pool: Option<&da_pool>, limit: usize) -> da_status {
    guarded(|| given(pool, "pool")?.pool.set_limit(boundary::limit(limit)))
}

/// The limit, or 0 if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_get_limit(
    pool: Option<&da_pool>,
    limit: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(limit, "limit", given(pool, "pool")?.pool.limit().unwrap_or(0)))
}

/// The memory that the process may really use: its cgroup's limit or else the machine's memory, or
/// the GPU's. For memory that is wrapped, its size.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_get_device_memory(
    pool: Option<&da_pool>,
    size: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(size, "size", given(pool, "pool")?.pool.device_memory()))
}

/// A size that da_pool_alloc would serve now, if the system has the memory.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_available(
    pool: Option<&da_pool>,
    size: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(size, "size", given(pool, "pool")?.pool.available()))
}

/// Sets the one hook that is called before a request fails for lack of memory; null removes it.
///
/// It runs on the request's thread with no lock taken, so it may free, allocate or move the limit.
/// It is called again only if a block was freed or the limit moved meanwhile, and never for its own
/// requests. It must not throw, nor use the block or the sequences that the request is for.
/// `context` may be null; it must last until the hook is replaced or the pool is destroyed, and
/// the requests that had begun by then have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_on_out_of_memory(
    pool: Option<&da_pool>,
    hook: da_out_of_memory_hook,
    context: *mut c_void,
) -> da_status {
    let context = context.expose_provenance() as u64;
    guarded(|| {
        given(pool, "pool")?.pool.on_out_of_memory(move |error| {
            let message = CString::new(error.to_string()).unwrap_or_default();
            let requested = error.requested().unwrap_or(0);
            // SAFETY: this function's contract.
            hook.is_some_and(|hook| unsafe {
                hook(pointer(context), requested, message.as_ptr()) != 0
            })
        });
        Ok(())
    })
}

/// Returns free pages to the system, wherever they lie, until at most `keep` bytes are held.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_trim(pool: Option<&da_pool>, keep: usize) -> da_status {
    guarded(|| {
        let da_pool { pool, family } = given(pool, "pool")?;
        if pool.device().stream().is_some() {
            family.streams.forget();
        }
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
            sleeping_bytes: now.sleeping_bytes(),
        };
        // SAFETY: the header's contract.
        unsafe { figures.write(stats, "stats") }
    })
}

/// Lowers the peaks of the live and the held bytes to what those are now.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_reset_peaks(pool: Option<&da_pool>) -> da_status {
    guarded(|| given(pool, "pool").map(|pool| pool.pool.reset_peaks()))
}

/// Destroys the pool and, if it is the last of its family, the family's blocks. Those of ONNX
/// Runtime stay. The device goes once no cache, shape or sequence needs it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_destroy(pool: *mut da_pool) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(pool, "pool") })
}
