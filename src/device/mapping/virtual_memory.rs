//! The calls that a GPU's driver needs for a [`Mapping`](super::Mapping) to grow on it.

use std::fmt::Display;

use crate::align::Alignment;
use crate::device::DeviceId;
use crate::error::{Error, Result};

/// A driver that hands out addresses and memory separately, and maps one onto the other.
///
/// # Safety
/// Each method does what it says. Memory is unmapped on the strength of [`wait`](Self::wait).
pub(crate) unsafe trait VirtualMemory {
    /// Proof that the calling thread may call the driver, also during a graph capture.
    type Entered;
    /// Memory without an address, which is returned when it is dropped and mapped nowhere.
    type Memory;

    fn id(&self) -> DeviceId;

    fn enter(&self) -> Result<Self::Entered>;

    /// Waits for all the work that could use the memory, and enters.
    fn wait(&self) -> Result<Self::Entered>;

    /// Claims `len` bytes of addresses, and gives the first.
    fn claim(&self, len: usize, alignment: Alignment, _: &Self::Entered) -> Result<u64>;

    /// # Safety
    /// This is exactly what was claimed, and nothing is mapped in it. The thread has entered.
    unsafe fn unclaim(&self, address: u64, len: usize) -> Result<()>;

    /// Fails if the GPU has fewer than `bytes` free. Finding that out by allocating would starve
    /// its other users meanwhile.
    fn check_free(&self, bytes: usize, _: &Self::Entered) -> Result<()>;

    /// Takes `len` bytes, which are whole pages.
    fn allocate(&self, len: usize, _: &Self::Entered) -> Result<Self::Memory>;

    /// The same memory may be mapped at several addresses.
    ///
    /// # Safety
    /// The addresses are claimed and unmapped, and `memory` is as long. The thread has entered.
    unsafe fn map(&self, address: u64, len: usize, memory: &Self::Memory) -> Result<()>;

    /// Lets the GPU and its peers read and write `len` bytes at `address`.
    ///
    /// # Safety
    /// Those bytes are whole mappings. The thread has entered.
    unsafe fn allow_access(&self, address: u64, len: usize) -> Result<()>;

    /// # Safety
    /// One allocation is mapped at exactly these addresses, and no queued work uses it. The thread
    /// has entered.
    unsafe fn unmap(&self, address: u64, len: usize) -> Result<()>;
}

/// Says what was being done when the driver failed.
pub(crate) fn while_doing(id: DeviceId, action: impl Display, cause: &Error) -> Error {
    let text = cause.to_string();
    let text = text.split_once(": ").map_or(&*text, |(_device, text)| text);
    Error::new(cause.kind(), format!("{id}: cannot {action}: {text}"))
}
