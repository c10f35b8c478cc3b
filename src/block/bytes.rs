//! The block type: its place, its parts and its host slices.

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

use super::{Backing, Borrowed, Owner, Shared, Unique, Writable};
use crate::device::{Data, DeviceId, SleepFlag};
use crate::error::{Result, error};

/// A range of bytes on a device. See the aliases, such as [`Block`].
///
/// A new block's contents are left-overs of earlier blocks.
///
/// ```
/// use device_arena::{Arena, CpuDevice};
///
/// let arena = Arena::new(CpuDevice::new()?);
/// let mut block = arena.alloc(4)?;
/// block.copy_from_host(b"abcd")?; // on any device
/// assert_eq!(block.view().narrow(1..3)?.as_slice()?, b"bc"); // on host memory
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct BlockOf<O> {
    /// See `Data::position`. Stored, because a kernel launch takes its arguments by reference.
    pub(crate) position: usize,
    pub(crate) len: usize,
    pub(crate) owner: O,
}

/// A writable block that borrows its memory, from an arena or from another block.
pub type Block<'a> = BlockOf<Unique<'a>>;

/// A read-only view of a block.
pub type BlockView<'a> = BlockOf<Shared<'a>>;

static_assertions::assert_impl_all!(Block<'static>: Send, Sync);
static_assertions::assert_not_impl_any!(Block<'static>: Clone);
static_assertions::assert_impl_all!(BlockView<'static>: Send, Sync, Copy);
static_assertions::assert_eq_size!(Block<'static>, Result<Block<'static>>, [usize; 4]);
static_assertions::const_assert!(!std::mem::needs_drop::<Block<'static>>());

impl<O: Owner> BlockOf<O> {
    /// # Safety
    /// For as long as `owner` lives, the `len` bytes at `position` are held by its device, and no
    /// other block can write them, nor read them if `O` is [`Writable`].
    #[inline(always)]
    pub(crate) unsafe fn new(position: usize, len: usize, owner: O) -> Self {
        Self { position, len, owner }
    }

    #[inline]
    pub(crate) fn backing(&self) -> &dyn Backing {
        self.owner.backing()
    }

    /// Bytes from the device's [`data`](crate::Device::data) to the block.
    #[inline]
    pub fn offset(&self) -> usize {
        self.position - self.backing().base()
    }

    /// The length in bytes, as requested.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the block starts.
    #[inline]
    pub fn data(&self) -> Data {
        let base = self.backing().data();
        base.offset_by(self.position - base.position())
    }

    /// The device that the block is on.
    pub fn device_id(&self) -> DeviceId {
        self.backing().device().id()
    }

    /// Borrows the block, read-only.
    #[inline]
    pub fn view(&self) -> BlockView<'_> {
        BlockOf { position: self.position, len: self.len, owner: Shared(self.backing()) }
    }

    /// The bytes.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot read the device; `Asleep` while its pool is.
    #[inline]
    pub fn as_slice(&self) -> Result<&[u8]> {
        // SAFETY: held host memory is initialised, and `&self` keeps writers away.
        Ok(unsafe { self.host()?.as_ref() })
    }

    #[inline]
    pub(crate) fn check_awake(&self) -> Result<()> {
        self.backing().sleep_flag().map_or(Ok(()), SleepFlag::check)
    }

    #[inline]
    pub(crate) fn host(&self) -> Result<NonNull<[u8]>> {
        self.check_awake()?;
        match self.data().host() {
            Some(start) => Ok(NonNull::slice_from_raw_parts(start, self.len)),
            None => Err(self.device_id().not_host()),
        }
    }
}

impl<O: Writable> BlockOf<O> {
    /// Borrows the block, for example to cut it up and have it back whole afterwards.
    #[inline]
    pub fn view_mut(&mut self) -> Block<'_> {
        BlockOf { position: self.position, len: self.len, owner: Unique(self.backing()) }
    }

    /// The bytes, to write.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot write the device.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        // SAFETY: held host memory is initialised, and only this block can reach these bytes.
        Ok(unsafe { self.host()?.as_mut() })
    }
}

impl<O: Borrowed> BlockOf<O> {
    /// The bytes in `range`. They are aligned only as far as `range.start` is.
    ///
    /// # Errors
    /// `InvalidInput` if `range` is not within the block.
    #[inline]
    pub fn narrow(self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            return Err(error!(
                InvalidInput,
                "{range:?} is not a range of a block of {} bytes", self.len
            ));
        }
        Ok(Self { position: self.position + range.start, len: range.len(), owner: self.owner })
    }

    /// The first `len` bytes, and the rest.
    ///
    /// # Errors
    /// `InvalidInput` if the block is shorter.
    pub fn split_at(self, len: usize) -> Result<(Self, Self)> {
        let rest = len..self.len;
        // SAFETY: the two ranges are disjoint.
        Ok((unsafe { self.duplicate() }.narrow(0..len)?, self.narrow(rest)?))
    }

    /// # Safety
    /// If the block is writable, the two are used for different bytes.
    pub(crate) unsafe fn duplicate(&self) -> Self {
        // SAFETY: the caller's promise.
        Self { position: self.position, len: self.len, owner: unsafe { self.owner.duplicate() } }
    }
}

impl<'a> Block<'a> {
    /// The bytes, for as long as the block could have lived.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot write the device.
    #[inline]
    pub fn into_slice(self) -> Result<&'a mut [u8]> {
        // SAFETY: as `as_mut_slice`; the block had the bytes for `'a`, and is used up.
        Ok(unsafe { self.host()?.as_mut() })
    }
}

impl<'a> BlockView<'a> {
    /// The bytes, for as long as the view could have lived.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot read the device.
    #[inline]
    pub fn into_slice(self) -> Result<&'a [u8]> {
        // SAFETY: as `as_slice`; nothing writes the bytes during `'a`.
        Ok(unsafe { self.host()?.as_ref() })
    }
}

impl<'a> From<Block<'a>> for BlockView<'a> {
    #[inline]
    fn from(block: Block<'a>) -> Self {
        Self { position: block.position, len: block.len, owner: Shared(block.owner.0) }
    }
}

impl<O: Owner> fmt::Debug for BlockOf<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("device", &self.device_id())
            .field("offset", &self.offset())
            .field("len", &self.len)
            .finish()
    }
}
