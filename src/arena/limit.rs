//! The arena's limit.

use super::Arena;
use crate::device::Device;
use crate::error::{Result, Size, error};

impl<D: Device> Arena<D> {
    /// Bounds the used bytes, and returns the pages that lie wholly beyond the limit.
    ///
    /// That can fail if the arena or its device already holds more, for the reasons that
    /// [`set_limit`](Self::set_limit) lists. Every request and every scope then tries again, and
    /// fails with that error for as long as the pages stay. `set_limit` gives the error at once.
    #[must_use]
    pub fn with_limit(mut self, bytes: usize) -> Self {
        self.store_limit(bytes);
        self.try_to_meet_limit();
        self
    }

    /// Moves the limit, and returns the pages that lie wholly beyond it.
    ///
    /// ```
    /// use device_arena::{Arena, CpuDevice};
    ///
    /// let mut arena = Arena::new(CpuDevice::new()?);
    /// arena.alloc(90 << 20)?;
    /// assert_eq!(arena.set_limit(16 << 20).unwrap_err().live(), Some(arena.used_bytes()));
    /// arena.reset();
    /// arena.set_limit(16 << 20)?;
    /// assert_eq!(arena.held_bytes(), 16 << 20);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfMemory` if more is in use, or as [`trim`](Self::trim). The limit is then as it was.
    pub fn set_limit(&mut self, bytes: usize) -> Result<()> {
        self.check_used(bytes)?;
        self.return_beyond(bytes)?;
        self.store_limit(bytes);
        self.set_over_limit(false);
        Ok(())
    }

    fn store_limit(&mut self, bytes: usize) {
        (self.limit, self.confines) = (Some(bytes), true);
        self.confine(bytes);
    }

    /// Keeps `arena.device().commit(..)` from going round the limit.
    pub(super) fn confine(&self, end: usize) {
        // SAFETY: this arena owns the device.
        unsafe { self.device().confine(end) };
    }

    fn set_over_limit(&self, is_over: bool) {
        self.is_over_limit.set(is_over);
        self.update_end();
    }

    /// Returns the pages beyond the limit. If that fails, the next request gets the error.
    #[cold]
    pub(super) fn try_to_meet_limit(&mut self) {
        let Some(limit) = self.limit else { return };
        let met = self.return_beyond(limit).and_then(|()| self.check_used(limit));
        self.set_over_limit(met.is_err());
    }

    /// Fails while the arena holds pages beyond its limit that it cannot return.
    #[inline]
    pub(super) fn check_limit(&self) -> Result<()> {
        if self.is_over_limit.get() { self.meet_limit_beside_blocks() } else { Ok(()) }
    }

    #[cold]
    fn meet_limit_beside_blocks(&self) -> Result<()> {
        let Some(limit) = self.limit else { return Ok(()) };
        self.check_used(limit)?;
        self.trim_to(limit)?;
        self.check_held(limit)?;
        self.set_over_limit(false);
        Ok(())
    }

    /// Returns the free pages beyond `bytes`, also those of a bundle that lies across it.
    fn return_beyond(&mut self, bytes: usize) -> Result<()> {
        let used = self.used_bytes();
        let keep = bytes.max(used);
        if self.held_bytes() <= keep {
            return Ok(());
        }
        if self.device().first_bundle().is_some() {
            self.check_ready()?;
            // Even if the device panics, nothing after the cursor may go on counting as held.
            self.held.set(used);
            self.update_end();
            // Only the device's own trim can cut a bundle. It needs `&mut`, so no block exists.
            let cut = self.memory.device.trim(keep);
            self.held.set(self.device().size());
            self.update_end();
            cut?;
        }
        self.trim_to(keep)?;
        self.check_held(keep)
    }

    fn check_used(&self, limit: usize) -> Result<()> {
        let (id, used) = (self.device().id(), self.used_bytes());
        if used <= limit {
            return Ok(());
        }
        let error = error!(
            OutOfMemory,
            "{id}: cannot lower the limit to {}: the arena uses {}; reset it first",
            Size(limit),
            Size(used)
        );
        Err(error.with_sizes(limit, Some(used), Some(limit)))
    }

    /// Fails if a trim has left a whole page beyond `limit`, as it does in a bundle.
    fn check_held(&self, limit: usize) -> Result<()> {
        let Some(page) = self.device().page_size() else { return Ok(()) };
        let (id, held) = (self.device().id(), self.held_bytes());
        if held.saturating_sub(limit) < page.get() {
            return Ok(());
        }
        let error = error!(
            OutOfMemory,
            "{id}: cannot lower the limit to {}: the device still holds {}; call `set_limit`",
            Size(limit),
            Size(held)
        );
        Err(error.with_sizes(limit, Some(self.used_bytes()), Some(limit)))
    }
}
