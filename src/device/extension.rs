//! What a device may do beyond the [`Device`](super::Device) trait.

use std::ops::Range;

use super::Stream;
use super::strided::StridedCopy;
use crate::error::{Result, error};

/// Optional abilities of a device, from [`Device::extension`](super::Device::extension). Each
/// method has a default that declines, and later versions may add more.
///
/// # Safety
/// Each method does what it says, and keeps the device's own promises.
pub unsafe trait Extension: Sync {
    /// Lets kernels and copies on GPU `index` use the memory at the same addresses: what is held
    /// now, and all later growth. Returning pages then waits for that GPU too.
    ///
    /// # Errors
    /// `Unavailable` if that GPU is missing, or cannot reach this memory; `System`.
    fn allow_peer(&self, index: usize) -> Result<()> {
        Err(error!(Unavailable, "this device cannot share its memory with GPU {index}"))
    }

    /// The memory that the process may really use, where that is not simply the capacity.
    fn memory(&self) -> Option<usize> {
        None
    }

    /// Makes [`commit`](super::Device::commit) refuse ranges that end after `end`, until the next
    /// call. An arena lends out its device, and this keeps the borrower within the arena's limit.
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

    /// Where the lowest *bundle* starts, if there is one. A bundle is pages that
    /// [`reserve`](super::Device::reserve) took as one, which is quicker; `commit` makes none.
    ///
    /// [`release`](super::Device::release) returns a bundle only if all of it is in the range, and
    /// otherwise it stays held. [`trim`](super::Device::trim) can cut one.
    fn first_bundle(&self) -> Option<usize> {
        None
    }

    /// As [`read`](super::Device::read) for each offset and target, with one wait for them all.
    /// False if the caller has to read them one by one instead.
    ///
    /// # Safety
    /// As that, for each.
    #[doc(hidden)]
    unsafe fn read_many(&self, runs: &mut [(usize, &mut [u8])], stream: &Stream) -> Result<bool> {
        let _ = (runs, stream);
        Ok(false)
    }

    /// The same for [`write`](super::Device::write).
    ///
    /// # Safety
    /// As that, for each.
    #[doc(hidden)]
    unsafe fn write_many(&self, runs: &[(usize, &[u8])], stream: &Stream) -> Result<bool> {
        let _ = (runs, stream);
        Ok(false)
    }

    /// Makes a whole strided copy in a fixed number of driver calls. False if the caller has to
    /// copy run by run instead. Only this crate's devices can read the request.
    ///
    /// # Safety
    /// As [`write_from`](super::Device::write_from), for each run on a device.
    #[doc(hidden)]
    unsafe fn copy_strided(&self, copy: StridedCopy<'_>) -> Result<bool> {
        let _ = copy;
        Ok(false)
    }
}
