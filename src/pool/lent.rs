//! The device as [`Pool::device`](super::Pool::device) lends it out.

use std::ops::Range;

use super::shared::Core;
use crate::device::pages::check_capacity;
use crate::device::{Device, forward_device};
use crate::error::Result;

// SAFETY: everything goes to the pool's device, but for what would go round the limit. `release`
// is left to do nothing, since only the pool can know which pages are free.
unsafe impl Device for Core {
    forward_device!(all but pages, self => self.device());

    fn commit(&self, range: Range<usize>) -> Result<()> {
        check_capacity(self.id(), range.end, self.capacity())?;
        self.warm(range)
    }
}
