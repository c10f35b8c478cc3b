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

/// Call this just after cudaStreamEndCapture. It destroys the handle. Blocks of other pools that
/// were freed or prepared on the captured streams stay live until the graph's pool is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_capture_end(capture: *mut da_capture) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(capture, "capture") })
}

/// Has the pool's family reuse memory only where PyTorch's CUDA allocator would. Call this before the
/// first request. Freed memory then reaches another stream, or a pool for graphs, only after a wait
/// for the whole GPU, and the streams of a capture share none. A child with `for_graphs` keeps its
/// free pages from its first capture on.
///
/// Every capture that uses the family's blocks must have a da_capture_begin, since a free no longer
/// asks the driver about its stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_use_pytorch_rules(pool: Option<&da_pool>) -> da_status {
    // SAFETY: the caller's promise.
    guarded(|| given(pool, "pool").map(|pool| unsafe { pool.pool.use_pytorch_rules() }))
}
