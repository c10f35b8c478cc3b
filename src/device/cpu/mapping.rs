//! An aligned anonymous mapping, and what each operating system can do with its pages.

use std::ops::Range;
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};

use crate::align::Alignment;
use crate::device::{Data, poison};
use crate::error::{Result, Size, error};

/// Ranges count from [`Mapping::start`], and end at or before [`Mapping::len`].
#[derive(Debug)]
pub(super) struct Mapping {
    map: MmapRaw,
    /// The bytes before the first aligned address.
    skip: usize,
    len: usize,
}

impl Mapping {
    pub fn new(len: usize, alignment: Alignment) -> Result<Self> {
        let map = MmapOptions::new()
            .len(len.saturating_add(alignment.get()))
            .no_reserve_swap()
            .map_anon();
        let map = MmapRaw::from(map.map_err(|cause| {
            error!(
                OutOfMemory,
                "cpu: the system refused to map {}: {cause}; ask for a smaller capacity",
                Size(len)
            )
        })?);
        // Where huge pages are on for everyone, one touched byte would otherwise cost 2 MiB.
        // A kernel without them refuses the advice, and needs none.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::NoHugePage);
        Ok(Self { skip: alignment.padding(map.as_ptr().addr()), map, len })
    }

    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: a mapping is not at address 0, and this one is longer than `skip`.
        unsafe { NonNull::new_unchecked(self.map.as_mut_ptr().add(self.skip)) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Only a hint: without it the memory is merely slower.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn allow_huge_pages(&self, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        if !range.is_empty() {
            let _ = self.map.advise_range(
                memmap2::Advice::HugePage,
                self.skip + range.start,
                range.len(),
            );
        }
    }

    /// Makes the pages resident.
    ///
    /// # Safety
    /// Nothing uses `range`.
    pub unsafe fn touch(&self, range: Range<usize>, page: Alignment) {
        poison::allow(Data::Host(self.start()), range.clone());
        for offset in range.step_by(page.get()) {
            // SAFETY: the byte is in the mapping, and unused.
            unsafe { self.start().add(offset).write_volatile(0) };
        }
    }

    /// Returns the pages to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// `range` is whole pages that nothing uses.
    #[cfg(unix)]
    pub unsafe fn discard(&self, range: Range<usize>) -> Result<()> {
        let len = Size(range.len());
        // SAFETY: the caller's promise.
        unsafe { self.drop_pages(range) }
            .map_err(|cause| error!(System, "cpu: cannot return {len}: {cause}"))
    }

    #[cfg(target_os = "linux")]
    unsafe fn drop_pages(&self, range: Range<usize>) -> std::io::Result<()> {
        use memmap2::{Advice, UncheckedAdvice};

        // Left eligible, a partly returned huge page is filled again by the kernel in the
        // background. The mapping's slack covers a last huge page only in part.
        let huge = crate::device::pages::HUGE_PAGE.outward(range.clone());
        let len = huge.end.min(self.len) - huge.start;
        match self.map.advise_range(Advice::NoHugePage, self.skip + huge.start, len) {
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => return Err(error),
            _ => {}
        }
        // SAFETY: nothing uses these whole pages, so nothing sees their contents change.
        unsafe {
            self.map.unchecked_advise_range(
                UncheckedAdvice::DontNeed,
                self.skip + range.start,
                range.len(),
            )
        }
    }

    /// Outside Linux `DontNeed` promises nothing, but a fresh mapping in the same place does.
    #[cfg(all(unix, not(target_os = "linux")))]
    unsafe fn drop_pages(&self, range: Range<usize>) -> std::io::Result<()> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: this replaces only whole pages of our own mapping, which nothing uses.
        let mapped = unsafe {
            libc::mmap(
                self.start().add(range.start).as_ptr().cast(),
                range.len(),
                access,
                flags,
                -1,
                0,
            )
        };
        if mapped == libc::MAP_FAILED { Err(std::io::Error::last_os_error()) } else { Ok(()) }
    }
}

pub(super) fn page_size() -> Result<Alignment> {
    #[cfg(unix)]
    // SAFETY: `sysconf` has no preconditions.
    let bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    #[cfg(not(unix))]
    let bytes = 4096;
    Alignment::new(bytes)
}
