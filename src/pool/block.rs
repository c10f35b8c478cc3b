//! A pool's blocks.

use std::fmt;
use std::sync::Arc;

use super::heap::{Extra, Freed, Heap};
use super::ranges::NodeId;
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
    pub(super) heap: Arc<Heap>,
    /// `NONE` if the block has no range in the heap.
    pub(super) node: NodeId,
    /// By how much that range is longer than the block, unless `extra` says.
    pub(super) padding: u32,
    pub(super) extra: Option<Box<Extra>>,
}

impl PoolBlock {
    /// Has the block parked when it is dropped, as if a capture were running, so that its memory
    /// is reused only after a wait for the whole device.
    pub(crate) fn park_when_dropped(&mut self) {
        self.owner.extra.iter_mut().for_each(|extra| extra.parked = true);
    }
}

impl Drop for Pooled {
    #[inline]
    fn drop(&mut self) {
        match self.extra.take() {
            None => self.heap.free_plain(self.node, self.padding as usize),
            Some(extra) => Freed { heap: self.heap.clone(), node: self.node, extra }.free(),
        }
    }
}

impl Backing for Pooled {
    fn device(&self) -> &dyn Device {
        self.heap.account.lender.device()
    }

    #[inline]
    fn data(&self) -> Data {
        self.heap.data
    }

    #[inline]
    fn base(&self) -> usize {
        self.heap.base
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
