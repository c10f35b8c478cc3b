//! Tells AddressSanitizer which host bytes belong to a block. In any other build, does nothing.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Data, Device};
use crate::sync::{ForkDelay, Guard, Lock, Rank, forks};

pub(crate) const ENABLED: bool = cfg!(asan);

/// The bytes to leave free after each block, so that one whose size is a multiple of the alignment
/// has padding too. Only where memory is plentiful, so that a gap is seldom why a request fails.
#[inline]
pub(crate) fn gap(device: &dyn Device, limited: bool) -> usize {
    usize::from(
        ENABLED && !limited && device.page_size().is_some() && device.data().host().is_some(),
    )
}

/// Poison is laid under this lock, so none is on its way once a pause has begun. It is made with the
/// first pool, since a lock cannot be made under another.
static PAUSES: OnceLock<Lock<Vec<usize>>> = OnceLock::new();

/// The count of forks at which each pause began. A child has no thread to end its parent's.
fn pauses() -> Option<Guard<'static, Vec<usize>>> {
    PAUSES.get().map(Lock::lock)
}

/// Poisons nothing until the result is dropped. That is for copies of whole pages, on which other
/// threads may free blocks.
pub(crate) fn pause() -> impl Drop {
    if let Some(mut all) = pauses() {
        all.push(forks());
    }
    scopeguard::guard(forks(), |begun| {
        if let Some(mut all) = pauses()
            && let Some(at) = all.iter().position(|&it| it == begun)
        {
            all.swap_remove(at);
        }
    })
}

/// Makes any access to `range` of the memory at `base` an error.
#[inline]
pub(crate) fn forbid(base: Data, range: Range<usize>) {
    if ENABLED {
        let all = pauses();
        if !all.as_ref().is_some_and(|all| all.contains(&forks())) {
            mark(base, range, true);
        }
    }
}

/// Undoes [`forbid`].
#[inline]
pub(crate) fn allow(base: Data, range: Range<usize>) {
    mark(base, range, false);
}

/// The parts of a device that have been poisoned. Lifting poison writes an eighth of the bytes that
/// it covers, so it must skip the vast ranges that can lie between blocks.
pub(crate) struct Regions(Box<[AtomicBool]>);

impl Regions {
    const LEN: usize = 16 << 20;

    pub fn of(device: &dyn Device) -> Self {
        if ENABLED && PAUSES.get().is_none() {
            let _no_fork = ForkDelay::new();
            PAUSES.get_or_init(|| Lock::new(Rank::Leaf, Vec::new()));
        }
        let len = if ENABLED && device.data().host().is_some() { device.capacity() } else { 0 };
        Self((0..len.div_ceil(Self::LEN)).map(|_| AtomicBool::new(false)).collect())
    }

    /// As [`forbid`], until [`allow`] or [`Regions::allow_all`].
    pub fn forbid(&self, base: Data, range: Range<usize>) {
        let touched = self.0.get(range.start / Self::LEN..range.end.div_ceil(Self::LEN));
        touched.into_iter().flatten().for_each(|region| region.store(true, Relaxed));
        forbid(base, range);
    }

    pub fn allow_all(&self, device: &dyn Device) {
        for (index, _) in self.0.iter().enumerate().filter(|(_, region)| region.load(Relaxed)) {
            let start = index * Self::LEN;
            allow(device.data(), start..device.capacity().min(start + Self::LEN));
        }
    }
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
