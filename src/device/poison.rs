//! Tells AddressSanitizer which host bytes belong to a block. In any other build, does nothing.

use std::ops::Range;

use super::{Data, Device};

pub(crate) const ENABLED: bool = cfg!(asan);

/// The bytes to leave free after each block, so that one whose size is a multiple of the alignment
/// has padding too. Only where memory is plentiful, so that a gap is seldom why a request fails.
#[inline]
pub(crate) fn gap(device: &dyn Device, limited: bool) -> usize {
    usize::from(
        ENABLED && !limited && device.page_size().is_some() && device.data().host().is_some(),
    )
}

/// Makes any access to `range` of the memory at `base` an error.
#[inline]
pub(crate) fn forbid(base: Data, range: Range<usize>) {
    mark(base, range, true);
}

/// Undoes [`forbid`].
#[inline]
pub(crate) fn allow(base: Data, range: Range<usize>) {
    mark(base, range, false);
}

#[cfg(not(asan))]
#[inline]
fn mark(_: Data, _: Range<usize>, _: bool) {}

#[cfg(asan)]
fn mark(base: Data, range: Range<usize>, poisoned: bool) {
    unsafe extern "C" {
        fn __asan_poison_memory_region(start: *const u8, len: usize);
        fn __asan_unpoison_memory_region(start: *const u8, len: usize);
    }
    let mark = if poisoned { __asan_poison_memory_region } else { __asan_unpoison_memory_region };
    if let Some(start) = base.offset_by(range.start).host() {
        // SAFETY: these write only the sanitizer's shadow of the range.
        unsafe { mark(start.as_ptr(), range.len()) };
    }
}
