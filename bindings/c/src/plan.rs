//! Planning an array of lifetimes.

use std::ptr::NonNull;
use std::time::Duration;

use device_arena::{Lifetime, Planner, Result, Trace};

use super::boundary::{SizedStruct, alignment, given};
use super::status::{da_status, error, guarded};

/// A block that is live from time `lower` until just before `upper`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_lifetime {
    pub struct_size: usize,
    pub lower: u64,
    pub upper: u64,
    pub size: usize,
    /// Raises the options' alignment for this block.
    pub alignment: usize,
    /// If this is not 0, the block is placed at `fixed_offset`.
    pub is_fixed: u64,
    pub fixed_offset: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_plan_options {
    pub struct_size: usize,
    /// The least alignment of every block; 256 by default.
    pub alignment: usize,
    /// Stop at the first plan that fits in this. By default, look for the lowest.
    pub capacity: usize,
    /// How long to search; ten seconds by default.
    pub timeout_ms: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_plan_result {
    pub struct_size: usize,
    /// The bytes that the plan needs.
    pub height: usize,
    /// The most bytes that are live at once.
    pub lower_bound: usize,
    /// 1 if it is proven that no plan is lower, or else 0.
    pub optimal: u64,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_lifetime {}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_plan_options {}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_plan_result {}

/// Writes to `offsets` a place for each of up to 4,000,000 blocks, so that no two that are live
/// together overlap. Errors name a block by its index. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_plan(
    blocks: *const da_lifetime,
    count: usize,
    options: *const da_plan_options,
    offsets: *mut usize,
    result: *mut da_plan_result,
) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        da_plan_result::check_size(result, "result")?;
        if count > 0 {
            given(NonNull::new(offsets), "offsets")?;
        }
        let plan =
            planner(da_plan_options::read_options(options)?)?.plan(&trace(blocks, count)?)?;
        for (at, block) in plan.trace().blocks().iter().enumerate() {
            offsets.add(at).write(block.offset().unwrap_or(0));
        }
        let (height, lower_bound, optimal) =
            (plan.height(), plan.lower_bound(), plan.is_optimal().into());
        da_plan_result { struct_size: 0, height, lower_bound, optimal }.write(result, "result")
    })
}

fn planner(options: da_plan_options) -> Result<Planner> {
    let mut planner = Planner::new().alignment(alignment(options.alignment)?.unwrap_or_default());
    if options.capacity > 0 {
        planner = planner.capacity(options.capacity);
    }
    if options.timeout_ms > 0 {
        planner = planner.timeout(Duration::from_millis(options.timeout_ms));
    }
    Ok(planner)
}

/// # Safety
/// `blocks` is null, or an array of `count` structs, each of the size that it gives.
unsafe fn trace(blocks: *const da_lifetime, count: usize) -> Result<Trace> {
    if count > Trace::MAX_BLOCKS {
        let most = Trace::MAX_BLOCKS;
        return Err(error!(InvalidInput, "a plan can have at most {most} blocks, not {count}"));
    }
    let lifetime = |at: usize| {
        // SAFETY: the caller's promise. The earlier blocks had our size, so this one starts here.
        let block = unsafe { da_lifetime::read(blocks.wrapping_add(at), "blocks")? };
        let mut lifetime = Lifetime::new(at.to_string(), block.lower..block.upper, block.size);
        if let Some(alignment) = alignment(block.alignment)? {
            lifetime = lifetime.with_alignment(alignment);
        }
        Ok(if block.is_fixed != 0 { lifetime.with_offset(block.fixed_offset) } else { lifetime })
    };
    Trace::new((0..count).map(lifetime).collect::<Result<Vec<_>>>()?)
}
