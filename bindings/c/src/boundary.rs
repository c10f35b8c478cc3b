//! What crosses the boundary: pointers that may be null, and structs that may grow.
//!
//! Arguments are declared as `Option<&T>`, which is a nullable pointer to C, so that the rest of
//! this crate is safe code.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use device_arena::{Alignment, Data, Result};

use super::status::error;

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
    // SAFETY: the caller's promise.
    Ok(unsafe { span(start.cast_mut(), len, name)?.as_ref() })
}

/// # Safety
/// `start` is null, or points to room for `len` values that nothing else uses for `'a`.
pub(super) unsafe fn room<'a, T>(
    start: *mut T,
    len: usize,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { span(start.cast(), len, name)?.as_mut() })
}

/// An empty array may be null.
fn span<T>(start: *mut T, len: usize, name: &str) -> Result<NonNull<[T]>> {
    let start = if len > 0 { given(NonNull::new(start), name)? } else { NonNull::dangling() };
    std::alloc::Layout::array::<T>(len)
        .map_err(|_| error!(Overflow, "`{name}` cannot be {len} long"))?;
    Ok(NonNull::slice_from_raw_parts(start, len))
}

/// `None` for null.
///
/// # Safety
/// `start` is null, or a C string that stays unchanged for `'a`.
pub(super) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_str());
    text.transpose().map_err(|cause| error!(InvalidInput, "`{name}` is not UTF-8: {cause}"))
}

/// Stores a call's result, which is not a pointer.
pub(super) fn give<T>(place: Option<&mut MaybeUninit<T>>, name: &str, value: T) -> Result<()> {
    given(place, name)?.write(value);
    Ok(())
}

/// 0 stands for no limit.
pub(super) fn limit(bytes: usize) -> usize {
    if bytes > 0 { bytes } else { usize::MAX }
}

/// 0 stands for the default.
pub(super) fn alignment(bytes: usize) -> Result<Option<Alignment>> {
    (bytes != 0).then(|| Alignment::new(bytes)).transpose()
}

pub(super) fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

pub(super) fn address(data: Data) -> Result<*mut c_void> {
    given(data.address(), "the address").map(pointer)
}

/// A struct that starts with its own size, so that later versions can add fields at its end.
///
/// # Safety
/// The type is `repr(C)` and all integers or raw pointers, the first a `usize`, with no padding.
pub(super) unsafe trait Growing: Copy + Default {
    /// The size at its first release, which every caller knows. It never changes.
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

    /// The same for options, where null means the defaults.
    ///
    /// # Safety
    /// As [`Growing::size`].
    unsafe fn read_options(start: *const Self) -> Result<Self> {
        // SAFETY: the caller's promise.
        if start.is_null() { Ok(Self::default()) } else { unsafe { Self::read(start, "options") } }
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
