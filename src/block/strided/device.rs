//! The strided copy where the host cannot reach one side, or either.

use super::{BlockView, host};
use crate::device::strided::{Ends, StridedCopy};
use crate::device::{Device, Steady, Stream};
use crate::error::Result;
use crate::shape::Walk;

/// Up to this many runs, a driver call for each costs less than a kernel and its buffer do.
const FEW_RUNS: usize = 8;

/// A block whose device may be able to make a whole strided copy at once.
pub(super) struct OnDevice<'a> {
    block: BlockView<'a>,
    device: &'a dyn Device,
    stream: &'a Stream,
    _steady: Steady<'a>,
}

// Each copy gives false, with nothing written, if the device declines it.
impl<'a> OnDevice<'a> {
    /// Orders the block's stream after the work on it. `None` if `walk` is to go run by run.
    pub fn prepare(block: &'a BlockView<'_>, walk: &Walk) -> Result<Option<Self>> {
        let backing = block.backing();
        match backing.streams() {
            Some(streams) if walk.runs() > FEW_RUNS => {
                let (stream, _steady) = (&streams.own, streams.admit(&streams.own)?);
                Ok(Some(Self { block: block.view(), device: backing.device(), stream, _steady }))
            }
            _ => Ok(None),
        }
    }

    /// Writes the block from `source`, or with zeros.
    ///
    /// # Safety
    /// The runs lie within both blocks, and the caller has this block's to itself.
    pub unsafe fn write_from(&self, source: Option<BlockView<'_>>, walk: &Walk) -> Result<bool> {
        if source.is_some_and(|source| source.stream().is_none()) {
            return Ok(false);
        }
        source.iter().try_for_each(|source| source.use_on(self.stream))?;
        let source = source.map(|source| source.data());
        // SAFETY: the caller's promise, and `use_on` has checked that they share a context.
        unsafe { self.copy(walk, Ends::Within { source, target: self.block.data() }) }
    }

    /// Writes the block from host memory.
    ///
    /// # Safety
    /// As [`write_from`](Self::write_from), and each run can be read at `source`.
    pub unsafe fn upload(&self, source: *const u8, walk: &Walk) -> Result<bool> {
        let (on_host, on_device) = walk.through_packed();
        // SAFETY: the caller's promise, and the device's buffer holds every run.
        let pack =
            |packed: &mut [u8]| unsafe { on_the_host(source, packed.as_mut_ptr(), &on_host) };
        // SAFETY: the caller's promise.
        unsafe { self.copy(&on_device, Ends::Upload { pack: &pack, target: self.block.data() }) }
    }

    /// Reads the block into host memory.
    ///
    /// # Safety
    /// The runs lie within the block, and each can be written at `target`.
    pub unsafe fn download(&self, target: *mut u8, walk: &Walk) -> Result<bool> {
        let (on_device, on_host) = walk.through_packed();
        // SAFETY: the caller's promise, and the device's buffer holds every run.
        let unpack = |packed: &[u8]| unsafe { on_the_host(packed.as_ptr(), target, &on_host) };
        let ends = Ends::Download { source: self.block.data(), unpack: &unpack };
        // SAFETY: the caller's promise.
        unsafe { self.copy(&on_device, ends) }
    }

    /// # Safety
    /// As [`Device::copy_strided`].
    unsafe fn copy(&self, walk: &Walk, ends: Ends<'_>) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.device.copy_strided(StridedCopy { walk, ends, stream: self.stream }) }
    }
}

/// # Safety
/// As [`host::copy`], but the walk may be a single run.
unsafe fn on_the_host(source: *const u8, target: *mut u8, walk: &Walk) {
    // SAFETY: the caller's promise.
    unsafe {
        match walk.axes[..] {
            [] => target.copy_from_nonoverlapping(source, walk.run),
            _ => host::copy(source, target, walk),
        }
    }
}
