//! What Windows can do with pages. Exactly those that are held are committed.
//!
//! Every `unsafe` function here must be given whole pages of a claim. Its comment says what more it
//! needs.

use std::io::{Error, Result};
use std::ptr::{self, NonNull};

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE,
    VirtualAlloc, VirtualFree,
};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

use super::layout::Access;

type Pages = NonNull<[u8]>;

/// The same on x86-64 and on 64-bit Arm.
pub fn page_size() -> usize {
    4096
}

fn memory_status() -> MEMORYSTATUSEX {
    let mut status =
        MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..<_>::default() };
    // SAFETY: the structure has the length that it states.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status
}

pub fn machine_memory() -> usize {
    memory_status().ullTotalPhys as usize
}

pub fn free_addresses() -> usize {
    memory_status().ullAvailVirtual as usize
}

pub fn claim(len: usize) -> Result<NonNull<u8>> {
    // SAFETY: a new claim disturbs nothing.
    let start = unsafe { VirtualAlloc(ptr::null(), len, MEM_RESERVE, PAGE_NOACCESS) };
    NonNull::new(start.cast()).ok_or_else(Error::last_os_error)
}

/// `pages` is a whole claim, which nothing uses again.
pub unsafe fn free(pages: Pages) {
    // SAFETY: the caller's promise.
    unsafe { VirtualFree(pages.as_ptr().cast(), 0, MEM_RELEASE) };
}

/// A page that is not committed is closed already.
pub unsafe fn change(_: Pages, _: Access, _: Access) -> Result<()> {
    Ok(())
}

pub unsafe fn back(pages: Pages) -> Result<()> {
    // SAFETY: committing changes no contents.
    let start =
        unsafe { VirtualAlloc(pages.as_ptr().cast(), pages.len(), MEM_COMMIT, PAGE_READWRITE) };
    if start.is_null() { Err(Error::last_os_error()) } else { Ok(()) }
}

/// Returns the pages, which nothing uses.
pub unsafe fn discard(pages: Pages) -> Result<()> {
    // SAFETY: the caller's promise.
    let done = unsafe { VirtualFree(pages.as_ptr().cast(), pages.len(), MEM_DECOMMIT) };
    if done == 0 { Err(Error::last_os_error()) } else { Ok(()) }
}
