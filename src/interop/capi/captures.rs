//! Captures of CUDA graphs.

use std::mem::MaybeUninit;

use super::boundary::{cleared, create, destroy, given};
use super::pool::da_pool;
use super::status::{da_status, guarded};
use crate::error::error;
use crate::pool::Pool;

/// A graph capture that is under way.
pub struct da_capture {
    #[cfg(feature = "cuda")]
    _announced: Option<crate::device::cuda::Announcement>,
    memory: Pool,
}

impl Drop for da_capture {
    fn drop(&mut self) {
        self.memory.keep_captured();
    }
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
        let (result, memory) =
            (cleared(capture, "capture")?, given(memory, "memory")?.pool.clone());
        if !memory.is_for_graphs() {
            return Err(error!(InvalidInput, "a capture needs a child pool with `for_graphs`"));
        }
        *result = create(da_capture {
            #[cfg(feature = "cuda")]
            _announced: (memory.device().stream().and_then(crate::Stream::downcast_ref))
                .map(crate::device::cuda::Queue::announce_capture),
            memory,
        });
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
