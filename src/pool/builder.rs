//! Making a pool.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::Pool;
use super::handle::Shared;
use super::index::Index;
use super::memory::Pages;
use super::state::State;
use crate::device::{Device, poison};
use crate::error::Result;

/// Options for a [`Pool`].
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder {
    device: Box<dyn Device>,
    limit: Option<usize>,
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
        PoolBuilder { device: Box::new(device), limit: None, tracking: false }
    }
}

impl PoolBuilder {
    /// Bounds the held bytes.
    ///
    /// At the limit the pool returns the pages under free ranges and goes on. A request fails only
    /// if the pages that live blocks touch, plus its own, exceed the limit, or if addresses run out.
    /// A block reaches to the next multiple of the device's alignment.
    ///
    /// On a device that cannot return pages (one without a [`page_size`](Device::page_size)), the
    /// pool uses the first `bytes` bytes, and a request fails if no free range there is long enough.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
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
        let Self { mut device, limit, tracking } = self;
        // Any stream may get the memory, so earlier work on it has to be over.
        device.stream().map_or(Ok(()), |stream| stream.synchronize())?;
        let pages = Pages::new(&mut device, limit.unwrap_or(usize::MAX))?;
        let (data, alignment) = (device.data(), device.alignment());
        let state = State {
            index: Index::new(data.position(), alignment.outward(0..pages.ceiling).end),
            pages,
            counts: Default::default(),
            lanes: Default::default(),
            tails: BTreeMap::new(),
            captured: Vec::new(),
            ledger: Default::default(),
            poisoned_to: 0,
        };
        let always_slow = tracking || poison::ENABLED || device.stream().is_some();
        Ok(Pool::over(Arc::new(Shared {
            slow: AtomicBool::new(always_slow),
            always_slow,
            tracking,
            gap: poison::gap(&device, limit.is_some()),
            data,
            base: data.position(),
            alignment,
            state: Mutex::new(state),
            device,
        })))
    }
}
