//! The arena's slow path: growth, failure, and giving memory back.

use super::Arena;
use super::bump::State;
use crate::align::Alignment;
use crate::device::pages::round_growth;
use crate::device::{Device, poison};
use crate::error::{Error, ErrorKind, Result, Size, error};

/// An arena doubles up to this size. Beyond it, slack costs more than steps do, and it grows by
/// this much or by a quarter.
const DOUBLING_ENDS: usize = 32 << 20;
const LEAST_GROWTH: usize = 64 << 10;

impl<D: Device> Arena<D> {
    /// Carves a block that the fast path would not, and gives its position.
    #[cold]
    #[inline(never)]
    pub(super) fn carve_slowly(&self, len: usize, alignment: Alignment) -> Result<usize> {
        self.check_limit()?;
        self.while_shut(|| {
            self.carve(len, alignment)
                .inspect_err(|error| tracing::warn!(%error, "arena allocation failed"))
        })
    }

    /// Refuses every request until the state is set again.
    #[inline]
    pub(super) fn shut(&self) {
        self.state.set(State::Busy);
        self.end.set(0);
    }

    /// If `work` panics the arena stays shut, which is safe, until it is reset.
    fn while_shut<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.check_ready()?;
        self.shut();
        let result = work();
        self.state.set(State::Ready);
        self.update_end();
        result
    }

    fn carve(&self, len: usize, alignment: Alignment) -> Result<usize> {
        let (device, base) = (&self.memory.device, self.memory.base);
        let overflow = || {
            error!(
                Overflow,
                "{}: cannot allocate {len} bytes at alignment {alignment}: the size overflows",
                device.id()
            )
        };
        let block = alignment.place(self.cursor.get(), len).ok_or_else(overflow)?;
        if len == 0 {
            return Ok(block.start);
        }
        let padded = block.end.checked_add(poison::gap(device, self.limit.is_some()));
        let next = padded.and_then(|end| self.alignment.round_up(end)).ok_or_else(overflow)?;

        let needed = block.end - base;
        if needed > self.held.get().min(self.limit.unwrap_or(usize::MAX)) {
            self.grow(needed, len)?;
        }
        let following = self.offset(next.saturating_add(self.alignment.get()));
        poison::forbid(self.memory.data, self.used_bytes()..following);
        poison::allow(self.memory.data, block.start - base..needed);
        self.cursor.set(next);

        Ok(block.start)
    }

    #[inline]
    pub(super) fn check_ready(&self) -> Result<()> {
        match self.state.get() {
            State::Ready => Ok(()),
            State::Busy => Err(scope_open()),
            State::Unjoined => {
                self.memory.streams.iter().try_for_each(|streams| streams.join().map(drop))?;
                self.state.set(State::Ready);
                Ok(())
            }
        }
    }

    fn grow(&self, needed: usize, len: usize) -> Result<()> {
        let device = &self.memory.device;
        let (bound, most, advice) = match self.limit {
            Some(limit) if limit <= device.capacity() => ("limit", limit, ""),
            _ => ("capacity", device.capacity(), "; build the device with a larger capacity"),
        };
        if needed > most {
            let (id, wanted, used) = (device.id(), Size(len), self.used_bytes());
            let error = error!(
                OutOfMemory,
                "{id}: cannot allocate {wanted}: the arena uses {}, and its {bound} is {}{advice}",
                Size(used),
                Size(most)
            );
            return Err(error.with_sizes(len, Some(used), advice.is_empty().then_some(most)));
        }
        let from = device.size();
        if needed > from {
            let step = from.clamp(LEAST_GROWTH, DOUBLING_ENDS).max(from / 4);
            let ample = round_growth(needed.max(from + step)).min(most);
            // The slack is a convenience, and must not be the reason for a failure.
            let grown = device.commit(from..ample).or_else(|_| device.commit(from..needed));
            grown.map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => error.with_sizes(len, Some(self.used_bytes()), None),
                _ => error,
            })?;
            tracing::debug!(device = %device.id(), from, to = device.size(), "arena grew");
        }
        self.held.set(device.size());
        Ok(())
    }

    /// Returns to the system every page that no live block touches, but for a
    /// [bundle](crate::device::Device::first_bundle) that one does.
    ///
    /// # Errors
    /// `ScopeOpen` while a scope is open; otherwise as [`Device::release`].
    pub fn trim(&self) -> Result<()> {
        self.trim_to(0)
    }

    /// As [`trim`](Self::trim), but the first `keep` bytes stay held if they are.
    ///
    /// # Errors
    /// As [`trim`](Self::trim).
    pub fn trim_to(&self, keep: usize) -> Result<()> {
        let device = &self.memory.device;
        self.while_shut(|| {
            let (from, used, capacity) = (device.size(), self.used_bytes(), device.capacity());
            // Even if the device panics, nothing after the cursor may go on counting as held.
            self.held.set(used);
            // SAFETY: no block lies after the cursor, and growth commits before it carves.
            let released = unsafe { device.release(keep.clamp(used, capacity)..capacity) };
            self.held.set(device.size());
            self.warm.set(self.warm.get().min(self.memory.base + self.held.get()));
            tracing::debug!(device = %device.id(), from, to = self.held.get(), "arena trimmed");
            released
        })
    }
}

#[cold]
fn scope_open() -> Error {
    error!(
        ScopeOpen,
        "the arena has an open scope: use the scope, or allocate results before opening it"
    )
}
