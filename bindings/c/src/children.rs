//! Child pools.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::Duration;

use device_arena::Result;
use device_arena::pool::ChildBuilder;

use super::boundary::{self, SizedStruct, cleared, given};
use super::handles::create;
use super::pool::da_pool;
use super::status::{da_status, guarded};
use super::waits::{Served, da_wait, da_wake};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_child_options {
    pub struct_size: usize,
    /// Bounds the pages of the child and its own children. By default only its ancestors' limits do.
    pub limit: usize,
    /// Room that is kept for the child alone, until it, its caches and its own children are destroyed.
    /// On a device without pages this promises that many bytes, but not in one piece.
    pub reserve: usize,
    /// How long to wait for that room, in line with other children. UINT64_MAX waits for ever.
    pub wait_ms: u64,
    /// If this is not 0, the child is the memory of captured graphs. A block that is freed during a
    /// capture is reused at once, by this child only, and none of its pages is asked back until the
    /// child is destroyed. See da_capture_begin.
    pub for_graphs: u64,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_child_options {}

/// # Safety
/// The header's contract.
unsafe fn builder(parent: &da_pool, options: *const da_child_options) -> Result<ChildBuilder> {
    // SAFETY: the caller's promise.
    let options = unsafe { da_child_options::read_options(options)? };
    let builder = (parent.pool.child())
        .limit(boundary::limit(options.limit))
        .reserve(options.reserve)
        .wait(Duration::from_millis(options.wait_ms));
    Ok(if options.for_graphs != 0 { builder.for_graphs() } else { builder })
}

/// A pool that takes its pages from `parent` as it needs them. It has a limit and figures of its
/// own, and counts in its parent's. `options` may be null.
///
/// A pool and its descendants are a family, and any of them can free, resize or prepare a block of
/// any other. They may be destroyed in any order: blocks stay valid until the last one is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_create_child(
    parent: Option<&da_pool>,
    options: *const da_child_options,
    child: Option<&mut MaybeUninit<*mut da_pool>>,
) -> da_status {
    guarded(|| {
        let (result, parent) = (cleared(child, "child")?, given(parent, "parent")?);
        // SAFETY: the header's contract.
        let pool = unsafe { builder(parent, options)? }.build()?;
        *result = create(da_pool { family: parent.family.clone(), pool });
        Ok(())
    })
}

/// The same for an event loop: gives a wait, from which da_wait_poll gives the child. It takes no
/// account of `wait_ms`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_begin_child(
    parent: Option<&da_pool>,
    options: *const da_child_options,
    wake: da_wake,
    context: *mut c_void,
    wait: Option<&mut MaybeUninit<*mut da_wait>>,
) -> da_status {
    guarded(|| {
        let (result, parent) = (cleared(wait, "wait")?, given(parent, "parent")?);
        // SAFETY: the header's contract.
        let child = unsafe { builder(parent, options)? };
        let future = async { Ok(Served::New(child.await?, Vec::new())) };
        // SAFETY: the contract of `da_wake`.
        *result = create(unsafe { da_wait::new(future, parent.family.clone(), 0, wake, context)? });
        Ok(())
    })
}

/// Gives up what a child has reserved, as destroying it would. It can still be used.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_release_reservation(child: Option<&da_pool>) -> da_status {
    guarded(|| given(child, "child").map(|child| child.pool.release_reservation()))
}
