//! A request with options, and making a block of the range that it gets.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::backtraces;
use super::block::{PoolBlock, PoolTensor, Pooled};
use super::core::Core;
use super::growable::{Growable, GrowableBlock};
use super::heap::{Extra, Heap, Order};
use super::ledger::EntryId;
use super::lender::{Ask, Need, Refusal};
use super::ranges::{Grid, NodeId};
use crate::align::Alignment;
use crate::block::BlockOf;
use crate::device::{Stream, Streams, poison};
use crate::error::{Result, error};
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
            block.zero_sparingly_if_large()?;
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
        let (account, lender) = (&self.core.account, &self.core.account.lender);
        let order = self.order(max_len, lender.page.max(self.alignment), lender.page)?;
        let (heap, node, range) = match lender.paged && max_len > 0 {
            true => {
                let ask = Ask::new(account.id, max_len);
                let heap = self.core.heaps.open(account, order.stream)?;
                let range =
                    account.persist(max_len, || lender.turn()?.set_aside(ask, order.need))?;
                (heap, NodeId::NONE, range)
            }
            false => self.serve(order)?,
        };
        let position = heap.base + range.start;
        let pooled = self.admit((heap, node, range.clone()), order, 0);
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
        let (Core { account, heaps, .. }, id) = (self.core, self.core.account.lender.device().id());
        let order = self.order(len, self.alignment, self.core.alignment)?;
        let range = offset..offset.saturating_add(order.need.size);
        let is_possible = account.for_graphs
            && len > 0
            && order.need.grid.next(offset) == Some(offset)
            && offset.saturating_add(len) <= account.lender.ceiling();
        let heap = heaps.open(account, order.stream)?;
        let node = if is_possible { heap.take_at(&heaps.all(), range.clone())? } else { None };
        let node = node.ok_or_else(|| {
            error!(
                InvalidInput,
                "{id}: {len} bytes at offset {offset} are not aligned, free and in a pool for graphs"
            )
        })?;
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        let mut block = unsafe {
            BlockOf::new(heap.base + offset, len, self.admit((heap, node, range), order, len))
        };
        if self.zeroed {
            block.zero_sparingly_if_large()?;
        }
        Ok(block)
    }

    #[cold]
    #[inline(never)]
    fn alloc_slowly(self, len: usize) -> Result<PoolBlock> {
        let order = self.order(len, self.alignment, self.core.alignment)?;
        let quiet = Quiet::new();
        let served = self.serve(order)?;
        let position = served.0.base + served.2.start;
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        let block = unsafe { BlockOf::new(position, len, self.admit(served, order, len)) };
        // A subscriber now finds the block counted, and leaks nothing if it panics.
        drop(quiet);
        Ok(block)
    }

    /// Checks the request. The block starts at `alignment`, and takes a multiple of `unit`.
    fn order(self, len: usize, alignment: Alignment, unit: Alignment) -> Result<Order<'a>> {
        let (core, device) = (self.core, self.core.account.lender.device());
        let base = device.data().position();
        let check = || {
            if let Some(stream) = self.stream {
                Stream::check(device.stream(), stream)?;
                device.note_stream(stream);
            }
            let size = unit.round_up(len.saturating_add(core.gap));
            size.filter(|_| alignment.round_up(base).is_some()).ok_or_else(|| {
                let id = device.id();
                error!(
                    Overflow,
                    "{id}: cannot allocate {len} bytes at alignment {alignment}: the size overflows"
                )
            })
        };
        let size = check().inspect_err(|error| core.account.note_failure(error))?;
        core.follow_fork();
        let need = Need { len, size, grid: Grid::aligned(base, alignment) };
        Ok(Order { need, stream: self.stream.or(core.stream.as_ref()), exceed: self.exceed })
    }

    /// Takes a range in the request's own heap or, where the limit is in the way, in another: that
    /// may have room in a page which it cannot give back.
    fn serve(self, order: Order<'_>) -> Result<Served> {
        let (Core { account, heaps, .. }, len) = (self.core, order.need.len);
        let own = heaps.open(account, order.stream)?;
        if len == 0 {
            let offset = self.alignment.padding(own.base);
            return Ok((own, NodeId::NONE, offset..offset));
        }
        if account.for_graphs {
            own.gather(&heaps.all(), order.need)?;
        }
        let (heap, node) = account.persist(len, || {
            if !order.exceed {
                account.check_limit(len)?;
            }
            own.serve(order).map(|node| (own.clone(), node)).or_else(|refusal| {
                let others = heaps.all().into_iter().filter(|heap| !Arc::ptr_eq(heap, &own));
                let mut others = others.filter(|_| matches!(refusal, Refusal::Limit { .. }));
                others
                    .find_map(|heap| heap.serve_guest(order).map(|node| (heap, node)))
                    .ok_or(refusal)
            })
        })?;
        let range = heap.state.lock().index.range(node);
        Ok((heap, node, range))
    }

    /// Counts a block of `len` bytes as live, and makes its owner.
    fn admit(self, (heap, node, range): Served, order: Order<'_>, len: usize) -> Pooled {
        let Core { account, alignment, tracking, .. } = self.core;
        let end = if range.is_empty() { 0 } else { range.start + order.need.len };
        heap.count_allocation(heap.state.lock(), len, end);
        account.lender.poison(range.clone(), 0, len);
        let greater = Some(self.alignment).filter(|own| own > alignment);
        let entry =
            account.open_entry(len, greater, self.label, tracking.then(backtraces::capture));
        let is_plain = len > 0 && entry.is_none() && order.stream.is_none() && !poison::ENABLED;
        match u32::try_from(range.len() - len).ok().filter(|_| is_plain) {
            // SAFETY: it is that heap's state.
            Some(padding) => unsafe { Pooled::plain(&heap, &mut heap.state.lock(), node, padding) },
            None => self.core.owner_with_extra((heap, node), len, order.stream, entry),
        }
    }
}

/// A heap, and the range that is taken in it, if any.
type Served = (Arc<Heap>, NodeId, Range<usize>);

impl Core {
    /// The fast path: a free range in the request's own heap, at the device's alignment.
    #[inline(always)]
    fn alloc_quickly(&self, len: usize, stream: Option<&Stream>) -> Option<PoolBlock> {
        let size = self.fast_size(len)?;
        let last_start = self.account.lender.ceiling().checked_sub(len)?;
        let (offset, owner) = match stream.or(self.stream.as_ref()) {
            None => {
                let padding = u32::try_from(size - len).ok()?;
                let (heap, mut state) = self.heaps.lock_own()?;
                let (node, offset) = state.index.take(size, last_start)?;
                // SAFETY: it is that heap's state.
                let owner = unsafe { Pooled::plain(heap, &mut state, node, padding) };
                heap.count_allocation(state, len, offset + len);
                (offset, owner)
            }
            Some(stream) => self.take_on(stream, [len, size, last_start])?,
        };
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        Some(unsafe { BlockOf::new(owner.heap().base + offset, len, owner) })
    }

    /// Only a stream that the slow path has checked has a heap.
    #[inline(never)]
    fn take_on(
        &self,
        stream: &Stream,
        [len, size, last_start]: [usize; 3],
    ) -> Option<(usize, Pooled)> {
        let heap = self.heaps.of_stream(stream)?;
        let mut state = Some(heap.state.lock()).filter(|it| it.waiting.len() < it.crowded_at)?;
        let (node, offset) = state.index.take(size, last_start)?;
        heap.count_allocation(state, len, offset + len);
        Some((offset, self.owner_with_extra((heap, node), len, Some(stream), None)))
    }

    fn owner_with_extra(
        &self,
        (heap, node): (Arc<Heap>, NodeId),
        len: usize,
        stream: Option<&Stream>,
        entry: Option<EntryId>,
    ) -> Pooled {
        let parking = stream.map_or_else(Weak::new, |_| Arc::downgrade(&self.family.parking));
        let extra = Extra { len, streams: stream.map(Streams::new), entry, parking, parked: false };
        Pooled::with_extra(heap, node, extra)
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
