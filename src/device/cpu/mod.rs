//! Host memory that grows in place.

mod mapping;

use std::ops::Range;

use parking_lot::Mutex;

use self::mapping::Mapping;
use super::pages::{HUGE_PAGE, Held, check_capacity, claim_default};
use super::{Data, Device, DeviceId};
use crate::align::Alignment;
use crate::error::{Result, error};

/// A thousand of these fit a 47-bit address space. Windows charges the whole range against its
/// commit limit, so there it is modest.
const DEFAULT_CAPACITY: usize = if cfg!(windows) { 2 << 30 } else { 128 << 30 };

/// Host memory: one range of addresses, whose pages are taken and returned one by one.
///
/// On Linux, every aligned 2 MiB that is wholly held may become a transparent huge page, and
/// nothing else may, so resident memory never exceeds held memory. Other Unix systems have no huge
/// pages here. Windows cannot return pages, and counts the whole capacity as committed.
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
    mapping: Mapping,
    held: Mutex<Held>,
    page: Alignment,
    alignment: Alignment,
    prefault: bool,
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
    /// The addresses to claim, rounded up to a page. The default is 128 GiB (2 GiB on Windows), or
    /// half of what is left where addresses are short, as under `ulimit -v`.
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
        let page = mapping::page_size()?;
        let claim = |bytes| {
            let rounded = page
                .round_up(bytes)
                .ok_or_else(|| error!(Overflow, "cpu: capacity {bytes} overflows"))?;
            Mapping::new(rounded, alignment.max(HUGE_PAGE))
        };
        let mapping =
            capacity.map_or_else(|| claim_default(DEFAULT_CAPACITY, HUGE_PAGE, claim), claim)?;
        Ok(CpuDevice { mapping, held: Mutex::default(), page, alignment, prefault })
    }
}

// SAFETY: the device owns the mapping, which never moves, is aligned, and reads as zeros wherever
// it has not been written.
unsafe impl Device for CpuDevice {
    fn id(&self) -> DeviceId {
        DeviceId::CPU
    }

    fn data(&self) -> Data {
        Data::Host(self.mapping.start())
    }

    fn size(&self) -> usize {
        self.held.lock().prefix()
    }

    fn capacity(&self) -> usize {
        self.mapping.len()
    }

    fn alignment(&self) -> Alignment {
        self.alignment
    }

    fn page_size(&self) -> Option<Alignment> {
        cfg!(unix).then_some(self.page)
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        check_capacity(self.id(), range.end, self.capacity())?;
        let mut held = self.held.lock();
        for new in held.missing(&self.page.outward(range)) {
            held.insert(new.clone());
            let touched = HUGE_PAGE.outward(new.clone());
            if let Some(run) = held.around(new.start) {
                let whole =
                    HUGE_PAGE.inward(run.start.max(touched.start)..run.end.min(touched.end));
                self.mapping.allow_huge_pages(whole);
            }
            if self.prefault {
                // SAFETY: the pages were not held, so no block lies in them.
                unsafe { self.mapping.touch(new, self.page) };
            }
        }
        Ok(())
    }

    #[cfg(unix)]
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        let mut held = self.held.lock();
        let parts: Vec<_> = held.present(self.page.inward(range)).collect();
        for part in parts {
            // SAFETY: the caller vouches that nothing uses these whole pages.
            unsafe { self.mapping.discard(part.clone())? };
            held.remove(part);
        }
        Ok(())
    }
}
