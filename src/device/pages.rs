//! What all devices share: the steps of growth, the errors at its end, and claiming addresses.

#![forbid(unsafe_code)]

use std::sync::Mutex;

use super::DeviceId;
use crate::align::Alignment;
use crate::error::{Result, Size, error};
use crate::sync::ForkDelay;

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

/// Claims one of so many `parts` of `most` bytes of addresses or, where the system has fewer, of
/// what it has left, so that the rest of the process can go on allocating. Dropping a `T` gives its
/// addresses back.
pub(crate) fn claim_share<T>(
    most: usize,
    parts: usize,
    unit: Alignment,
    claim: impl Fn(usize) -> Result<T>,
) -> Result<T> {
    // The search takes all the addresses that it finds, which would mislead one beside it.
    static SEARCH: Mutex<()> = Mutex::new(());
    let mut size = most;
    let claimed = {
        let _no_fork = ForkDelay::new();
        let _alone = SEARCH.lock();
        loop {
            match claim(size) {
                Ok(least) if size < 2 * unit.get() => break Ok(least),
                Ok(all) => {
                    drop(all);
                    break claim(unit.round_down(size / parts).max(unit.get()));
                }
                Err(error) if size <= unit.get() => break Err(error),
                Err(_) => size = unit.round_down(size - size / 8 - 1).max(unit.get()),
            }
        }
    };
    if size < most {
        tracing::debug!(available = size, "address space is short: claiming a share of it");
    }
    claimed
}
