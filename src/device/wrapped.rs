//! Memory that the caller already has.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

use parking_lot::Mutex;

use super::{Data, Device, DeviceId, DeviceKind};
use crate::align::Alignment;

/// A device over an existing buffer. It allocates nothing, and cannot grow or return pages.
///
/// The device starts at the buffer's first aligned address and is usable to its last byte, so its
/// size can be up to one alignment less than the buffer's.
///
/// ```
/// use device_arena::{Alignment, Device, WrappedDevice};
///
/// let mut buffer = vec![0u8; 1000];
/// let mut device = WrappedDevice::from_slice(&mut buffer).with_alignment(Alignment::new(1)?);
/// assert_eq!(device.size(), 1000);
/// assert!(device.reserve(1001).is_err());
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct WrappedDevice<'a> {
    buffer: Buffer,
    id: DeviceId,
    alignment: Alignment,
    borrow: PhantomData<&'a mut [u8]>,
}

struct Buffer {
    start: Data,
    len: usize,
    /// The mutex is never locked. It makes a deleter that is only `Send` shareable.
    deleter: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl<'a> WrappedDevice<'a> {
    /// Borrows `buffer`.
    pub fn from_slice(buffer: &'a mut [u8]) -> Self {
        // SAFETY: the slice is initialised, and borrowed exclusively for `'a`.
        unsafe { Self::from_raw(NonNull::from(&mut *buffer).cast(), buffer.len()) }
    }

    /// Takes `buffer`, and frees it when the device is dropped.
    pub fn from_vec(mut buffer: Vec<u8>) -> Self {
        let start = NonNull::new(buffer.as_mut_ptr()).unwrap_or(NonNull::dangling());
        // SAFETY: moving a `Vec` leaves its bytes in place, and the deleter only drops it.
        unsafe { Self::from_raw_with_deleter(start, buffer.len(), move || drop(buffer)) }
    }

    /// Uses `len` bytes at `start`, and never frees them.
    ///
    /// # Safety
    /// For as long as the device has them, the bytes are one allocation that any thread may read
    /// and write, and that nothing else uses. They are initialised host memory, unless the device
    /// is given a GPU's id ([`with_id`](Self::with_id)) before any other use.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        let buffer = Buffer { start: Data::Host(start), len, deleter: Mutex::new(None) };
        Self { buffer, id: DeviceId::CPU, alignment: Alignment::DEFAULT, borrow: PhantomData }
    }

    /// As [`from_raw`](Self::from_raw), and calls `deleter` exactly once: when the device is
    /// dropped or re-pointed.
    ///
    /// # Safety
    /// As [`from_raw`](Self::from_raw).
    pub unsafe fn from_raw_with_deleter(
        start: NonNull<u8>,
        len: usize,
        deleter: impl FnOnce() + Send + 'static,
    ) -> Self {
        // SAFETY: the caller's promise.
        let mut device = unsafe { Self::from_raw(start, len) };
        *device.buffer.deleter.get_mut() = Some(Box::new(deleter));
        device
    }

    /// Names the device. The default is `cpu`.
    ///
    /// Any kind but `cpu` and `pinned` marks the buffer, for good, as memory that the host must
    /// not touch: its blocks have addresses, but no slices, fills or copies.
    #[must_use]
    pub fn with_id(mut self, id: DeviceId) -> Self {
        self.id = id;
        self.hide_from_host_if_foreign();
        self
    }

    /// Sets the least alignment of every block. The default is 256.
    #[must_use]
    pub fn with_alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = alignment;
        self
    }

    /// Lets go of the buffer and takes `other`'s. The id and the alignment stay.
    pub fn repoint(&mut self, other: Self) {
        let old = std::mem::replace(&mut self.buffer, other.buffer);
        self.hide_from_host_if_foreign();
        // Last, because a deleter may panic.
        drop(old);
    }

    fn hide_from_host_if_foreign(&mut self) {
        if !matches!(self.id.kind(), DeviceKind::Cpu | DeviceKind::Pinned) {
            self.buffer.start = Data::Device(self.buffer.start.position() as u64);
        }
    }

    fn skip(&self) -> usize {
        self.alignment.padding(self.buffer.start.position())
    }
}

// SAFETY: each constructor's caller gave up the buffer. If the first aligned address lies beyond
// it, the size is 0 and that address is never followed.
unsafe impl Device for WrappedDevice<'_> {
    fn id(&self) -> DeviceId {
        self.id
    }

    fn data(&self) -> Data {
        self.buffer.start.offset_by(self.skip())
    }

    fn size(&self) -> usize {
        self.buffer.len.saturating_sub(self.skip())
    }

    fn capacity(&self) -> usize {
        self.size()
    }

    fn alignment(&self) -> Alignment {
        self.alignment
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter.get_mut().take() {
            deleter();
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:?}", self.len, self.start)
    }
}
