//! Making a pool.

use std::sync::Arc;
use std::time::Duration;

use super::handle::Pool;
use super::idle::Timer;
use super::shared::Core;
use crate::device::Device;
use crate::error::Result;

/// Options for a [`Pool`].
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder {
    device: Box<dyn Device>,
    limit: Option<usize>,
    trim_after: Option<Duration>,
    tracking: bool,
}

impl Pool {
    /// A pool over `device`, without a limit.
    ///
    /// # Errors
    /// As [`PoolBuilder::build`].
    pub fn new(device: impl Device + 'static) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts with the default options.
    pub fn builder(device: impl Device + 'static) -> PoolBuilder {
        PoolBuilder { device: Box::new(device), limit: None, trim_after: None, tracking: false }
    }
}

impl PoolBuilder {
    /// Bounds the held bytes.
    ///
    /// At the limit the pool returns the pages under free ranges and goes on. A request fails only
    /// if the pages that live blocks touch, plus its own, exceed the limit, or if addresses run
    /// out. A block reaches to the next multiple of the device's alignment.
    ///
    /// On a device that cannot return pages (one without a [`page_size`](Device::page_size)), the
    /// pool uses the first `bytes` bytes, and a request fails if no free range there is long
    /// enough.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Returns free pages once they have gone unused for `idle`, or at most half as long again,
    /// whether or not the rest of the pool is busy. Off by default.
    ///
    /// A thread does this, and a forked child gets its own. On a GPU each return waits for the
    /// device, which must not happen while a stream that the pool has never seen is being captured.
    pub fn trim_after(mut self, idle: Duration) -> Self {
        self.trim_after = Some(idle);
        self
    }

    /// Whether each block remembers where it was allocated, for [`Pool::report`]. This takes
    /// microseconds for each block.
    pub fn tracking(mut self, tracking: bool) -> Self {
        self.tracking = tracking;
        self
    }

    /// Makes the pool. It starts with the memory that the device has reserved, up to the limit.
    ///
    /// # Errors
    /// `Capturing` or `System` if the device cannot finish its queued work or return pages.
    pub fn build(self) -> Result<Pool> {
        let Self { device, limit, trim_after, tracking } = self;
        // Any stream may get the memory, so earlier work on it has to be over.
        device.stream().map_or(Ok(()), |stream| stream.synchronize())?;
        let core = Arc::new(Core::new(device, limit.unwrap_or(usize::MAX), tracking)?);
        let timer = trim_after.filter(|_| core.paged).map(|idle| Timer::start(&core, idle));
        Ok(Pool::over(core, timer.transpose()?))
    }
}
