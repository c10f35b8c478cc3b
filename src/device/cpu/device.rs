//! The host's memory, as a `Device`.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::claim::Claim;
use super::pages::Pages;
use super::system;
use crate::align::Alignment;
use crate::device::addresses::claim_share;
use crate::device::pages::{HUGE_PAGE, check_capacity, check_confinement};
use crate::device::{Data, Device, DeviceId};
use crate::error::{Result, error};

/// The least default capacity. A thousand of these fit a 47-bit address space.
const DEFAULT_CAPACITY: usize = 128 << 30;
/// The open devices that have the default capacity.
static DEFAULT_DEVICES: AtomicUsize = AtomicUsize::new(0);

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
    pages: Pages,
    confined_to: AtomicUsize,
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
        let pages = Pages::new(claim, page);
        let confined_to = AtomicUsize::new(usize::MAX);
        Ok(CpuDevice { pages, confined_to, alignment, prefault, is_default })
    }
}

impl Drop for CpuDevice {
    fn drop(&mut self) {
        DEFAULT_DEVICES.fetch_sub(usize::from(self.is_default), Relaxed);
    }
}

// SAFETY: the device owns the claim, which never moves and is aligned. Held pages are open,
// and read as zeros wherever they have not been written.
unsafe impl Device for CpuDevice {
    fn id(&self) -> DeviceId {
        DeviceId::CPU
    }

    fn data(&self) -> Data {
        self.pages.claim.start()
    }

    fn size(&self) -> usize {
        self.pages.prefix()
    }

    fn capacity(&self) -> usize {
        self.pages.claim.len()
    }

    fn alignment(&self) -> Alignment {
        self.alignment
    }

    fn page_size(&self) -> Option<Alignment> {
        Some(self.pages.page)
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        check_capacity(self.id(), range.end, self.capacity())?;
        check_confinement(self.id(), range.end, self.confined_to.load(Relaxed))?;
        if range.is_empty() {
            return Ok(());
        }
        let new = self.pages.hold(self.pages.page.outward(range))?;
        if self.prefault {
            for part in new {
                self.pages.prefault(part);
            }
        }
        Ok(())
    }

    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller vouches that nothing uses these whole pages.
        unsafe { self.pages.release(self.pages.page.inward(range)) }
    }

    #[cfg(target_os = "linux")]
    unsafe fn move_pages(&self, from: &[Range<usize>], to: &[Range<usize>]) -> Result<bool> {
        // SAFETY: the caller's promise.
        let has_moved = unsafe { self.pages.move_pages(from, to)? };
        if has_moved && self.prefault {
            for run in to {
                self.pages.prefault(run.clone());
            }
        }
        Ok(has_moved)
    }

    fn total_memory(&self) -> Option<usize> {
        let memory = system::machine_memory();
        #[cfg(target_os = "linux")]
        let memory = memory.min(super::cgroup::memory_limit());
        Some(memory)
    }

    #[cfg(target_os = "linux")]
    fn free_memory(&self, enough: usize) -> Option<usize> {
        let free = super::cgroup::free_memory(system::machine_memory())?;
        Some(free.saturating_sub(self.pages.unwritten(free.saturating_sub(enough))))
    }

    unsafe fn seal(&self, range: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { self.pages.seal(range) };
    }

    unsafe fn confine(&self, end: usize) {
        self.confined_to.store(end, Relaxed);
    }

    #[cfg(target_os = "linux")]
    unsafe fn zero_sparingly(&self, range: Range<usize>) -> bool {
        let whole = self.pages.page.inward(range.clone());
        // SAFETY: the caller's promise.
        unsafe {
            if whole.is_empty() || !system::zero_sparingly(self.pages.claim.at(whole.clone())) {
                return false;
            }
            for edge in [range.start..whole.start, whole.end..range.end] {
                self.pages.claim.at(edge.clone()).cast::<u8>().write_bytes(0, edge.len());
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
            unsafe { system::collapse(self.pages.claim.at(range)) };
        }
    }
}
