//! A device behind a `Box` or a `&mut` is the same device.

use super::Device;
use crate::error::Result;

/// The body of a `Device` implementation that hands every call through `&self` to `$inner`.
///
/// `all but pages` leaves out the methods that decide which pages are held. That is for a wrapper
/// that guards a limit, and so writes its own `commit`.
macro_rules! forward_device {
    ($this:ident => $inner:expr) => {
        $crate::device::forward_device!(all but pages, $this => $inner);
        $crate::device::forward_device! { @methods $this, $inner,
            [] commit(range: std::ops::Range<usize>) -> $crate::Result<()>;
            [unsafe] release(range: std::ops::Range<usize>) -> $crate::Result<()>;
            [unsafe] move_pages(from: &[std::ops::Range<usize>], to: &[std::ops::Range<usize>])
                -> $crate::Result<bool>;
            [unsafe] confine(end: usize) -> ();
            [unsafe] seal(range: std::ops::Range<usize>) -> ();
            [] consolidate(range: std::ops::Range<usize>) -> ();
        }
    };
    (all but pages, $this:ident => $inner:expr) => {
        $crate::device::forward_device! { @methods $this, $inner,
            [] id() -> $crate::DeviceId;
            [] data() -> $crate::Data;
            [] size() -> usize;
            [] capacity() -> usize;
            [] alignment() -> $crate::Alignment;
            [] page_size() -> Option<$crate::Alignment>;
            [] stream() -> Option<&$crate::Stream>;
            [] note_stream(stream: &$crate::Stream) -> ();
            [] synchronize() -> $crate::Result<()>;
            [unsafe] read(offset: usize, target: &mut [u8], stream: Option<&$crate::Stream>)
                -> $crate::Result<()>;
            [unsafe] write(offset: usize, source: &[u8], stream: Option<&$crate::Stream>)
                -> $crate::Result<()>;
            [unsafe] write_zeros(offset: usize, len: usize, stream: Option<&$crate::Stream>)
                -> $crate::Result<()>;
            [unsafe] write_from(
                offset: usize, source: $crate::Data, len: usize, stream: Option<&$crate::Stream>
            ) -> $crate::Result<()>;
            [] total_memory() -> Option<usize>;
            [] free_memory(enough: usize) -> Option<usize>;
            [] allow_peer(index: usize) -> $crate::Result<()>;
            [] prepare_for_capture() -> ();
            [] sleep_flag() -> Option<&$crate::device::SleepFlag>;
            [] first_bundle() -> Option<usize>;
            [unsafe] zero_sparingly(range: std::ops::Range<usize>) -> bool;
            [unsafe] read_many(runs: &mut [(usize, &mut [u8])], stream: Option<&$crate::Stream>)
                -> $crate::Result<()>;
            [unsafe] write_many(runs: &[(usize, &[u8])], stream: Option<&$crate::Stream>)
                -> $crate::Result<()>;
            [unsafe] copy_strided(copy: $crate::device::StridedCopy<'_>) -> $crate::Result<bool>;
        }
    };
    (@methods $this:ident, $inner:expr,
        $([$($unsafe:tt)?] $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*
    ) => {$(
        $($unsafe)? fn $name(&$this, $($arg: $type),*) -> $result {
            // SAFETY: the inner device asks what this one asked of the caller.
            $($unsafe)? { $inner.$name($($arg),*) }
        }
    )*};
}
pub(crate) use forward_device;

/// The methods that take `&mut self`, which the inner device may have overridden.
macro_rules! forward_exclusive {
    () => {
        fn reserve(&mut self, size: usize) -> Result<()> {
            (**self).reserve(size)
        }

        fn trim(&mut self, keep: usize) -> Result<()> {
            (**self).trim(keep)
        }

        fn copy_from_host(&mut self, offset: usize, source: &[u8]) -> Result<()> {
            (**self).copy_from_host(offset, source)
        }

        fn copy_to_host(&mut self, offset: usize, target: &mut [u8]) -> Result<()> {
            (**self).copy_to_host(offset, target)
        }

        fn zero(&mut self, offset: usize, len: usize) -> Result<()> {
            (**self).zero(offset, len)
        }
    };
}

// SAFETY: the box owns the device.
unsafe impl<D: Device + ?Sized> Device for Box<D> {
    forward_device!(self => **self);
    forward_exclusive!();
}

// SAFETY: the borrow is exclusive, so whoever has it is the device's only user.
unsafe impl<D: Device + ?Sized> Device for &mut D {
    forward_device!(self => **self);
    forward_exclusive!();
}
