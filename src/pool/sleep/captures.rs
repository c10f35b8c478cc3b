//! Keeping a sleep's copies out of graphs.
//!
//! A sleep or a wake is refused during a capture. If another thread begins one when the work is half
//! done, the work waits for that to end, and then goes on.

#![forbid(unsafe_code)]

use crate::device::{Device, GraphRecord, Steady};
use crate::error::{ErrorKind, Result, error};
use crate::sync::Backoff;

/// Keeps captures from beginning, and fails during one, which the device's stream could join.
pub fn outside_captures(device: &dyn Device) -> Result<Option<Steady<'_>>> {
    let Some(stream) = device.stream() else { return Ok(None) };
    let steady = stream.hold_off_captures();
    if GraphRecord::any_can_reach(stream) || stream.raw().is_capturing() {
        let id = device.id();
        return Err(error!(Capturing, "{id}: a pool cannot sleep or wake during graph capture"));
    }
    Ok(Some(steady))
}

/// Runs `step`, and again after each capture of another thread's that has interrupted it.
pub fn between_captures(mut step: impl FnMut() -> Result<()>) -> Result<()> {
    loop {
        let before = lull();
        let outcome = step();
        let is_interrupted = outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Capturing)
            && (before.is_none() || lull() != before)
            && GraphRecord::of_this_thread().is_empty();
        if !is_interrupted {
            return outcome;
        }
        while lull().is_none() {
            Backoff::long().pause();
        }
    }
}

/// Names the present time without captures. `None` during one.
fn lull() -> Option<u64> {
    #[cfg(feature = "cuda")]
    return crate::device::cuda::Announcement::lull();
    #[cfg(not(feature = "cuda"))]
    Some(0)
}
