//! Captures of CUDA graphs.

use std::mem::MaybeUninit;

use device_arena::pool::Capture;

use super::boundary::{cleared, given};
use super::handles::{create, destroy};
use super::pool::da_pool;
use super::status::{da_status, guarded};

/// A graph capture that is under way.
pub struct da_capture {
    _capture: Capture,
}

/// Call this just before cudaStreamBeginCapture. `memory` is the child pool, made with
/// `for_graphs`, that the graph's blocks will come from.
///
/// Until da_capture_end, whatever would wait for the whole GPU, and so ruin the capture, fails with
/// DA_CAPTURING instead. That holds for every thread, the one of `trim_after_ms` included.
#[unsafe(no_mangle)]
pub extern "C" fn da_capture_begin(
    memory: Option<&da_pool>,
    capture: Option<&mut MaybeUninit<*mut da_capture>>,
) -> da_status {
    guarded(|| {
        let (result, memory) = (cleared(capture, "capture")?, &given(memory, "memory")?.pool);
        *result = create(da_capture { _capture: memory.begin_capture()? });
        Ok(())
    })
}

/// Call this just after cudaStreamEndCapture. It destroys the handle. Blocks of other pools of the
/// family that were freed on the captured streams stay live until the graph's pool is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_capture_end(capture: *mut da_capture) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(capture, "capture") })
}

/// Promises that every capture which uses the family's blocks will have a da_capture_begin. Outside
/// those, a free then makes no driver call, where it would otherwise ask about its stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_announce_all_captures(pool: Option<&da_pool>) -> da_status {
    // SAFETY: the caller's promise.
    guarded(|| given(pool, "pool").map(|pool| unsafe { pool.pool.announce_all_captures() }))
}
