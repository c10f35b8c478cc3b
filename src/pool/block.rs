//! A pool's blocks: how they are freed, and how one becomes a device.

use std::fmt;
use std::sync::Arc;

use super::handle::Shared;
use super::index::{COMMON, NodeId};
use super::ledger::EntryId;
use crate::align::Alignment;
use crate::block::{Backing, BlockOf, Owner, Sealed, Writable};
use crate::device::{Data, Device, DeviceId, Stream, Streams};
use crate::error::Result;
use crate::tensor::TensorOf;

/// A block of a [`Pool`](super::Pool). It is freed when it is dropped.
pub type PoolBlock = BlockOf<Pooled>;

/// A tensor that owns a [`PoolBlock`].
pub type PoolTensor<T> = TensorOf<T, Pooled>;

static_assertions::assert_impl_all!(PoolBlock: Send, Sync);
static_assertions::assert_not_impl_any!(PoolBlock: Clone);

/// The owner of a [`PoolBlock`].
pub struct Pooled {
    pub(super) shared: Arc<Shared>,
    /// What the pool counts as live. A tensor may have shortened the block's own length.
    pub(super) len: usize,
    /// `NONE` if the block takes no room.
    pub(super) node: NodeId,
    /// Absent where freeing is no more than giving `node` back.
    pub(super) extra: Option<Box<Extra>>,
}

pub(super) struct Extra {
    pub streams: Option<Streams>,
    pub entry: Option<EntryId>,
    pub set_aside: bool,
}

impl PoolBlock {
    /// Has the block set aside when it is dropped, as if a capture were running, so that its memory
    /// is reused only after a wait for the whole device.
    pub(crate) fn set_aside_when_dropped(&mut self) {
        self.owner.extra.iter_mut().for_each(|extra| extra.set_aside = true);
    }
}

impl Freed {
    pub fn was_used_on(&self, stream: &Stream) -> bool {
        self.extra.streams.as_ref().is_some_and(|streams| streams.contains(stream))
    }
}

/// A dropped block that the pool has yet to take back.
pub(super) struct Freed {
    len: usize,
    node: NodeId,
    extra: Box<Extra>,
}

impl Drop for Pooled {
    #[inline]
    fn drop(&mut self) {
        match self.extra.take() {
            None => self.shared.free_plain(self.node, self.len),
            Some(extra) => self.shared.free(Freed { len: self.len, node: self.node, extra }),
        }
    }
}

impl Shared {
    fn free_plain(&self, node: NodeId, len: usize) {
        let mut state = self.state.lock();
        state.poison(self.data, node, len, 0);
        state.counts.freed(len);
        state.index.free(node, COMMON);
    }

    #[inline(never)]
    pub(super) fn free(&self, mut freed: Freed) {
        let capturing = freed.extra.streams.as_mut().is_some_and(|Streams { own, others }| {
            others.get_mut().iter().chain([&*own]).any(|stream| stream.raw().is_capturing())
        });
        let state = &mut *self.state.lock();
        if std::mem::take(&mut freed.extra.set_aside) || capturing {
            return state.captured.push(freed);
        }
        let (len, node, Extra { streams, entry, .. }) = (freed.len, freed.node, *freed.extra);
        state.counts.freed(len);
        if let Some(entry) = entry {
            state.ledger.close(entry);
        }
        if node == NodeId::NONE {
            return;
        }
        state.tails.remove(&state.index.range(node).start);
        state.poison(self.data, node, len, 0);
        match streams {
            Some(Streams { own, others }) => {
                state.lanes.free(&mut state.index, node, own, others.into_inner())
            }
            None => state.index.free(node, COMMON),
        }
    }
}

impl Backing for Pooled {
    fn device(&self) -> &dyn Device {
        &*self.shared.device
    }

    #[inline]
    fn data(&self) -> Data {
        self.shared.data
    }

    #[inline]
    fn base(&self) -> usize {
        self.shared.base
    }

    fn streams(&self) -> Option<&Streams> {
        self.extra.as_ref()?.streams.as_ref()
    }
}

impl Sealed for Pooled {
    #[inline]
    fn backing(&self) -> &dyn Backing {
        self
    }
}

impl Owner for Pooled {}
impl Writable for Pooled {}

impl fmt::Debug for Pooled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pooled")
    }
}

/// A [`PoolBlock`] as a device of fixed capacity: one pool, and an arena for each request.
///
/// ```
/// use device_arena::{Arena, CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// let arena = Arena::new(pool.alloc(1 << 20)?.into_device()?);
/// arena.zeros::<f32>(&[512, 512])?;
/// drop(arena);
/// assert_eq!(pool.stats().live_bytes(), 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct BlockDevice(PoolBlock);

impl PoolBlock {
    /// Turns the block into a device on the block's stream, after the work queued on the block.
    ///
    /// # Errors
    /// `Capturing` or `System` if that stream cannot wait for another that used the block, which
    /// is then freed.
    pub fn into_device(self) -> Result<BlockDevice> {
        self.stream().map_or(Ok(()), |own| self.use_on(own))?;
        Ok(BlockDevice(self))
    }
}

impl BlockDevice {
    fn inner(&self) -> &dyn Device {
        self.0.backing().device()
    }
}

// SAFETY: the block is aligned, held and this device's alone. Each transfer goes to the pool's
// device, shifted by the block's offset, and by default on the block's stream.
unsafe impl Device for BlockDevice {
    fn id(&self) -> DeviceId {
        self.0.device_id()
    }

    fn data(&self) -> Data {
        self.0.data()
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn alignment(&self) -> Alignment {
        self.0.owner.shared.alignment
    }

    fn stream(&self) -> Option<&Stream> {
        self.0.stream()
    }

    /// The block is then freed after that stream, whatever becomes of the allocator inside it.
    fn note_stream(&self, stream: &Stream) {
        self.0.backing().streams().inspect(|streams| streams.remember(stream));
        self.inner().note_stream(stream);
    }

    fn synchronize(&self) -> Result<()> {
        self.inner().synchronize()
    }

    unsafe fn read(&self, offset: usize, target: &mut [u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise covers the same bytes.
        unsafe { self.inner().read(self.0.offset() + offset, target, stream.or(self.stream())) }
    }

    unsafe fn write(&self, offset: usize, source: &[u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: as in `read`.
        unsafe { self.inner().write(self.0.offset() + offset, source, stream.or(self.stream())) }
    }

    unsafe fn write_zeros(&self, offset: usize, len: usize, stream: Option<&Stream>) -> Result<()> {
        // SAFETY: as in `read`.
        unsafe { self.inner().write_zeros(self.0.offset() + offset, len, stream.or(self.stream())) }
    }

    unsafe fn write_from(
        &self,
        offset: usize,
        source: Data,
        len: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        // SAFETY: as in `read`.
        unsafe {
            self.inner().write_from(self.0.offset() + offset, source, len, stream.or(self.stream()))
        }
    }
}
