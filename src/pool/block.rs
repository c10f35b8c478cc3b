//! A pool's blocks.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::heap::{Extra, Heap};
use super::index::NodeId;
use crate::block::{Backing, BlockOf, Owner, Sealed, Writable};
use crate::device::{Data, Device, Streams};
use crate::tensor::TensorOf;

/// A block of a [`Pool`](super::Pool). It is freed when it is dropped.
pub type PoolBlock = BlockOf<Pooled>;

/// A tensor that owns a [`PoolBlock`].
pub type PoolTensor<T> = TensorOf<T, Pooled>;

static_assertions::assert_impl_all!(PoolBlock: Send, Sync);
static_assertions::assert_not_impl_any!(PoolBlock: Clone);
static_assertions::assert_eq_size!(PoolBlock, crate::Result<PoolBlock>, [usize; 5]);

/// The owner of a [`PoolBlock`].
pub struct Pooled {
    heap: NonNull<Heap>,
    /// `NONE` if the block has no range in the heap.
    pub(super) node: NodeId,
    /// `drop` always takes it, and this spares the compiler from checking.
    pub(super) extra: ManuallyDrop<Option<Box<Extra>>>,
}

static_assertions::assert_impl_all!(Heap: Send, Sync);
// SAFETY: the pointer stands for an `Arc<Heap>`.
unsafe impl Send for Pooled {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pooled {}

impl Pooled {
    /// # Safety
    /// `heap` has just counted this block among its owners, and `node` is the block's alone.
    /// Without `extra`, the node has the block's length.
    #[inline(always)]
    pub(super) unsafe fn new(heap: &Heap, node: NodeId, extra: Option<Box<Extra>>) -> Self {
        Self { heap: heap.into(), node, extra: ManuallyDrop::new(extra) }
    }

    #[inline(always)]
    fn heap(&self) -> &Heap {
        // SAFETY: a heap lives for as long as it has an owner.
        unsafe { self.heap.as_ref() }
    }
}

impl PoolBlock {
    /// The same block, copied field by field. A block that a slow path has left in memory goes
    /// through this, so that the fast path's block need not be written there and read back.
    #[inline(always)]
    pub(super) fn in_registers(self) -> Self {
        let mut this = ManuallyDrop::new(self);
        let (heap, node, extra) = (this.owner.heap, this.owner.node, this.owner.extra.take());
        let owner = Pooled { heap, node, extra: ManuallyDrop::new(extra) };
        Self { position: this.position, len: this.len, owner }
    }

    /// Has the block parked when it is dropped, as if a capture were running, so that its memory
    /// is reused only after a wait for the whole device.
    pub(crate) fn park_when_dropped(&mut self) {
        self.owner.extra.iter_mut().for_each(|extra| extra.parked = true);
    }
}

impl Drop for Pooled {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the block is an owner of its heap, and this is its end.
        unsafe {
            match ManuallyDrop::take(&mut self.extra) {
                None => Heap::free_plain(self.heap, self.node),
                Some(extra) => Heap::free(self.heap, self.node, extra),
            }
        }
    }
}

impl Backing for Pooled {
    fn device(&self) -> &dyn Device {
        &*self.heap().device.device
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
