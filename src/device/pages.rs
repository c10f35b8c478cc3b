//! What all devices share: the steps of growth, and the errors at its end.

#![forbid(unsafe_code)]

use super::DeviceId;
use crate::align::Alignment;
use crate::error::{Result, Size, error};

/// 2 MiB: a huge page on the host, and the unit of a GPU's mappings.
pub(crate) const HUGE_PAGE: Alignment = Alignment::from_log2(21);

/// A comfortable end for growth that must reach `end`: a power of two while that is small, and
/// then a whole number of huge pages.
pub(crate) fn round_growth(end: usize) -> usize {
    if end < HUGE_PAGE.get() { end.next_power_of_two() } else { HUGE_PAGE.outward(0..end).end }
}

/// The error that every device gives for growth beyond its capacity.
pub(crate) fn check_capacity(id: DeviceId, size: usize, capacity: usize) -> Result<()> {
    if size > capacity {
        let (wanted, most) = (Size(size), Size(capacity));
        let error = error!(OutOfMemory, "{id}: cannot reserve {wanted}: the capacity is {most}");
        return Err(error.with_sizes(size, None, None));
    }
    Ok(())
}

/// The error for growth past the end that [`Device::confine`](super::Device::confine) set.
pub(crate) fn check_confinement(id: DeviceId, size: usize, end: usize) -> Result<()> {
    if size > end {
        let (wanted, most) = (Size(size), Size(end));
        let error = error!(OutOfMemory, "{id}: cannot reserve {wanted}: the limit is {most}");
        return Err(error.with_sizes(size, None, Some(end)));
    }
    Ok(())
}
