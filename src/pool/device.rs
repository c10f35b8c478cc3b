//! The device that [`Pool::device`](super::Pool::device) gives: the pool's own, except that `commit`
//! stays within the limit and `release` does nothing.

use std::ops::Range;
use std::sync::Arc;

use super::serving::PoolState;
use crate::device::pages::check_capacity;
use crate::device::{Device, forward_device};
use crate::error::{Result, Size, error};
use crate::lender::PoolId;

pub(super) struct LentDevice(pub Arc<PoolState>);

// SAFETY: everything goes to the pool's device, but for what would go round the limit. `release`
// is left to do nothing, since only the pool can know which pages are free.
unsafe impl Device for LentDevice {
    forward_device!(all but pages, self => self.0.lender.device());

    fn commit(&self, range: Range<usize>) -> Result<()> {
        check_capacity(self.id(), range.end, self.capacity())?;
        let (pool, len) = (&self.0, range.len());
        pool.sleep.check()?;
        if pool.lender.warm(pool.id, range)? {
            return Ok(());
        }
        let (id, (held, _), limit) =
            (self.id(), pool.lender.held(PoolId::ROOT), pool.tightest_limit());
        let error = error!(
            OutOfMemory,
            "{id}: cannot commit {}: the pool holds {}, and its limit is {}",
            Size(len),
            Size(held),
            Size(limit)
        );
        let error = error.with_sizes(len, Some(pool.stats().live_bytes()), Some(limit));
        Err(error.temporary(pool.could_fit(len)))
    }
}
