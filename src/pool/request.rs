//! A request with options, and making a block of the range that it gets.

use std::backtrace::Backtrace;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::block::{PoolBlock, PoolTensor, Pooled};
use super::growable::{Growable, GrowableBlock};
use super::heap::{Extra, Heap, State};
use super::index::{Grid, NodeId};
use super::place::Need;
use super::serve::Means;
use super::shared::{Core, Locked};
use crate::align::Alignment;
use crate::block::BlockOf;
use crate::device::{Stream, Streams, poison};
use crate::error::{Result, error};
use crate::shape::Shape;
use crate::sync::Guard;
use crate::tensor::{Dyn, Element, TensorOf, check_nested};

/// Options for the blocks of a [`Pool`](super::Pool). One request can serve many blocks.
///
/// ```
/// use device_arena::{Alignment, CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// let logits = pool.request().label("logits").alignment(Alignment::new(4096)?);
/// assert_eq!(logits.zeros::<f32>(&[8, 50_257])?.offset() % 4096, 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Request<'a> {
    core: &'a Arc<Core>,
    alignment: Alignment,
    stream: Option<&'a Stream>,
    label: Option<&'a str>,
    means: Means,
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn new(core: &'a Arc<Core>) -> Self {
        Self { core, alignment: core.alignment, stream: None, label: None, means: Means::Trade }
    }

    /// Raises the alignment, which starts as the device's.
    #[inline]
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = self.alignment.max(alignment);
        self
    }

    /// The stream that the block belongs to, in place of the device's own.
    ///
    /// Once freed, its memory serves this stream at once, and others when the device has passed
    /// the free.
    #[inline]
    pub fn stream(mut self, stream: &'a Stream) -> Self {
        self.stream = Some(stream);
        self
    }

    /// Names the block in reports and recordings.
    pub fn label(mut self, label: &'a str) -> Self {
        self.label = Some(label);
        self
    }

    /// Serves the block even if the limit has no room. The excess shows in the held bytes, and no
    /// ordinary request succeeds until the pool is under its limit again.
    #[cfg_attr(not(feature = "onnxruntime"), allow(dead_code))]
    pub(crate) fn beyond_limit(mut self) -> Self {
        self.means = Means::Exceed;
        self
    }

    /// A block of `len` bytes whose contents are left-overs.
    ///
    /// # Errors
    /// As [`Pool::alloc`](super::Pool::alloc), and `InvalidInput` for a stream of another device.
    #[inline(always)]
    pub fn alloc(self, len: usize) -> Result<PoolBlock> {
        if self.label.is_none()
            && self.alignment == self.core.alignment
            && let Some(block) = self.core.alloc_quickly(len, self.stream)
        {
            return Ok(block);
        }
        Ok(self.alloc_slowly(len)?.in_registers())
    }

    /// A row-major tensor whose contents are left-overs.
    ///
    /// # Errors
    /// As [`Shape::new`] and [`alloc`](Self::alloc).
    #[inline(always)]
    pub fn empty<T: Element>(self, dims: &[usize]) -> Result<PoolTensor<T>> {
        let len = Shape::count(T::DTYPE, dims)?;
        let block = self.alignment(T::DTYPE.alignment()).alloc(len * size_of::<T>())?;
        Ok(TensorOf::new(block, Shape::counted(T::DTYPE, dims, len)))
    }

    /// A row-major tensor of zeros. If it is large, pages that were never touched stay so.
    ///
    /// # Errors
    /// As [`empty`](Self::empty) and [`TensorOf::zero`].
    pub fn zeros<T: Element>(self, dims: &[usize]) -> Result<PoolTensor<T>> {
        let mut tensor = self.empty(dims)?;
        tensor.block.zero_sparingly_if_large()?;
        Ok(tensor)
    }

    /// A tensor of any type, order and strides. Its contents are left-overs.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc), and `InvalidInput` if the strides interleave or repeat elements.
    pub fn tensor(self, shape: Shape) -> Result<PoolTensor<Dyn>> {
        check_nested(&shape)?;
        Ok(TensorOf::new(self.alignment(shape.dtype().alignment()).alloc(shape.byte_len())?, shape))
    }

    /// An empty block that can grow in place to `max_len` bytes. It takes addresses now, and
    /// memory as it grows.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc). `OutOfMemory` here means that addresses ran out.
    pub fn growable(self, max_len: usize) -> Result<GrowableBlock> {
        let core = self.core;
        let (need, backtrace) =
            self.prepare(max_len, core.page.max(self.alignment), core.page, true)?;
        let (mut all, node, range) = match max_len {
            0 => (core.lock(), NodeId::NONE, self.nowhere()),
            _ if core.paged => {
                let (all, range) = core.persist(max_len, || core.set_aside(&need))?;
                (all, NodeId::NONE, range)
            }
            _ => {
                let (all, node) = core.persist(max_len, || core.serve(&need, self.means))?;
                let range = all.heaps[0].index.range(node);
                (all, node, range)
            }
        };
        all.note_end(if max_len > 0 { range.start + max_len } else { 0 });
        core.first.device.poison(|| range.clone(), 0, 0);
        let pooled = self.admit(&mut all, &need, (node, 0), backtrace, true);
        let position = core.first.base + range.start;
        let owner = Growable { pooled, core: core.clone(), max_len, range };
        all.finish();
        // SAFETY: the block is empty.
        Ok(unsafe { BlockOf::new(position, 0, owner) })
    }

    #[cold]
    #[inline(never)]
    fn alloc_slowly(self, len: usize) -> Result<PoolBlock> {
        let core = self.core;
        let (need, backtrace) = self.prepare(len, self.alignment, core.alignment, false)?;
        let (mut all, node) = match len {
            0 => (core.lock(), NodeId::NONE),
            _ => core.persist(len, || core.serve(&need, self.means))?,
        };
        let range = if len > 0 { all.heaps[need.home].index.range(node) } else { self.nowhere() };
        all.note_end(if len > 0 { range.start + len } else { 0 });
        core.first.device.poison(|| range.clone(), 0, len);
        // The owner is made first, so that a subscriber that panics leaks nothing.
        let owner = self.admit(&mut all, &need, (node, len), backtrace, len == 0);
        all.finish();
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        Ok(unsafe { BlockOf::new(core.first.base + range.start, len, owner) })
    }

    /// Checks the request. The block starts at `alignment`, and takes a multiple of `unit`.
    fn prepare(
        self,
        len: usize,
        alignment: Alignment,
        unit: Alignment,
        growable: bool,
    ) -> Result<(Need<'a>, Option<Arc<Backtrace>>)> {
        let (core, device) = (self.core, self.core.device());
        let check = || {
            if let Some(stream) = self.stream {
                Stream::check(device.stream(), stream)?;
                device.note_stream(stream);
            }
            let size = unit.round_up(len.saturating_add(core.gap));
            size.filter(|_| alignment.round_up(core.first.base).is_some()).ok_or_else(|| {
                let id = device.id();
                error!(
                    Overflow,
                    "{id}: cannot allocate {len} bytes at alignment {alignment}: the size overflows"
                )
            })
        };
        let size = check().inspect_err(|error| core.note_failure(error))?;
        // Only the first heap has a ledger.
        let noted = self.label.is_some() || core.fast_size(1).is_none();
        let home = if noted || growable { 0 } else { core.home() };
        let (grid, stream) = (Grid::aligned(core.first.base, alignment), self.stream);
        let need = Need { len, size, grid, stream: stream.or(core.stream.as_ref()), home };
        Ok((need, core.tracking.then(super::backtraces::capture)))
    }

    /// An aligned place for a block that takes no room.
    fn nowhere(self) -> Range<usize> {
        let offset = self.alignment.padding(self.core.first.base);
        offset..offset
    }

    /// Counts a block of `len` bytes in `node` as live, and makes its owner. A `special` block, one
    /// that is empty or growable, always gets an [`Extra`]: it may have no node to keep its length.
    fn admit(
        self,
        all: &mut Locked<'_>,
        need: &Need<'_>,
        (node, len): (NodeId, usize),
        backtrace: Option<Arc<Backtrace>>,
        special: bool,
    ) -> Pooled {
        all.allow(need.home, len);
        let state = &mut *all.heaps[need.home];
        state.counts.allocated(len);
        let greater = Some(self.alignment).filter(|&alignment| alignment > self.core.alignment);
        let entry = state.ledger.open(len, greater, self.label, backtrace);
        let streams = need.stream.map(Streams::new);
        let extra = if special || entry.is_some() || streams.is_some() || poison::ENABLED {
            Some(Box::new(Extra { len, streams, entry, parked: false }))
        } else {
            state.index.set_block_len(node, len);
            None
        };
        let heap = self.core.heaps[need.home].get().expect("the heap is locked");
        // SAFETY: the heap has just counted the block, and the caller has taken the node for it.
        unsafe { Pooled::new(heap, node, extra) }
    }
}

impl Core {
    /// The fast path: held memory, the device's alignment, one lock, and no new peak.
    #[inline(always)]
    fn alloc_quickly(&self, len: usize, stream: Option<&Stream>) -> Option<PoolBlock> {
        let size = self.fast_size(len)?;
        // Only a stream that the slow path has checked has a lane.
        let (heap, (node, offset), extra) = match stream.or(self.stream.as_ref()) {
            None => {
                let heap = self.home_heap();
                (heap, Some(self.take(heap, len, size)).filter(|it| it.0 != NodeId::NONE)?, None)
            }
            Some(stream) => {
                let (node, offset, extra) = self.first.take_on(stream, len, size)?;
                (&*self.first, (node, offset), Some(extra))
            }
        };
        // SAFETY: the heap has counted the block. Its range is held, and stays taken until the
        // owner is dropped.
        Some(unsafe { BlockOf::new(heap.base + offset, len, Pooled::new(heap, node, extra)) })
    }

    /// Gives `NONE` for a miss, because a pair is returned in registers and an `Option` is not.
    #[inline(always)]
    fn take(&self, heap: &Heap, len: usize, size: usize) -> (NodeId, usize) {
        #[inline(never)]
        fn from_index(mut state: Guard<'_, State>, len: usize, size: usize) -> (NodeId, usize) {
            state.take(len, size).unwrap_or((NodeId::NONE, 0))
        }
        let Some(mut state) = heap.state.try_lock().or_else(|| self.wait_for(heap)) else {
            return (NodeId::NONE, 0);
        };
        state.take_again(len).unwrap_or_else(|| from_index(state, len, size))
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { alignment, stream, label, .. } = self;
        f.debug_struct("Request")
            .field("alignment", alignment)
            .field("stream", stream)
            .field("label", label)
            .finish()
    }
}
