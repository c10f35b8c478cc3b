//! A pool's blocks.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use super::heap::{Extra, Freed, Heap};
use super::heap_state::HeapState;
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
///
/// With an `extra`, its pointer is an `Arc` of its heap. A plain block saves those two atomic
/// operations: the heap counts such blocks under its lock, and keeps itself
/// alive while there are any.
pub struct Pooled {
    heap: NonNull<Heap>,
    /// `NONE` if the block has no range in the heap.
    pub(super) node: NodeId,
    /// By how much a plain block's range is longer than it.
    padding: u32,
    /// `drop` always takes it, and this spares the compiler from checking.
    extra: ManuallyDrop<Option<Box<Extra>>>,
}

static_assertions::assert_impl_all!(Heap: Send, Sync);
// SAFETY: the pointer stands for an `Arc<Heap>`.
unsafe impl Send for Pooled {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pooled {}

impl Pooled {
    /// # Safety
    /// `state` is that of `heap`.
    #[inline(always)]
    pub(super) unsafe fn plain(
        heap: &Arc<Heap>,
        state: &mut HeapState,
        node: NodeId,
        padding: u32,
    ) -> Self {
        if state.plain_blocks == 0 {
            state.itself = Some(heap.clone());
        }
        state.plain_blocks += 1;
        Self { heap: NonNull::from(&**heap), node, padding, extra: ManuallyDrop::new(None) }
    }

    pub(super) fn with_extra(heap: Arc<Heap>, node: NodeId, extra: Extra) -> Self {
        let heap = NonNull::new(Arc::into_raw(heap).cast_mut()).expect("an `Arc` is never null");
        Self { heap, node, padding: 0, extra: ManuallyDrop::new(Some(Box::new(extra))) }
    }

    #[inline(always)]
    pub(super) fn heap(&self) -> &Heap {
        // SAFETY: the block keeps its heap alive.
        unsafe { self.heap.as_ref() }
    }

    /// The block's `extra`. A plain block, which has `len` bytes, gets one and is plain no more.
    pub(super) fn force_extra(&mut self, len: usize) -> &mut Extra {
        if self.extra.is_none() {
            let mut state = self.heap().state.lock();
            state.plain_blocks -= 1;
            let heap =
                if state.plain_blocks == 0 { state.itself.take() } else { state.itself.clone() };
            drop(state);
            let heap = heap.and_then(|it| it.downcast().ok()).expect("a plain block has a heap");
            let (parking, node) = (std::sync::Weak::new(), self.node);
            let extra = Extra { len, streams: None, entry: None, parking, parked: false };
            std::mem::forget(std::mem::replace(self, Self::with_extra(heap, node, extra)));
        }
        self.extra.as_deref_mut().expect("it has one now")
    }

    pub(super) fn parts(&mut self) -> (&Heap, Option<&mut Extra>) {
        // SAFETY: as in `heap`.
        (unsafe { self.heap.as_ref() }, self.extra.as_deref_mut())
    }
}

impl PoolBlock {
    /// The same block, copied field by field. A block that a slow path has left in memory goes
    /// through this, so that the fast path's block need not be written there and read back.
    #[inline(always)]
    pub(super) fn in_registers(self) -> Self {
        let mut this = ManuallyDrop::new(self);
        let Pooled { heap, node, padding, .. } = this.owner;
        let extra = ManuallyDrop::new(this.owner.extra.take());
        Self {
            position: this.position,
            len: this.len,
            owner: Pooled { heap, node, padding, extra },
        }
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
        // SAFETY: this is the block's end, and each function gets the kind of pointer that it asks.
        unsafe {
            match ManuallyDrop::take(&mut self.extra) {
                None => free_plain(self.heap, self.node, self.padding),
                Some(extra) => free_with_extra(self.heap, self.node, extra),
            }
        }
    }
}

/// # Safety
/// `heap` counts this block among its plain ones. It may be gone afterwards, so it is no reference.
#[inline]
unsafe fn free_plain(heap: NonNull<Heap>, node: NodeId, padding: u32) {
    // SAFETY: the heap lives at least until it is unlocked.
    let heap = unsafe { heap.as_ref() };
    let mut state = heap.state.lock();
    heap.free_plain(&mut state, node, padding as usize);
    state.plain_blocks -= 1;
    if state.plain_blocks == 0 {
        let itself = state.itself.take();
        drop((state, itself));
    }
}

/// # Safety
/// `heap` is from `Arc::into_raw`.
#[inline(never)]
unsafe fn free_with_extra(heap: NonNull<Heap>, node: NodeId, extra: Box<Extra>) {
    // SAFETY: the caller's promise.
    Freed { heap: unsafe { Arc::from_raw(heap.as_ptr()) }, node, extra }.free();
}

impl Backing for Pooled {
    fn device(&self) -> &dyn Device {
        self.heap().account.lender.device()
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
