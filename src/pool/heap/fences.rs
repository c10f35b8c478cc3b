//! Asking the driver, with no lock taken, which freed ranges it has finished with.

#![forbid(unsafe_code)]

use super::lanes::Fence;
use super::state::{Heap, State};
use crate::device::Stream;
use crate::error::{ErrorKind, Result};

/// What to do about a fence that the device has not passed.
#[derive(Clone, Copy)]
pub enum Settle<'a> {
    /// Nothing.
    Poll,
    /// Have this stream wait for it, and give that stream the ranges. The host goes on.
    Behind(&'a Stream),
    /// Wait for it on the host.
    Wait,
}

impl Heap {
    /// Makes the ranges that wait on streams usable, as far as `how` can. A stream that is being
    /// captured is left alone.
    pub fn settle(&self, how: Settle<'_>) -> Result<()> {
        if self.device.device.stream().is_none() {
            return Ok(());
        }
        // An older seal has to pass before what its lane has gathered since can be sealed.
        if self.settle_sealed(how)? {
            self.settle_sealed(how)?;
        }
        let _empty = self.with(|state| state.lanes.prune(&state.index));
        Ok(())
    }

    /// True if any ranges became usable.
    fn settle_sealed(&self, how: Settle<'_>) -> Result<bool> {
        let (mut any, mut result) = (false, Ok(()));
        for (id, mut fences) in self.with(|state| state.lanes.questions(&state.index)) {
            let mut passes = |fence| passed(fence, how).map_err(|error| result = Err(error));
            let all = fences.iter_mut().all(|fence| passes(fence) == Ok(true));
            let _passed = self.with(|State { lanes, index, .. }| {
                if !all {
                    lanes.keep_waiting(id, &mut fences);
                    return Vec::new();
                }
                any = true;
                let stream = if let Settle::Behind(stream) = how { Some(stream) } else { None };
                let list = lanes.list_for(index, stream);
                lanes.pass(index, id, list)
            });
        }
        result.map(|()| any)
    }

    /// Whatever `work` gives is dropped outside the lock.
    fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        work(&mut self.state.lock())
    }
}

fn passed(fence: &mut Fence, how: Settle<'_>) -> Result<bool> {
    let raw = fence.stream.raw();
    match how {
        Settle::Behind(stream) if *stream == fence.stream => Ok(true),
        _ if raw.is_capturing() => Ok(false),
        Settle::Behind(stream) => match stream.raw().wait_for(&fence.stream) {
            Err(error) if error.kind() == ErrorKind::Capturing => Ok(false),
            other => other.map(|()| true),
        },
        Settle::Poll | Settle::Wait => {
            let event = match &mut fence.event {
                Some(event) => event,
                none => none.insert(raw.record()?),
            };
            if let Settle::Wait = how { event.wait().map(|()| true) } else { event.is_done() }
        }
    }
}
