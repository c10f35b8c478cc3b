//! The `Device` trait.

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

use super::{Data, DeviceId, SleepFlag, Stream, StridedCopy};
use crate::align::{Alignment, within};
use crate::error::{Result, Size, error};

/// A range of [`capacity`](Device::capacity) bytes, claimed once and backed with memory on demand.
///
/// A device is used through `&mut self` ([`reserve`](Device::reserve), [`trim`](Device::trim), the
/// copies), or given to one allocator, which uses the methods from [`commit`](Device::commit) on.
///
/// ```
/// use device_arena::{CpuDevice, Device};
///
/// let mut device = CpuDevice::new()?;
/// device.reserve(1 << 20)?;
/// let base = device.data();
/// device.copy_from_host(0, b"kept")?;
///
/// device.reserve(64 << 20)?;
/// let mut bytes = [0; 4];
/// device.copy_to_host(0, &mut bytes)?;
/// assert_eq!((device.data(), &bytes), (base, b"kept"));
/// # Ok::<(), device_arena::Error>(())
/// ```
///
/// A device over fixed host memory implements only `id`, `data`, `size` and `capacity`. No other
/// method will ever be required.
///
/// The methods from [`total_memory`](Device::total_memory) on are what a device *may* also do. By
/// default each declines, or does the same work more slowly. A device that wraps another may
/// therefore leave any of them out, except that it passes on [`first_bundle`](Device::first_bundle)
/// if it passes on `reserve`.
///
/// # Safety
/// Safe code relies on all of this, and on each method doing what it says:
///
/// - `data`, `capacity`, `alignment`, `page_size` and `stream` change only through `&mut self`,
///   and the memory stays where it is when the device value moves.
/// - `data` is aligned to `alignment`, and neither it plus `capacity` nor `capacity` exceeds
///   `isize::MAX`.
/// - The first `size` bytes, and every range that `commit` accepted, are *held*: they stay usable
///   and keep their contents until they are released or moved, or the device is dropped.
/// - Nothing else uses that memory, and no safe method of the type reads, writes or returns it
///   through `&self`.
/// - Threads may `commit`, `release` and move different pages at once.
/// - Queued work keeps its memory when the device is dropped.
/// - Held [`Data::Host`] memory is initialised, and such a device has no stream.
pub unsafe trait Device: Send + Sync {
    /// Which device this is.
    fn id(&self) -> DeviceId;

    /// Where the memory starts.
    fn data(&self) -> Data;

    /// The length of the prefix that is fully backed by memory.
    fn size(&self) -> usize;

    /// The most that [`size`](Device::size) can reach.
    fn capacity(&self) -> usize;

    /// The least alignment of every block.
    fn alignment(&self) -> Alignment {
        Alignment::DEFAULT
    }

    /// The unit in which memory is taken and returned, or `None` if it cannot be returned.
    /// It divides the capacity.
    fn page_size(&self) -> Option<Alignment> {
        None
    }

    /// The stream that work goes to unless another is named. `None` where all work is done at once.
    fn stream(&self) -> Option<&Stream> {
        None
    }

    /// Tells the device that its memory is about to be used on `stream`, for one that has to know
    /// each stream in order to wait for it.
    fn note_stream(&self, stream: &Stream) {
        let _ = stream;
    }

    /// Waits for all queued work that could use this device's memory, on any stream. The default
    /// suits only a device whose context has no stream but its own.
    ///
    /// # Errors
    /// `Capturing` during graph capture; `System` if the driver fails.
    fn synchronize(&self) -> Result<()> {
        self.stream().map_or(Ok(()), Stream::synchronize)
    }

    /// Backs the first `size` bytes with memory. Nothing moves, and the device never shrinks.
    ///
    /// # Errors
    /// `OutOfMemory` beyond the capacity or the system's memory; otherwise as `commit`.
    fn reserve(&mut self, size: usize) -> Result<()> {
        self.commit(0..size)
    }

    /// Returns to the system every whole page after the first `keep` bytes.
    ///
    /// # Errors
    /// As [`release`](Device::release).
    fn trim(&mut self, keep: usize) -> Result<()> {
        // SAFETY: `&mut self` means that no block exists.
        unsafe { self.release(keep.min(self.capacity())..self.capacity()) }
    }

    /// Copies `source` to `offset`.
    ///
    /// # Errors
    /// `InvalidInput` beyond [`size`](Device::size); otherwise as [`write`](Device::write).
    fn copy_from_host(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        if within(offset, source.len(), self.size())?.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is held, and `&mut self` means that no block exists.
        unsafe { self.write(offset, source, None) }
    }

    /// Fills `target` from `offset`.
    ///
    /// # Errors
    /// `InvalidInput` beyond [`size`](Device::size); otherwise as [`read`](Device::read).
    fn copy_to_host(&mut self, offset: usize, target: &mut [u8]) -> Result<()> {
        if within(offset, target.len(), self.size())?.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is held, and `&mut self` means that no block exists.
        unsafe { self.read(offset, target, None) }
    }

    /// Sets `len` bytes at `offset` to zero.
    ///
    /// # Errors
    /// `InvalidInput` beyond [`size`](Device::size); otherwise as `write_zeros`.
    fn zero(&mut self, offset: usize, len: usize) -> Result<()> {
        if within(offset, len, self.size())?.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is held, and `&mut self` means that no block exists.
        unsafe { self.write_zeros(offset, len, None) }
    }

    /// Backs the pages that `range` touches. Pages that are held already keep their contents.
    ///
    /// # Errors
    /// `OutOfMemory` beyond the capacity or the system's memory, `Capturing` or `System`.
    /// The device then holds what it held before.
    fn commit(&self, range: Range<usize>) -> Result<()> {
        super::pages::check_capacity(self.id(), range.end, self.size())
    }

    /// Returns to the system the whole pages inside `range`, once queued work has finished.
    /// Does nothing on a device without a [`page_size`](Device::page_size). A
    /// [bundle](Device::first_bundle) that the range only cuts stays held.
    ///
    /// # Errors
    /// `Capturing` or `System`. Some of the pages may have been returned.
    ///
    /// # Safety
    /// `range` lies within the capacity, and nothing uses it until it is committed again.
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        let _ = range;
        Ok(())
    }

    /// Fills `target` from `offset` after the work on `stream`, and waits for the result.
    ///
    /// # Errors
    /// `NotHostMemory` if the device has no way to copy, `Capturing` or `System`.
    ///
    /// # Safety
    /// The range is held and not empty, and no other thread writes it. `stream` is `None`, for the
    /// device's own, or shares that one's context.
    unsafe fn read(&self, offset: usize, target: &mut [u8], stream: Option<&Stream>) -> Result<()> {
        let _ = stream;
        let source = host(self, offset)?;
        // SAFETY: the caller vouches for the range, which `target` cannot overlap.
        unsafe { source.as_ptr().copy_to_nonoverlapping(target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    /// Copies `source` to `offset`, in order on `stream`. `source` is not read after the return.
    ///
    /// # Errors
    /// As [`read`](Device::read).
    ///
    /// # Safety
    /// As [`read`](Device::read), and nothing else refers to the range.
    unsafe fn write(&self, offset: usize, source: &[u8], stream: Option<&Stream>) -> Result<()> {
        let _ = stream;
        let target = host(self, offset)?;
        // SAFETY: the caller vouches for the range, which `source` cannot overlap.
        unsafe { target.as_ptr().copy_from_nonoverlapping(source.as_ptr(), source.len()) };
        Ok(())
    }

    /// Queues on `stream` a fill of `len` bytes at `offset` with zeros.
    ///
    /// # Errors
    /// `NotHostMemory` if the device has no way to fill, or `System`.
    ///
    /// # Safety
    /// As [`write`](Device::write).
    unsafe fn write_zeros(&self, offset: usize, len: usize, stream: Option<&Stream>) -> Result<()> {
        let _ = stream;
        // SAFETY: the caller vouches for the range.
        unsafe { host(self, offset)?.write_bytes(0, len) };
        Ok(())
    }

    /// Queues on `stream` a copy of `len` bytes from `source` to `offset`.
    /// Only a device with a stream is asked to.
    ///
    /// # Errors
    /// `Unavailable` if the device has no way to, or `System`.
    ///
    /// # Safety
    /// As [`write`](Device::write). `source` is `len` held bytes, apart from the range, of a device
    /// whose stream shares this one's context.
    unsafe fn write_from(
        &self,
        offset: usize,
        source: Data,
        len: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let _ = (offset, source, stream);
        Err(error!(
            Unavailable,
            "{}: cannot copy {} on the device; copy through the host",
            self.id(),
            Size(len)
        ))
    }

    /// All the memory that the process may use on this device, whoever has it now: a GPU's, or the
    /// container's or else the machine's. `None` where that is simply the capacity.
    fn total_memory(&self) -> Option<usize> {
        None
    }

    /// How much more of [`total_memory`](Device::total_memory) the process can use, once all held pages
    /// are written. This is for a device whose `commit` succeeds beyond that, as the host's does: a pool
    /// asks it now and then, and evicts idle prefixes in time.
    ///
    /// If there is `enough`, any figure from that up to the true one will do.
    fn free_memory(&self, enough: usize) -> Option<usize> {
        let _ = enough;
        None
    }

    /// Lets kernels and copies on GPU `index` use the memory at the same addresses: what is held
    /// now, and all later growth. Returning pages then waits for that GPU too.
    ///
    /// # Errors
    /// `Unavailable` if that GPU is missing, or cannot reach this memory; `System`.
    fn allow_peer(&self, index: usize) -> Result<()> {
        Err(error!(Unavailable, "{}: this device cannot share memory with GPU {index}", self.id()))
    }

    /// Makes [`commit`](Device::commit) refuse ranges that end after `end`, until the next call.
    /// An arena lends out its device, and this keeps the borrower within the arena's limit.
    ///
    /// # Safety
    /// The caller is the device's allocator.
    unsafe fn confine(&self, end: usize) {
        let _ = end;
    }

    /// Where the lowest *bundle* starts, if there is one. A bundle is pages that
    /// [`reserve`](Device::reserve) took as one, which is quicker; `commit` makes none.
    ///
    /// [`release`](Device::release) returns a bundle only if all of it is in the range, and
    /// otherwise it stays held. [`trim`](Device::trim) can cut one.
    fn first_bundle(&self) -> Option<usize> {
        None
    }

    /// Moves the memory of the held pages `from` to the pages `to`, which is quicker than to release
    /// the first and commit the second, and waits for no queued work. Its contents are left-overs
    /// there. False if the caller has to do that instead. With no pages, it says whether it ever moves any.
    ///
    /// # Errors
    /// `OutOfMemory` or `System`. After an error, or false, none of `to` is held. After an error, some
    /// of `from` may have been returned.
    ///
    /// # Safety
    /// Both are whole pages within the capacity, as many in all. None of `to` is held, and no other
    /// thread commits or releases any of them meanwhile. Nothing uses `from` but work that is queued
    /// already. Until that has finished, `from` is not committed or moved to, and all work on `to`
    /// is ordered after it.
    unsafe fn move_pages(&self, from: &[Range<usize>], to: &[Range<usize>]) -> Result<bool> {
        let _ = (from, to);
        Ok(false)
    }

    /// A hint that `range` came to be held page by page, and would be faster on larger pages.
    /// Its contents and addresses stay, and no more is held than before.
    fn consolidate(&self, range: Range<usize>) {
        let _ = range;
    }

    /// A hint that an arena on this device is about to capture a graph. A device that is part of a
    /// pool has that pool wait now for the work on its free pages.
    fn prepare_for_capture(&self) {}

    /// Makes any access to the pages `range` fault until they are committed again, where the device
    /// would otherwise let a stray pointer read zeros there. A pool asks this for blocks that sleep.
    ///
    /// # Safety
    /// They are whole pages within the capacity, and not held.
    unsafe fn seal(&self, range: Range<usize>) {
        let _ = range;
    }

    /// That of the pool whose block this device is.
    #[doc(hidden)]
    #[inline]
    fn sleep_flag(&self) -> Option<&SleepFlag> {
        None
    }

    /// Makes `range` read as zeros without giving memory to pages that have none yet. False if
    /// the caller has to use [`write_zeros`](Device::write_zeros) instead.
    ///
    /// # Safety
    /// The range is held, and nothing else refers to it.
    unsafe fn zero_sparingly(&self, range: Range<usize>) -> bool {
        let _ = range;
        false
    }

    /// As [`read`](Device::read), for each offset and target. A GPU waits once for them all.
    ///
    /// # Errors
    /// As `read`. Some of the targets may have been filled.
    ///
    /// # Safety
    /// As `read`, for each.
    unsafe fn read_many(
        &self,
        runs: &mut [(usize, &mut [u8])],
        stream: Option<&Stream>,
    ) -> Result<()> {
        for (offset, target) in runs {
            // SAFETY: the caller's promise.
            unsafe { self.read(*offset, target, stream)? };
        }
        Ok(())
    }

    /// As [`write`](Device::write), for each offset and source. A GPU waits once for them all.
    ///
    /// # Errors
    /// As `write`. Some of the sources may have been copied.
    ///
    /// # Safety
    /// As `write`, for each.
    unsafe fn write_many(&self, runs: &[(usize, &[u8])], stream: Option<&Stream>) -> Result<()> {
        for &(offset, source) in runs {
            // SAFETY: the caller's promise.
            unsafe { self.write(offset, source, stream)? };
        }
        Ok(())
    }

    /// Makes a whole strided copy in a fixed number of driver calls. False, with nothing written,
    /// if the caller has to copy run by run instead.
    ///
    /// # Errors
    /// `Capturing` or `System`.
    ///
    /// # Safety
    /// As [`write_from`](Device::write_from), for each run that is on a device.
    unsafe fn copy_strided(&self, copy: StridedCopy<'_>) -> Result<bool> {
        let _ = copy;
        Ok(false)
    }
}

fn host<D: Device + ?Sized>(device: &D, offset: usize) -> Result<NonNull<u8>> {
    device.data().offset_by(offset).host().ok_or_else(|| device.id().not_host())
}

impl fmt::Debug for dyn Device + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("id", &self.id())
            .field("size", &self.size())
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
