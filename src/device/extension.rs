//! What a device may do beyond the [`Device`](super::Device) trait.

use std::ops::Range;

/// Optional abilities of a device, from [`Device::extension`](super::Device::extension). Each
/// method has a default that declines, and later versions may add more.
///
/// # Safety
/// Each method does what it says, and keeps the device's own promises.
pub unsafe trait Extension: Sync {
    /// Makes [`commit`](super::Device::commit) refuse ranges that end after `end`, until the next
    /// call. An arena lends out its device, and keeps its limit so.
    ///
    /// # Safety
    /// The caller is the device's allocator.
    unsafe fn confine(&self, end: usize) {
        let _ = end;
    }

    /// Makes `range` read as zeros without giving memory to pages that have none yet. False if
    /// the caller has to fill it instead.
    ///
    /// # Safety
    /// The range is held, and nothing else refers to it.
    unsafe fn zero_sparingly(&self, range: Range<usize>) -> bool {
        let _ = range;
        false
    }

    /// A hint that `range` came to be held page by page, and would be faster on larger pages.
    /// Its contents and addresses stay.
    fn consolidate(&self, range: Range<usize>) {
        let _ = range;
    }
}
