//! Following a pool's pages, for callers that keep figures and snapshots of their own.

use std::ffi::c_void;
use std::ops::Range;

use device_arena::Pool;
use device_arena::pool::Change;

use super::boundary::{address, given, pointer};
use super::pool::da_pool;
use super::status::{da_status, guarded};

#[repr(C)]
#[derive(Clone, Copy)]
pub enum da_event {
    /// These pages have been taken from the system.
    DA_EVENT_COMMITTED = 0,
    /// They have been returned to it.
    DA_EVENT_RELEASED = 1,
    /// This block was freed earlier, and no longer waits for the other streams that used it.
    DA_EVENT_FREE_COMPLETED = 2,
}

/// Later versions may add events.
pub type da_watcher = Option<
    unsafe extern "C" fn(context: *mut c_void, event: da_event, start: *mut c_void, size: usize),
>;

pub type da_range_visitor =
    Option<unsafe extern "C" fn(context: *mut c_void, start: *mut c_void, size: usize)>;

/// Sets the one watcher of a family, through the pool that is no child; null removes it. It first
/// hears of the pages that are held already.
///
/// It runs on any thread, with the pool's locks taken, so it must not call this library nor throw.
/// `context` must last until the watcher is replaced or the pool is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_watch(
    pool: Option<&da_pool>,
    watcher: da_watcher,
    context: *mut c_void,
) -> da_status {
    let context = context.expose_provenance() as u64;
    guarded(|| {
        let pool = &given(pool, "pool")?.pool;
        let Some(watcher) = watcher else { return pool.unwatch() };
        let base = address(pool.device().data())?.expose_provenance();
        pool.watch(move |change, range| {
            let event = match change {
                Change::Committed => da_event::DA_EVENT_COMMITTED,
                Change::Released => da_event::DA_EVENT_RELEASED,
                Change::FreeCompleted => da_event::DA_EVENT_FREE_COMPLETED,
                _ => return,
            };
            let start = pointer((base + range.start) as u64);
            // SAFETY: this function's contract.
            unsafe { watcher(pointer(context), event, start, range.len()) }
        })
    })
}

/// Calls `visitor` for each run of pages that the pool holds, from the lowest address. For a child,
/// those are the pages that serve its own blocks, other than resizable ones and a KV cache's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_list_pages(
    pool: Option<&da_pool>,
    visitor: da_range_visitor,
    context: *mut c_void,
) -> da_status {
    // SAFETY: the header's contract.
    unsafe { visit(pool, Pool::held_pages, visitor, context) }
}

/// The same for the pages that would sleep with it: those of its blocks, its KV caches and its
/// descendants, unless they are asleep already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_list_awake_pages(
    pool: Option<&da_pool>,
    visitor: da_range_visitor,
    context: *mut c_void,
) -> da_status {
    // SAFETY: the header's contract.
    unsafe { visit(pool, Pool::awake_pages, visitor, context) }
}

/// The same for the pages of every sleeping pool in its family.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_list_sleeping_pages(
    pool: Option<&da_pool>,
    visitor: da_range_visitor,
    context: *mut c_void,
) -> da_status {
    // SAFETY: the header's contract.
    unsafe { visit(pool, Pool::sleeping_pages, visitor, context) }
}

/// # Safety
/// `visitor` can be called with `context`.
unsafe fn visit(
    pool: Option<&da_pool>,
    list: fn(&Pool) -> Vec<Range<usize>>,
    visitor: da_range_visitor,
    context: *mut c_void,
) -> da_status {
    guarded(|| {
        let (pool, visitor) = (&given(pool, "pool")?.pool, given(visitor, "visitor")?);
        let base = address(pool.device().data())?;
        for pages in list(pool) {
            // SAFETY: the caller's promise.
            unsafe { visitor(context, base.wrapping_byte_add(pages.start), pages.len()) };
        }
        Ok(())
    })
}
