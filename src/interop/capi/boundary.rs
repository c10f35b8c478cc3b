//! What crosses the boundary: pointers that may be null, handles, and structs that may grow.
//!
//! Arguments are declared as `Option<&T>`, which is a nullable pointer to C, so that the rest of
//! this folder is safe code.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use parking_lot::Mutex;

use crate::align::Alignment;
use crate::error::{Result, error};

pub(super) fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| error!(InvalidInput, "`{name}` is null"))
}

/// A place for a pointer, which holds null until the call succeeds.
pub(super) fn cleared<'a, T>(
    place: Option<&'a mut MaybeUninit<*mut T>>,
    name: &str,
) -> Result<&'a mut *mut T> {
    Ok(given(place, name)?.write(ptr::null_mut()))
}

/// # Safety
/// `start` is null, or points to `len` values that stay unchanged for `'a`.
pub(super) unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    let start = given(ptr::NonNull::new(start.cast_mut()), name)?;
    std::alloc::Layout::array::<T>(len)
        .map_err(|_| error!(Overflow, "`{name}` cannot be {len} long"))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), len) })
}

/// 0 stands for the default.
pub(super) fn alignment(bytes: usize) -> Result<Option<Alignment>> {
    (bytes != 0).then(|| Alignment::new(bytes)).transpose()
}

pub(super) fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Every live handle, so that destroying one twice is an error. The addresses are inverted, or a
/// leak checker would take this for a use of them.
static HANDLES: Mutex<BTreeMap<usize, TypeId>> = Mutex::new(BTreeMap::new());

pub(super) fn create<T: 'static>(value: T) -> *mut T {
    let handle = Box::into_raw(Box::new(value));
    HANDLES.lock().insert(!handle.addr(), TypeId::of::<T>());
    handle
}

/// # Safety
/// If `handle` is live, no other thread is using it.
pub(super) unsafe fn destroy<T: 'static>(handle: *mut T, name: &str) -> Result<()> {
    given(ptr::NonNull::new(handle), name)?;
    let mut handles = HANDLES.lock();
    if handles.get(&!handle.addr()) != Some(&TypeId::of::<T>()) {
        return Err(error!(
            InvalidInput,
            "`{name}` is not a live handle of its type: was it destroyed already?"
        ));
    }
    handles.remove(&!handle.addr());
    drop(handles);
    // SAFETY: `create` made it from a box of this type, and it has not been destroyed.
    drop(unsafe { Box::from_raw(handle) });
    Ok(())
}

/// A struct that starts with its own size, so that later versions can add fields at its end.
///
/// # Safety
/// The type is `repr(C)` and all integers, the first a `usize`, with no padding.
pub(super) unsafe trait Growing: Copy + Default {
    /// The size in 0.1.0, which every caller knows. It never changes.
    const FIRST_SIZE: usize;

    /// # Safety
    /// `start` is null, or points to as many bytes as its first field says.
    unsafe fn size(start: *const Self, name: &str) -> Result<usize> {
        // SAFETY: the caller's promise.
        let size = *given(unsafe { start.cast::<usize>().as_ref() }, name)?;
        if !(Self::FIRST_SIZE..=4096).contains(&size) || !size.is_multiple_of(size_of::<usize>()) {
            return Err(error!(
                InvalidInput,
                "`{name}` has a struct_size of {size}; set it to sizeof the struct"
            ));
        }
        Ok(size)
    }

    /// Fields that the caller does not know are 0. Those that we do not know must be.
    ///
    /// # Safety
    /// As [`Growing::size`].
    unsafe fn read(start: *const Self, name: &str) -> Result<Self> {
        let mut value = Self::default();
        // SAFETY: the caller's promise; and any bytes make a `Self`.
        unsafe {
            let bytes = array(start.cast::<u8>(), Self::size(start, name)?, name)?;
            let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<Self>()));
            if unknown.iter().any(|&byte| byte != 0) {
                return Err(error!(
                    InvalidInput,
                    "`{name}` sets a field that this version of the library does not have"
                ));
            }
            ptr::from_mut(&mut value).cast::<u8>().copy_from(known.as_ptr(), known.len());
        }
        Ok(value)
    }

    /// Fills the fields after the first, as far as the caller knows them. Those that we do not
    /// know become 0.
    ///
    /// # Safety
    /// As [`Growing::size`], and the bytes are writable.
    unsafe fn write(self, start: *mut Self, name: &str) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let size = Self::size(start, name)?;
            start.cast::<u8>().write_bytes(0, size);
            start.cast::<u8>().copy_from(ptr::from_ref(&self).cast(), size.min(size_of::<Self>()));
            start.cast::<usize>().write(size);
        }
        Ok(())
    }
}
