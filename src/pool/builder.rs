//! Making a pool.

use std::sync::Arc;
use std::time::Duration;

use super::core::{Core, Family};
use super::handle::Pool;
use super::idle::Timer;
use super::serving::PoolState;
use crate::device::Device;
use crate::error::{Result, error};
use crate::lender::{Lender, memory_of};

/// Options for a [`Pool`].
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder {
    device: Box<dyn Device>,
    limit: Limit,
    trim_after: Option<Duration>,
    tracking: bool,
}

#[derive(Debug)]
enum Limit {
    Bytes(usize),
    Share(f64),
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
        PoolBuilder {
            device: Box::new(device),
            limit: Limit::Bytes(usize::MAX),
            trim_after: None,
            tracking: false,
        }
    }

    /// The memory that the process may really use: its cgroup's limit or else the machine's memory,
    /// or the GPU's. For memory that is wrapped, its size.
    pub fn device_memory(&self) -> usize {
        memory_of(self.state().lender.device())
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
        self.limit = Limit::Bytes(bytes);
        self
    }

    /// Sets the [limit](Self::limit) to a share, above 0 and up to 1, of the
    /// [memory that the process may use](Pool::device_memory).
    pub fn limit_share(mut self, share: f64) -> Self {
        self.limit = Limit::Share(share);
        self
    }

    /// Returns free pages once they have gone unused for `idle`, or at most half as long again,
    /// whether or not the rest of the pool is busy. Off by default.
    ///
    /// A thread does this. It takes no signal, and has ended by the time the last `Pool` is dropped.
    /// A forked child starts its own when it first allocates. On a GPU each return waits for the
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
    /// `InvalidInput` for a share that is out of range. `Capturing` or `System` if the device cannot
    /// finish its queued work or return pages.
    pub fn build(self) -> Result<Pool> {
        let Self { device, limit, trim_after, tracking } = self;
        // Any stream may get the memory, so earlier work on it has to be over.
        device.stream().map_or(Ok(()), |stream| stream.synchronize())?;
        let limit = match limit {
            Limit::Bytes(bytes) => bytes,
            Limit::Share(share) if share > 0.0 && share <= 1.0 => {
                (memory_of(&*device) as f64 * share) as usize
            }
            Limit::Share(share) => {
                return Err(error!(
                    InvalidInput,
                    "a limit's share is above 0 and up to 1, not {share}"
                ));
            }
        };
        let state = Arc::new(PoolState::root(Lender::new(device, limit)?, limit));
        state.note_limit(limit);
        let idle = trim_after.filter(|_| state.lender.paging.can_release());
        let timer = idle.map(|idle| Timer::start(&state.lender, idle)).transpose()?;
        let core = Arc::new(Core::new(state, Arc::new(Family::new(timer)), None, tracking));
        core.heaps.open(&core.state, core.stream.as_ref())?;
        Ok(Pool { core })
    }
}
