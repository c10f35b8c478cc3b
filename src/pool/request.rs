//! A request with options, and making a block of the range that it gets.

use std::fmt;
use std::ops::Range;

use super::blocks::{Growable, GrowableBlock, PoolBlock, PoolTensor, Pooled};
use super::core::Core;
use super::diagnostics::backtraces;
use super::heap::{HeapRef, NodeId, Search};
use crate::align::Alignment;
use crate::block::BlockOf;
use crate::device::{Stream, poison};
use crate::error::{Error, Result, error};
use crate::lender::{Grid, Loan, Need, Priority};
use crate::shape::Shape;
use crate::sync::Quiet;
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
    core: &'a Core,
    alignment: Alignment,
    stream: Option<&'a Stream>,
    label: Option<&'a str>,
    zeroed: bool,
    exceed: bool,
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn new(core: &'a Core) -> Self {
        let alignment = core.alignment;
        Self { core, alignment, stream: None, label: None, zeroed: false, exceed: false }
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

    /// Fills each block with zeros, and whatever a [growable](Self::growable) one grows by. If that
    /// is much, pages that were never touched stay so.
    ///
    /// The padding after it is filled too, up to the next multiple of the device's alignment.
    #[inline]
    pub fn zeroed(mut self, zeroed: bool) -> Self {
        self.zeroed = zeroed;
        self
    }

    /// Serves the block even if the limit has no room. The excess shows in the held bytes, and no
    /// ordinary request succeeds until the pool is under its limit again.
    #[allow(dead_code, reason = "only an optional bridge calls it")]
    pub(crate) fn beyond_limit(mut self) -> Self {
        self.exceed = true;
        self
    }

    /// A block of `len` bytes whose contents are left-overs, unless it is [zeroed](Self::zeroed).
    ///
    /// # Errors
    /// As [`Pool::alloc`](super::Pool::alloc), and `InvalidInput` for a stream of another device.
    #[inline(always)]
    pub fn alloc(self, len: usize) -> Result<PoolBlock> {
        let mut block = self.alloc_unfilled(len)?;
        if self.zeroed {
            block.zero_with_padding()?;
        }
        Ok(block)
    }

    #[inline(always)]
    fn alloc_unfilled(self, len: usize) -> Result<PoolBlock> {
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
        self.zeroed(true).empty(dims)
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
        let (pool, lender) = (&self.core.state, &self.core.state.lender);
        let need = self.check(max_len, lender.page().max(self.alignment), lender.page())?;
        let _quiet = Quiet::new();
        let (heap, node, range) = if lender.paging.has_spare_addresses() && max_len > 0 {
            (self.core.heaps.open(pool, need.stream)?, NodeId::NONE, self.set_aside(&need)?)
        } else {
            self.take_range(&need)?
        };
        let position = heap.base + range.start;
        let pooled = self.make_owner(heap, node, range.clone(), &need, 0);
        let owner = Growable::new(pooled, max_len, range, self.zeroed);
        // SAFETY: the block is empty.
        Ok(unsafe { BlockOf::new(position, 0, owner) })
    }

    /// A block at exactly `offset`, in the free memory of a pool [for
    /// graphs](super::ChildBuilder::for_graphs). It makes a graph's output live again after a
    /// replay, so that the next capture leaves it alone.
    ///
    /// # Errors
    /// `InvalidInput` if the pool is not for graphs, if `offset` is not aligned, or if those bytes
    /// are not the pool's or not free. `Capturing` or `System` if their last stream cannot be
    /// waited for.
    pub fn alloc_at(self, offset: usize, len: usize) -> Result<PoolBlock> {
        let Core { state: pool, heaps, .. } = self.core;
        let (id, need) =
            (pool.lender.device().id(), self.check(len, self.alignment, self.core.alignment)?);
        let range = offset..offset.saturating_add(need.size);
        let is_possible = pool.for_graphs
            && len > 0
            && need.grid.and_then(|grid| grid.next(offset)) == Some(offset)
            && offset.saturating_add(len) <= pool.lender.ceiling();
        let heap = heaps.open(pool, need.stream)?;
        let node = if is_possible { heap.take_at(heaps, range.clone())? } else { None };
        let node = node.ok_or_else(|| {
            error!(
                InvalidInput,
                "{id}: {len} bytes at offset {offset} are not aligned, free and in a pool for graphs"
            )
        })?;
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        let mut block = unsafe {
            BlockOf::new(heap.base + offset, len, self.make_owner(heap, node, range, &need, len))
        };
        if self.zeroed {
            block.zero_with_padding()?;
        }
        Ok(block)
    }

    #[cold]
    #[inline(never)]
    fn alloc_slowly(self, len: usize) -> Result<PoolBlock> {
        let need = self.check(len, self.alignment, self.core.alignment)?;
        // A subscriber is told at the end, and so finds the block counted.
        let _quiet = Quiet::new();
        let (heap, node, range) = self.take_range(&need)?;
        let position = heap.base + range.start;
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        Ok(unsafe { BlockOf::new(position, len, self.make_owner(heap, node, range, &need, len)) })
    }

    /// Checks the request. The block starts at `alignment`, and takes a multiple of `unit`.
    fn check(self, len: usize, alignment: Alignment, unit: Alignment) -> Result<Need<'a>> {
        let (pool, device) = (&self.core.state, self.core.state.lender.device());
        let refuse = |error: Error| {
            pool.note_failure(&error);
            error
        };
        pool.sleep.check().map_err(refuse)?;
        if let Some(stream) = self.stream {
            Stream::check(device.stream(), stream).map_err(refuse)?;
            device.note_stream(stream);
        }
        let base = device.data().position();
        let size = unit.round_up(len.saturating_add(self.core.gap));
        let Some(size) = size.filter(|_| alignment.round_up(base).is_some()) else {
            let id = device.id();
            return Err(refuse(error!(
                Overflow,
                "{id}: cannot allocate {len} bytes at alignment {alignment}: the size overflows"
            )));
        };
        self.core.follow_fork();
        Ok(Need {
            size,
            grid: Some(Grid::aligned(base, alignment)),
            stream: self.stream.or(self.core.stream.as_ref()),
            priority: if self.exceed { Priority::BeyondLimit } else { Priority::Ordinary },
            ..pool.need(len)
        })
    }

    /// Takes a range in one of the pool's heaps. An empty block has only an offset.
    fn take_range(self, need: &Need<'_>) -> Result<(HeapRef, NodeId, Range<usize>)> {
        let Core { state: pool, heaps, .. } = self.core;
        let heap = heaps.open(pool, need.stream)?;
        if need.len == 0 {
            let offset = self.alignment.padding(heap.base);
            return Ok((heap, NodeId::NONE, offset..offset));
        }
        if pool.for_graphs {
            heap.gather(heaps, need)?;
        }
        let need = Need { asker: Some(heap.ticket), ..*need };
        let mut search = Search::new(&need, heaps, heap);
        pool.serve(&need, &mut search)?;
        Ok(search.found())
    }

    /// Takes addresses and no pages.
    fn set_aside(self, need: &Need<'_>) -> Result<Range<usize>> {
        let (pool, mut addresses) = (&self.core.state, 0..0);
        let mut take = |need: &Need<'_>, terms| {
            pool.lender.offer(need, terms, |offer| {
                addresses = offer.set_aside()?;
                Ok(Loan::default())
            })
        };
        pool.serve(need, &mut take)?;
        Ok(addresses)
    }

    /// Counts `len` bytes at the start of `range` as a live block, and makes its owner.
    fn make_owner(
        self,
        heap: HeapRef,
        node: NodeId,
        range: Range<usize>,
        need: &Need<'_>,
        len: usize,
    ) -> Pooled {
        let Core { state: pool, alignment, tracking, .. } = self.core;
        let end = if range.is_empty() { 0 } else { range.start + need.len };
        heap.count_allocation(heap.state.lock(), len, end);
        pool.lender.poison(range.clone(), 0, len);
        let greater = Some(self.alignment).filter(|own| own > alignment);
        let entry = pool.open_entry(len, greater, self.label, tracking.then(backtraces::capture));
        let is_plain = len > 0 && entry.is_none() && need.stream.is_none() && !poison::ENABLED;
        match u32::try_from(range.len() - len) {
            Ok(padding) if is_plain => Pooled::plain(heap, node, padding),
            _ => Pooled::with_extra(heap, node, self.core.extra(len, need.stream, entry)),
        }
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { alignment, stream, label, zeroed, .. } = self;
        f.debug_struct("Request")
            .field("alignment", alignment)
            .field("stream", stream)
            .field("label", label)
            .field("zeroed", zeroed)
            .finish()
    }
}
