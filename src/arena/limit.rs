//! The arena's limit.

use super::Arena;
use crate::device::Device;
use crate::error::{Result, Size, error};

impl<D: Device> Arena<D> {
    /// Bounds the used bytes, and returns the free pages that lie wholly beyond the limit. Blocks
    /// that are live beyond it stay so; [`set_limit`](Self::set_limit) makes that an error.
    #[must_use]
    pub fn with_limit(mut self, bytes: usize) -> Self {
        if let Err(error) = self.impose(bytes) {
            tracing::warn!(%error, "the arena keeps pages beyond its limit");
        }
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
        let (id, used) = (self.device().id(), self.used_bytes());
        if used > bytes {
            let (limit, live) = (Size(bytes), Size(used));
            let error = error!(
                OutOfMemory,
                "{id}: cannot lower the limit to {limit}: the arena uses {live}; reset it first"
            );
            return Err(error.with_sizes(bytes, Some(used), Some(bytes)));
        }
        self.return_beyond(bytes)?;
        self.impose(bytes)
    }

    fn impose(&mut self, bytes: usize) -> Result<()> {
        (self.limit, self.confines) = (Some(bytes), true);
        self.confine(bytes);
        self.update_end();
        self.return_beyond(bytes)
    }

    fn return_beyond(&mut self, bytes: usize) -> Result<()> {
        if self.device().size() <= bytes {
            return Ok(());
        }
        // Only the device's own trim can cut a bundle, and `&mut self` means that no block exists.
        let keep = bytes.max(self.used_bytes());
        let bundle = self.device().first_bundle();
        let cut = bundle.map_or(Ok(()), |_| self.memory.device.trim(keep));
        self.trim_to(bytes).and(cut)
    }

    /// Keeps `arena.device().commit(..)` from going round the limit.
    pub(super) fn confine(&self, end: usize) {
        // SAFETY: this arena owns the device.
        unsafe { self.device().confine(end) };
    }
}
