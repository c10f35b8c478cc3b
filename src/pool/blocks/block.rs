//! A pool's blocks.

use std::fmt;
use std::mem::ManuallyDrop;

use crate::block::{Backing, BlockOf, Owner, Sealed, Writable};
use crate::device::{Data, Device, SleepFlag, Streams};
use crate::pool::heap::{Extra, Freed, Heap, HeapRef, NodeId};
use crate::tensor::TensorOf;

/// A block of a [`Pool`](crate::Pool). It is freed when it is dropped.
pub type PoolBlock = BlockOf<Pooled>;

/// A tensor that owns a [`PoolBlock`].
pub type PoolTensor<T> = TensorOf<T, Pooled>;

static_assertions::assert_impl_all!(PoolBlock: Send, Sync);
static_assertions::assert_not_impl_any!(PoolBlock: Clone);
static_assertions::assert_eq_size!(PoolBlock, crate::Result<PoolBlock>, [usize; 5]);

/// The owner of a [`PoolBlock`].
pub struct Pooled {
    /// `drop` always takes this and `extra`, which spares the compiler from checking.
    heap: ManuallyDrop<HeapRef>,
    pub(super) range: HeapRange,
    extra: ManuallyDrop<Option<Box<Extra>>>,
}

/// One word, so that it moves in one register.
#[derive(Clone, Copy)]
pub(super) struct HeapRange(u64);

impl HeapRange {
    /// `node` is `NONE` if the block has no range in the heap. `padding` is by how much the range is
    /// longer than the block, if that has no `extra`.
    #[inline(always)]
    pub fn new(node: NodeId, padding: u32) -> Self {
        Self(u64::from(node.0) | u64::from(padding) << 32)
    }

    #[inline(always)]
    pub fn node(self) -> NodeId {
        NodeId(self.0 as u32)
    }

    #[inline(always)]
    fn padding(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl Pooled {
    /// For a block that has nothing but its range.
    #[inline(always)]
    pub(in crate::pool) fn plain(heap: HeapRef, node: NodeId, padding: u32) -> Self {
        Self {
            heap: ManuallyDrop::new(heap),
            range: HeapRange::new(node, padding),
            extra: ManuallyDrop::new(None),
        }
    }

    pub(in crate::pool) fn with_extra(heap: HeapRef, node: NodeId, extra: Extra) -> Self {
        let extra = ManuallyDrop::new(Some(Box::new(extra)));
        Self { heap: ManuallyDrop::new(heap), range: HeapRange::new(node, 0), extra }
    }

    #[inline(always)]
    pub(in crate::pool) fn heap(&self) -> &Heap {
        &self.heap
    }

    /// The block's `extra`. A plain block, which has `len` bytes, gets one.
    pub(in crate::pool) fn force_extra(&mut self, len: usize) -> &mut Extra {
        let parking = std::sync::Weak::new();
        let plain = || Box::new(Extra { len, streams: None, entry: None, parking, parked: false });
        self.extra.get_or_insert_with(plain)
    }

    /// Makes the block's pool ready for a capture.
    pub(super) fn prepare_for_capture(&self) {
        let parking = self.extra.as_ref().and_then(|extra| extra.parking.upgrade());
        self.heap.pool.prepare_for_capture(parking.as_deref());
    }

    pub(super) fn parts(&mut self) -> (&Heap, Option<&mut Extra>) {
        (&self.heap, self.extra.as_deref_mut())
    }
}

impl PoolBlock {
    /// The same block, copied field by field. A block that a slow path has left in memory goes
    /// through this, so that the fast path's block need not be written there and read back.
    #[inline(always)]
    pub(in crate::pool) fn in_registers(self) -> Self {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped.
        let heap = ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut this.owner.heap) });
        let extra = ManuallyDrop::new(this.owner.extra.take());
        Self {
            position: this.position,
            len: this.len,
            owner: Pooled { heap, range: this.owner.range, extra },
        }
    }

    /// Has the block wake with these bytes from a sleep that discards. That has to be undone, with
    /// `None`, before it is dropped.
    pub(crate) fn set_constant(&self, bytes: Option<&[u8]>) {
        self.owner.heap().pool.lender.with(|state| match bytes {
            Some(bytes) => state.sleep.constants.insert(self.offset(), bytes.into()),
            None => state.sleep.constants.remove(&self.offset()),
        });
    }

    /// Has the block parked when it is dropped, so that its memory is reused only after a wait for
    /// the whole device.
    pub(crate) fn park_when_dropped(&mut self) {
        if let Some(extra) = &mut *self.owner.extra {
            extra.parked = true;
        }
    }
}

impl Drop for Pooled {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the block's end.
        let (heap, extra) =
            unsafe { (ManuallyDrop::take(&mut self.heap), ManuallyDrop::take(&mut self.extra)) };
        match extra {
            None => heap.free_plain(self.range.node(), self.range.padding()),
            Some(extra) => free_with_extra(heap, self.range.node(), extra),
        }
    }
}

#[inline(never)]
fn free_with_extra(heap: HeapRef, node: NodeId, extra: Box<Extra>) {
    Freed { heap, node, extra }.free();
}

impl Backing for Pooled {
    fn device(&self) -> &dyn Device {
        self.heap().pool.lender.device()
    }

    #[inline]
    fn data(&self) -> Data {
        self.heap().data
    }

    #[inline]
    fn base(&self) -> usize {
        self.heap().base
    }

    fn streams(&self) -> Option<&Streams> {
        self.extra.as_ref()?.streams.as_ref()
    }

    #[inline]
    fn sleep_flag(&self) -> Option<&SleepFlag> {
        Some(&self.heap().pool.sleep)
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
