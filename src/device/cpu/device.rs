//! The host's memory, as a `Device`.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use super::claim::Claim;
use super::layout::{Access, Apply, Layout};
use super::system;
use crate::align::Alignment;
use crate::device::addresses::claim_share;
use crate::device::pages::{HUGE_PAGE, check_capacity, check_confinement};
use crate::device::{Data, Device, DeviceId, poison};
use crate::error::{Result, Size, error};
use crate::range_set::RangeSet;
use crate::sync::Lock;

/// The least default capacity. A thousand of these fit a 47-bit address space.
const DEFAULT_CAPACITY: usize = 128 << 30;
/// The open devices that have the default capacity.
static DEFAULT_DEVICES: AtomicUsize = AtomicUsize::new(0);
/// Addresses are opened this many at a time, so that growth by single pages seldom makes a call.
const OPENING: Alignment = Alignment::from_log2(16);
/// The kernel keeps other threads from changing mappings while it frees or fills pages, so it is
/// given this much at a time.
const PIECE: Alignment = Alignment::from_log2(22);

/// Host memory: one range of addresses, whose pages are taken and returned one by one.
///
/// Addresses that are not held cost nothing: they are not locked by `mlockall`, dumped with a core
/// or charged under strict overcommit. (`docs/limits.md` has the exceptions, such as small holes.)
/// On Linux an aligned 2 MiB may become a transparent huge page only if it is wholly held, so
/// resident memory never exceeds held memory.
///
/// ```
/// use device_arena::{CpuDevice, Device};
///
/// let mut device = CpuDevice::builder().capacity(1 << 30).prefault(true).build()?;
/// device.reserve(4 << 20)?;
/// assert_eq!((device.size(), device.capacity()), (4 << 20, 1 << 30));
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct CpuDevice {
    claim: Claim,
    /// Never locked while pages are filled or freed.
    pages: Lock<(RangeSet, Layout)>,
    confined_to: AtomicUsize,
    page: Alignment,
    alignment: Alignment,
    prefault: bool,
    is_default: bool,
}

/// Options for a [`CpuDevice`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CpuBuilder {
    capacity: Option<usize>,
    alignment: Alignment,
    prefault: bool,
}

impl CpuDevice {
    /// A device with the default options. It holds no memory yet.
    ///
    /// # Errors
    /// `OutOfMemory` if the process has no addresses left.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts with the default options.
    pub fn builder() -> CpuBuilder {
        CpuBuilder::default()
    }
}

impl CpuBuilder {
    /// The addresses to claim, rounded up to a page. The default is 128 GiB, or four times the
    /// machine's memory if that is more. Where addresses are short, as under `ulimit -v`, it is half
    /// of what is left for the first two devices, and a smaller share for each further one.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// The least alignment of every block. The default is 256.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = alignment;
        self
    }

    /// Whether growth touches its new pages, so that their first use takes no page fault.
    pub fn prefault(mut self, prefault: bool) -> Self {
        self.prefault = prefault;
        self
    }

    /// Claims the addresses.
    ///
    /// # Errors
    /// `OutOfMemory` if the system refuses them; `Overflow` if the capacity cannot be rounded.
    pub fn build(self) -> Result<CpuDevice> {
        let Self { capacity, alignment, prefault } = self;
        let page = Alignment::new(system::page_size())?;
        let claim = |bytes| {
            let rounded = page
                .round_up(bytes)
                .ok_or_else(|| error!(Overflow, "cpu: capacity {bytes} overflows"))?;
            Claim::new(rounded, alignment.max(HUGE_PAGE))
        };
        let claim = match capacity {
            Some(bytes) => claim(bytes)?,
            None => {
                let wish = HUGE_PAGE.round_down(4 * system::machine_memory()).max(DEFAULT_CAPACITY);
                let parts = 2 * DEFAULT_DEVICES.load(Relaxed).clamp(1, 32);
                claim_share(wish, parts, HUGE_PAGE, claim)?
            }
        };
        let is_default = capacity.is_none();
        DEFAULT_DEVICES.fetch_add(usize::from(is_default), Relaxed);
        let pages = Lock::new((RangeSet::default(), Layout::new(claim.len())));
        let confined_to = AtomicUsize::new(usize::MAX);
        Ok(CpuDevice { claim, pages, confined_to, page, alignment, prefault, is_default })
    }
}

impl Drop for CpuDevice {
    fn drop(&mut self) {
        DEFAULT_DEVICES.fetch_sub(usize::from(self.is_default), Relaxed);
    }
}

impl CpuDevice {
    fn apply(&self) -> impl Apply {
        |range: Range<usize>, from, to| {
            let len = Size(range.len());
            // SAFETY: the layout deals in whole pages, and closes only those that are not held.
            unsafe { system::change(self.claim.at(range), from, to) }
                .map_err(|cause| error!(OutOfMemory, "cpu: the system refused {len}: {cause}"))
        }
    }

    /// The units that `range` touches, as far as the device reaches.
    fn around(&self, unit: Alignment, range: Range<usize>) -> Range<usize> {
        let Range { start, end } = unit.outward(range);
        start..end.min(self.capacity())
    }

    /// Makes the pages held, and gives those that were not.
    fn hold(&self, range: Range<usize>) -> Result<Vec<Range<usize>>> {
        let ((held, layout), apply) = (&mut *self.pages.lock(), self.apply());
        let missing = held.missing(&range);
        let Some(last) = missing.last() else { return Ok(missing) };
        let new = missing[0].start..last.end;

        // With `range` held, these huge pages are held whole.
        let below = new.start.checked_sub(1).and_then(|at| held.around(at));
        let run = below.map_or(new.start, |run| run.start)
            ..held.around(new.end).map_or(new.end, |run| run.end);
        let touched = HUGE_PAGE.outward(new.clone());
        let whole = HUGE_PAGE.inward(run.start.max(touched.start)..run.end.min(touched.end));

        layout.prefer(whole.clone(), Access::Huge, &apply);
        let opened = new.start..self.around(OPENING.max(self.page), new.clone()).end;
        let backed = layout.replace(opened, Access::Closed, &apply).and_then(|()| {
            // SAFETY: the pages are open, and in the claim.
            unsafe { system::back(self.claim.at(new.clone())) }.map_err(|cause| {
                error!(OutOfMemory, "cpu: the system refused {}: {cause}", Size(new.len()))
            })
        });
        if let Err(error) = backed {
            let _ = layout.replace(whole, Access::Huge, &apply);
            missing.into_iter().for_each(|part| self.close(held, layout, part));
            return Err(error);
        }
        held.insert(new);
        Ok(missing)
    }

    /// Makes the pages resident.
    fn touch(&self, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        // SAFETY: they are whole pages of the claim.
        if unsafe { system::populate(self.claim.at(range.clone())) } {
            return;
        }
        let pages = self.pages.lock();
        for part in pages.0.present(range) {
            poison::allow(self.data(), part.clone());
            for offset in part.step_by(self.page.get()) {
                let byte = self.claim.at(offset..offset + 1).cast().as_ptr();
                // SAFETY: the lock keeps the page held, and the exchange changes no value.
                let _ =
                    unsafe { AtomicU8::from_ptr(byte) }.compare_exchange(0, 0, Relaxed, Relaxed);
            }
        }
    }

    /// Returns held pages.
    ///
    /// # Safety
    /// Nothing uses `range`, which is whole pages.
    unsafe fn discard(&self, range: Range<usize>) -> Result<()> {
        // Left eligible, a partly returned huge page is filled again in the background.
        let (huge, apply) = (self.around(HUGE_PAGE, range.clone()), self.apply());
        let mut pages = self.pages.lock();
        pages.1.replace(huge.clone(), Access::Huge, &apply)?;
        #[cfg(target_os = "linux")]
        let run = HUGE_PAGE.inward(pages.0.around(range.start).unwrap_or_default());
        drop(pages);

        #[cfg(target_os = "linux")]
        for edge in [range.start, range.end] {
            let cut = HUGE_PAGE.round_down(edge);
            if cut != edge && run.contains(&cut) {
                let part = cut.max(range.start)..range.end.min(cut + HUGE_PAGE.get());
                // SAFETY: they are whole pages of the claim.
                unsafe { system::split(self.claim.at(part)) };
            }
        }
        let mut done = range.start;
        let result = pieces(range.clone()).try_for_each(|piece| {
            // SAFETY: the caller's promise.
            unsafe { system::discard(self.claim.at(piece.clone())) }.map(|()| done = piece.end)
        });

        let (held, layout) = &mut *self.pages.lock();
        held.remove(range.start..done);
        // Another thread may have completed one of these huge pages meanwhile.
        layout.replace(huge, Access::Huge, &apply)?;
        self.close(held, layout, range.start..done);
        result.map_err(|cause| error!(System, "cpu: cannot return {}: {cause}", Size(range.len())))
    }

    /// Closes the hole that `range` lies in, unless it is too small to be worth two mappings.
    fn close(&self, held: &RangeSet, layout: &mut Layout, range: Range<usize>) {
        if !range.is_empty() {
            let hole = held.hole_around(range, self.capacity());
            if hole.len() >= HUGE_PAGE.get() || hole.end == self.capacity() {
                layout.prefer(hole, Access::Closed, &self.apply());
            }
        }
    }
}

fn pieces(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let starts = PIECE.outward(range.clone()).step_by(PIECE.get());
    starts.map(move |start| start.max(range.start)..range.end.min(start + PIECE.get()))
}

// SAFETY: the device owns the claim, which never moves and is aligned. Held pages are open,
// and read as zeros wherever they have not been written.
unsafe impl Device for CpuDevice {
    fn id(&self) -> DeviceId {
        DeviceId::CPU
    }

    fn data(&self) -> Data {
        self.claim.start()
    }

    fn size(&self) -> usize {
        self.pages.lock().0.prefix()
    }

    fn capacity(&self) -> usize {
        self.claim.len()
    }

    fn alignment(&self) -> Alignment {
        self.alignment
    }

    fn page_size(&self) -> Option<Alignment> {
        Some(self.page)
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        check_capacity(self.id(), range.end, self.capacity())?;
        check_confinement(self.id(), range.end, self.confined_to.load(Relaxed))?;
        if range.is_empty() {
            return Ok(());
        }
        let new = self.hold(self.page.outward(range))?;
        if self.prefault {
            new.into_iter().flat_map(pieces).for_each(|piece| self.touch(piece));
        }
        Ok(())
    }

    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        let parts: Vec<_> = self.pages.lock().0.present(self.page.inward(range)).collect();
        // SAFETY: the caller vouches that nothing uses these whole pages.
        parts.into_iter().try_for_each(|part| unsafe { self.discard(part) })
    }

    fn total_memory(&self) -> Option<usize> {
        let memory = system::machine_memory();
        #[cfg(target_os = "linux")]
        let memory = memory.min(super::cgroup::memory_limit());
        Some(memory)
    }

    unsafe fn confine(&self, end: usize) {
        self.confined_to.store(end, Relaxed);
    }

    #[cfg(target_os = "linux")]
    unsafe fn zero_sparingly(&self, range: Range<usize>) -> bool {
        let whole = self.page.inward(range.clone());
        // SAFETY: the caller's promise.
        unsafe {
            if whole.is_empty() || !system::zero_sparingly(self.claim.at(whole.clone())) {
                return false;
            }
            for edge in [range.start..whole.start, whole.end..range.end] {
                self.claim.at(edge.clone()).cast::<u8>().write_bytes(0, edge.len());
            }
        }
        true
    }

    #[cfg(target_os = "linux")]
    fn consolidate(&self, range: Range<usize>) {
        let range = HUGE_PAGE.inward(range.start..range.end.min(self.capacity()));
        if !range.is_empty() {
            // SAFETY: they are whole pages of the claim. Only held pages may be huge, and the
            // kernel refuses the others.
            unsafe { system::collapse(self.claim.at(range)) };
        }
    }
}
