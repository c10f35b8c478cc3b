//! What Unix can do with pages.
//!
//! Every `unsafe` function here must be given whole pages of a claim. Its comment says what more it
//! needs.

use std::ffi::c_int;
use std::io::{Error, Result};
use std::ptr::{self, NonNull};

use super::layout::Access;

type Pages = NonNull<[u8]>;

const OPEN: c_int = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_ANON | NO_RESERVE;
#[cfg(target_os = "linux")]
const NO_RESERVE: c_int = libc::MAP_NORESERVE;
#[cfg(not(target_os = "linux"))]
const NO_RESERVE: c_int = 0;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub fn machine_memory() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    usize::try_from(pages).unwrap_or(0).saturating_mul(page_size())
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::last_os_error()) }
}

/// Closed addresses, which even strict overcommit does not charge for.
pub fn claim(len: usize) -> Result<NonNull<u8>> {
    // SAFETY: a new mapping disturbs nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, PRIVATE, -1, 0) };
    let start = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED);
    let start = start.ok_or_else(Error::last_os_error)?.cast();
    #[cfg(target_os = "linux")]
    // SAFETY: the mapping is new, and at least one page long.
    unsafe {
        linux::prepare(NonNull::slice_from_raw_parts(start, len))
    };
    Ok(start)
}

/// `pages` is a whole claim, which nothing uses again.
pub unsafe fn free(pages: Pages) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(pages.as_ptr().cast(), pages.len()) };
}

unsafe fn protect(pages: Pages, protection: c_int) -> Result<()> {
    // SAFETY: the caller's promise.
    check(unsafe { libc::mprotect(pages.as_ptr().cast(), pages.len(), protection) })
}

/// Nothing uses pages that are to be closed.
pub unsafe fn change(pages: Pages, from: Access, to: Access) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        // The advice comes first, since opening locked memory fills it.
        #[cfg(target_os = "linux")]
        linux::advise_for(pages, from, to)?;
        match (from, to) {
            (_, Access::Closed) => protect(pages, libc::PROT_NONE),
            (Access::Closed, _) => protect(pages, OPEN),
            _ => Ok(()),
        }
    }
}

/// Open pages get memory when they are touched.
pub unsafe fn back(_: Pages) -> Result<()> {
    Ok(())
}

#[cfg(target_os = "linux")]
pub use linux::{
    Move, absent_bytes, can_move, collapse, discard, is_locked, map_anew, move_pages, populate,
    split, zero_sparingly,
};

/// Returns the pages, which nothing uses. Outside Linux `MADV_DONTNEED` promises nothing, but a
/// fresh mapping in the same place does.
#[cfg(not(target_os = "linux"))]
pub unsafe fn discard(pages: Pages) -> Result<()> {
    let (start, flags) = (pages.as_ptr().cast(), PRIVATE | libc::MAP_FIXED);
    // SAFETY: the caller's promise.
    check((unsafe { libc::mmap(start, pages.len(), OPEN, flags, -1, 0) } != start).into())
}

#[cfg(target_os = "linux")]
mod linux {
    use super::*;

    /// Not every C library names these yet.
    const MADV_POPULATE_WRITE: c_int = 23;
    const MADV_DONTNEED_LOCKED: c_int = 24;
    const MADV_COLLAPSE: c_int = 25;
    const MREMAP_DONTUNMAP: c_int = 4;

    const MOVE: c_int = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | MREMAP_DONTUNMAP;

    unsafe fn advise(pages: Pages, advice: c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { libc::madvise(pages.as_ptr().cast(), pages.len(), advice) })
    }

    /// For advice that a kernel may not know, and then does not need.
    unsafe fn suggest(pages: Pages, advice: c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { advise(pages, advice) } {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            other => other,
        }
    }

    /// The kernel merges two mappings only if their memory descends from the same first touch.
    /// Touching one page before the claim is ever split lets all its parts merge again.
    pub(super) unsafe fn prepare(whole: Pages) {
        let first = NonNull::slice_from_raw_parts(whole.cast(), page_size());
        // SAFETY: nothing uses the claim yet.
        unsafe {
            let _ = advise_for(whole, Access::Huge, Access::Closed);
            if protect(first, OPEN).is_ok() {
                first.cast::<u8>().write_volatile(0);
                let _ = (discard(first), protect(first, libc::PROT_NONE));
            }
        }
    }

    pub(super) unsafe fn advise_for(pages: Pages, from: Access, to: Access) -> Result<()> {
        // SAFETY: this advice changes no contents.
        unsafe {
            match (from, to) {
                (_, Access::Huge) => suggest(pages, libc::MADV_HUGEPAGE)?,
                (Access::Huge, _) => suggest(pages, libc::MADV_NOHUGEPAGE)?,
                _ => {}
            }
            match (from, to) {
                (_, Access::Closed) => suggest(pages, libc::MADV_DONTDUMP),
                (Access::Closed, _) => suggest(pages, libc::MADV_DODUMP),
                _ => Ok(()),
            }
        }
    }

    /// Returns the pages, which nothing uses. They read as zeros afterwards.
    pub unsafe fn discard(pages: Pages) -> Result<()> {
        // SAFETY: the caller's promise. The first advice fails if the pages are locked.
        unsafe {
            advise(pages, libc::MADV_DONTNEED).or_else(|_| advise(pages, MADV_DONTNEED_LOCKED))
        }
    }

    /// Breaks up the huge page that `part` lies in. Otherwise the kernel would keep all of it
    /// after `part` is discarded, until it ran short of memory.
    pub unsafe fn split(part: Pages) {
        // SAFETY: this advice changes no contents.
        let _ = unsafe { advise(part, libc::MADV_COLD) };
    }

    /// Moves small pages into huge ones now, which the kernel would take minutes to get round to.
    pub unsafe fn collapse(pages: Pages) {
        // SAFETY: this advice changes no contents.
        let _ = unsafe { advise(pages, MADV_COLLAPSE) };
    }

    /// Whether `mlockall` covers the page, which is not held. A kernel before 5.4 always says so.
    pub unsafe fn is_locked(page: Pages) -> bool {
        // SAFETY: this advice changes no contents. It is refused where pages are locked.
        unsafe { advise(page, libc::MADV_COLD) }.is_err()
    }

    /// Puts one new, closed mapping in the place of closed `pages`. False if they stay as they were.
    pub unsafe fn map_anew(pages: Pages) -> bool {
        // SAFETY: the caller's promise. A new mapping would not be locked like the old ones.
        unsafe { !is_locked(pages) && map_closed(pages, libc::MAP_FIXED) }
    }

    unsafe fn map_closed(pages: Pages, flag: c_int) -> bool {
        let start = pages.as_ptr().cast();
        // SAFETY: the caller's promise.
        unsafe {
            let is_mapped =
                libc::mmap(start, pages.len(), libc::PROT_NONE, PRIVATE | flag, -1, 0) == start;
            if is_mapped {
                prepare(pages);
            }
            is_mapped
        }
    }

    /// Whether a move is sure to leave no gap in the claim, which any `mmap` could fill.
    pub fn can_move() -> bool {
        static CAN_MOVE: std::sync::LazyLock<bool> =
            std::sync::LazyLock::new(|| !is_overcommit_strict() && a_move_keeps_its_source());
        *CAN_MOVE
    }

    /// A move is then charged for after its target is unmapped, and fails half-way if another process
    /// takes the last memory just then.
    fn is_overcommit_strict() -> bool {
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
    }

    /// Tries it on two new pages. qemu's user mode accepts `MREMAP_DONTUNMAP`, and then takes the
    /// source for unmapped.
    fn a_move_keeps_its_source() -> bool {
        let page = page_size();
        // SAFETY: the pages are new, and the source is not touched once it may be another's. It holds
        // an empty path, so `access` fails with `EFAULT` only if it cannot read that.
        unsafe {
            let source = libc::mmap(std::ptr::null_mut(), 2 * page, OPEN, PRIVATE, -1, 0);
            if source == libc::MAP_FAILED {
                return false;
            }
            let target = source.byte_add(page);
            let has_moved = libc::mremap(source, page, page, MOVE, target) == target;
            libc::access(source.cast(), libc::F_OK);
            let is_kept = !failed_with(libc::EFAULT);
            if is_kept {
                libc::munmap(source, page);
            }
            libc::munmap(target, page);
            has_moved && is_kept
        }
    }

    fn failed_with(code: c_int) -> bool {
        Error::last_os_error().raw_os_error() == Some(code)
    }

    pub enum Move {
        Done,
        /// Nothing has changed.
        Refused,
        /// Nothing has moved, and the target has lost its mapping or has a new, closed one.
        TargetClosed,
    }

    /// Moves the memory of `from` to `to`, which is as long (Linux 5.7). Both are open, and nothing
    /// uses them. `from` stays mapped, and reads as zeros.
    pub unsafe fn move_pages(from: Pages, to: Pages) -> Move {
        let (source, len) = (from.as_ptr().cast(), from.len());
        let target: *mut libc::c_void = to.as_ptr().cast();
        // SAFETY: the caller's promise.
        unsafe {
            // Most kernels unmap the target before they find that the source is several mappings,
            // as it is if the user has advised on a part. Trying to lengthen it in place finds that
            // out first. It always fails, since a claim ends with spare addresses.
            libc::mremap(source, len, len + page_size(), 0);
            if !failed_with(libc::ENOMEM) {
                return Move::Refused;
            }
            if libc::mremap(source, len, len, MOVE, target) == target {
                Move::Done
            } else if failed_with(libc::EINVAL)
                || (!map_closed(to, libc::MAP_FIXED_NOREPLACE) && failed_with(libc::EEXIST))
            {
                Move::Refused
            } else {
                Move::TargetClosed
            }
        }
    }

    /// Makes the pages resident. False if the kernel cannot.
    pub unsafe fn populate(pages: Pages) -> bool {
        // SAFETY: this advice changes no contents.
        unsafe { advise(pages, MADV_POPULATE_WRITE) }.is_ok()
    }

    /// The bytes of those among at most 2 MiB of pages that are not resident. 0 if the kernel does
    /// not tell.
    pub fn absent_bytes(pages: Pages) -> usize {
        let (page, mut states) = (page_size(), [1u8; 512]);
        let len = pages.len().min(states.len() * 4096);
        // SAFETY: this reads no page, and `states` has a byte for each.
        unsafe { libc::mincore(pages.as_ptr().cast(), len, states.as_mut_ptr()) };
        states[..len / page].iter().filter(|&state| state & 1 == 0).count() * page
    }

    /// Fills the resident pages with zeros, and discards the rest, which may be in swap. The pages
    /// are open, and nothing else refers to them. False if they have to be filled after all.
    pub unsafe fn zero_sparingly(pages: Pages) -> bool {
        // There is room for pages of 4 KiB, which qemu reports whatever its guest's are.
        const STEP: usize = 16 << 20;
        let (page, mut states) = (page_size(), [0u8; STEP / 4096]);
        let mut done = 0;
        while done < pages.len() {
            let len = (pages.len() - done).min(STEP);
            // SAFETY: the caller's promise, and `states` has a byte for each page.
            unsafe {
                let start = pages.cast::<u8>().add(done).as_ptr().cast();
                if libc::mincore(start, len, states.as_mut_ptr()) != 0 {
                    return false;
                }
                for run in states[..len / page].chunk_by(|a, b| a & 1 == b & 1) {
                    let (start, len) = (pages.cast::<u8>().add(done), run.len() * page);
                    let resident = run[0] & 1 == 1;
                    if resident || discard(NonNull::slice_from_raw_parts(start, len)).is_err() {
                        start.write_bytes(0, len);
                    }
                    done += len;
                }
            }
        }
        true
    }
}
