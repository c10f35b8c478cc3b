//! What crosses the boundary: pointers that may be null, and structs that give their size.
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

/// A struct that starts with its own size. That shows a caller who was built with another version's
/// header, before any of its other fields is touched.
///
/// # Safety
/// The type is `repr(C)`, and its first field is a `usize`.
pub(super) unsafe trait SizedStruct: Copy + Default {
    /// # Safety
    /// `start` is null, or points to a `usize`.
    unsafe fn check_size(start: *const Self, name: &str) -> Result<()> {
        // SAFETY: the caller's promise.
        let size = *given(unsafe { start.cast::<usize>().as_ref() }, name)?;
        let expected = size_of::<Self>();
        if size != expected {
            return Err(error!(
                InvalidInput,
                "`{name}` has a struct_size of {size}, and this library's is {expected}: set it to \
                 sizeof the struct, and build with this library's header"
            ));
        }
        Ok(())
    }

    /// # Safety
    /// `start` is null, or points to as many bytes as its first field says.
    unsafe fn read(start: *const Self, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise, and the size is that of `Self`.
        unsafe {
            Self::check_size(start, name)?;
            Ok(start.read())
        }
    }

    /// The same for options, where null means the defaults.
    ///
    /// # Safety
    /// As [`SizedStruct::read`].
    unsafe fn read_options(start: *const Self) -> Result<Self> {
        // SAFETY: the caller's promise.
        if start.is_null() { Ok(Self::default()) } else { unsafe { Self::read(start, "options") } }
    }

    /// Fills the fields after the first.
    ///
    /// # Safety
    /// As [`SizedStruct::read`], and the bytes are writable.
    unsafe fn write(self, start: *mut Self, name: &str) -> Result<()> {
        // SAFETY: the caller's promise, and the size is that of `Self`.
        unsafe {
            Self::check_size(start, name)?;
            start.write(self);
            start.cast::<usize>().write(size_of::<Self>());
        }
        Ok(())
    }
}
