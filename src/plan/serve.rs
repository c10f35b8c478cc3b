//! Serving requests from a plan.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rangemap::RangeMap;

use super::Plan;
use crate::align::Alignment;
use crate::block::{Backing, BlockOf, DeviceInUse, Owner, Sealed, Writable};
use crate::device::{CpuDevice, Data, Device, Streams, poison};
use crate::error::{Error, Result, Size, error};
use crate::shape::Shape;
use crate::tensor::{Allocator, Element, TensorOf};
use crate::trace::{Step, Trace};

/// Serves the blocks of a [`Plan`] in their planned order, one request after another, from a
/// single reservation.
///
/// A request that departs from the plan gets an error, never memory that another block has. For
/// tensors, use it as an [`Allocator`]. A block and its aliases are
/// [one allocation](Trace::allocations): ask for it once, and work in place or take views of it.
///
/// ```
/// use device_arena::{CpuDevice, Lifetime, PlannedArena, Planner, Trace};
///
/// let trace = Trace::new([Lifetime::new("a", 0..1, 4096), Lifetime::new("b", 1..2, 4096)])?;
/// let mut arena = PlannedArena::new(CpuDevice::new()?, &Planner::new().plan(&trace)?)?;
/// for _request in 0..3 {
///     let a = arena.alloc(4096)?;
///     assert!(arena.alloc(4096).is_err()); // `b` reuses the memory of `a`
///     drop(a);
///     arena.alloc(1000)?.zero()?; // smaller is fine
///     arena.finish()?;
/// }
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct PlannedArena<D: Device = CpuDevice> {
    slots: Vec<Slot>,
    /// For each slot in turn, the earlier ones that last had a part of its memory. Each of those
    /// was served only after its own were released, so no others need checking.
    predecessors: Vec<u32>,
    next: Cell<usize>,
    /// The blocks that every request has.
    required: usize,
    height: usize,
    /// Where the padding of the highest block ends, or the device if that is sooner.
    padded_height: usize,
    memory: DeviceInUse<D>,
}

struct Slot {
    id: Box<str>,
    bytes: Range<usize>,
    predecessors: Range<usize>,
    live: AtomicBool,
}

/// A block of a [`PlannedArena`]. It is released when it is dropped.
pub type PlannedBlock<'a> = BlockOf<Planned<'a>>;

/// The owner of a [`PlannedBlock`].
pub struct Planned<'a> {
    memory: &'a dyn Backing,
    slot: &'a Slot,
    streams: Option<Streams>,
}

static_assertions::assert_impl_all!(PlannedArena<CpuDevice>: Send);
static_assertions::assert_not_impl_any!(PlannedArena<CpuDevice>: Sync);
static_assertions::assert_impl_all!(PlannedBlock<'static>: Send, Sync);

impl<D: Device> PlannedArena<D> {
    /// Reserves the plan's height on `device`, or on `&mut device`.
    ///
    /// # Errors
    /// `OutOfMemory`, with both sizes, if the plan does not fit the device. `InvalidInput` if a
    /// block would be less aligned than the device or the plan asks, or if the plan puts a block in
    /// another's gap, which only a program that works with the offsets themselves can follow.
    pub fn new(mut device: D, plan: &Plan) -> Result<Self> {
        let trace = plan.trace().allocations();
        let least = device.alignment().max(plan.trace().plan_alignment.unwrap_or(Alignment::ONE));
        check_alignment(trace, &device)?;
        if trace.has_gaps() {
            trace.check_clashes().map_err(|cause| {
                error!(
                    InvalidInput,
                    "an arena keeps a block's bytes during its gaps, so plan without them: {cause}"
                )
            })?;
        }
        let mut required = 0;
        let (mut slots, mut predecessors) = (Vec::new(), Vec::new());
        let mut last_owner = RangeMap::new();
        for step in trace.each_step() {
            let Step::Alloc(at) = step else { continue };
            let block = &trace.blocks()[at];
            let alignment = block.alignment_at_least(least);
            if !alignment.is_aligned(device.data().position()) {
                return Err(error!(
                    InvalidInput,
                    "{}: {} needs alignment {alignment}, which the device's memory lacks; see `Plan::alignment`",
                    device.id(),
                    trace.name(at)
                ));
            }
            let offset = block.offset().unwrap_or(0);
            let (bytes, first) = (offset..offset + block.size(), predecessors.len());
            if !bytes.is_empty() {
                predecessors.extend(last_owner.overlapping(&bytes).map(|(_, &slot)| slot));
                last_owner.insert(bytes.clone(), slots.len() as u32);
            }
            slots.push(Slot {
                id: block.id().into(),
                bytes,
                predecessors: first..predecessors.len(),
                live: false.into(),
            });
            if !block.optional {
                required = slots.len();
            }
        }
        device.reserve(plan.height())?;
        let padded_height = device.alignment().outward(0..plan.height()).end.min(device.size());
        let memory = DeviceInUse::new(device);
        poison::forbid(memory.data, 0..padded_height);
        Ok(Self {
            slots,
            predecessors,
            next: Cell::new(0),
            required,
            height: plan.height(),
            padded_height,
            memory,
        })
    }

    /// The request's next block, of `len` bytes or its planned size at most. Its contents are
    /// left-overs. To skip a block, ask for 0 bytes.
    ///
    /// # Errors
    /// `OffPlan` if `len` is larger than planned, if the plan has no more blocks, or if an earlier
    /// block that shares this one's memory has not been released. The same block is then still
    /// next.
    #[inline]
    pub fn alloc(&self, len: usize) -> Result<PlannedBlock<'_>> {
        let next = self.next.get();
        let Some(slot) = self.slots.get(next) else {
            return Err(off_plan(format_args!(
                "it has all of its {next} blocks; call `finish` between requests"
            )));
        };
        let id = &slot.id;
        if len > slot.bytes.len() {
            return Err(off_plan(format_args!(
                "block {id:?} is planned at {}, not {}",
                Size(slot.bytes.len()),
                Size(len)
            )));
        }
        let mut earlier =
            self.predecessors[slot.predecessors.clone()].iter().map(|&at| &self.slots[at as usize]);
        if let Some(kept) = earlier.find(|slot| slot.live.load(Ordering::Acquire)) {
            return Err(off_plan(format_args!(
                "block {id:?} needs the memory of block {:?}, which has not been released",
                kept.id
            )));
        }
        slot.live.store(true, Ordering::Relaxed);
        self.next.set(next + 1);
        poison::allow(self.memory.data, slot.bytes.start..slot.bytes.start + len);
        let like = |it: &Streams| Streams::new(&it.own).sleeping_with(self.memory.sleep_flag());
        let streams = self.memory.streams.as_ref().map(like);
        let owner = Planned { memory: &self.memory, slot, streams };
        // SAFETY: the range is reserved, and every earlier block that overlaps it is released.
        // Later ones wait for this one's flag.
        Ok(unsafe { BlockOf::new(self.memory.base + slot.bytes.start, len, owner) })
    }

    /// A tensor that `fill` has prepared. If it cannot be made, the same block is still next.
    #[inline]
    fn tensor<'a, T: Element>(
        &'a self,
        dims: &[usize],
        fill: impl FnOnce(&mut TensorOf<T, Planned<'a>>) -> Result<()>,
    ) -> Result<TensorOf<T, Planned<'a>>> {
        let (shape, at) = (Shape::new(T::DTYPE, dims)?, self.next.get());
        let block = self.alloc(shape.byte_len())?;
        let tensor = block.with_shape(shape).and_then(|tensor| {
            let mut tensor = tensor.typed()?;
            fill(&mut tensor).map(|()| tensor)
        });
        // A block whose work could not be waited for stays live, and must not be served again.
        if tensor.is_err() && !self.slots[at].live.load(Ordering::Acquire) {
            self.next.set(at);
        }
        tensor
    }

    /// Zeros one of its blocks, and what follows that up to the device's alignment.
    fn zero_with_padding(&self, block: &mut PlannedBlock<'_>) -> Result<()> {
        if block.is_empty() {
            return Ok(());
        }
        let own = block.offset()..block.offset() + block.len();
        let end = self.device().alignment().outward(own.clone()).end.min(self.padded_height);
        // SAFETY: the bytes are held. Every block starts at the alignment, so one that reaches into
        // the padding has this block's last byte too, and cannot be live.
        unsafe { block.fill_with_padding(own.start..end, |all| all.zero()) }
    }

    /// Abandons the request, so that the next block is the plan's first again.
    ///
    /// # Errors
    /// As [`Device::synchronize`], if a forgotten block's work cannot be waited for.
    pub fn reset(&mut self) -> Result<()> {
        if self.forgotten().is_some() {
            self.memory.device.synchronize()?;
            self.slots.iter_mut().for_each(|slot| *slot.live.get_mut() = false);
        }
        self.next.set(0);
        Ok(())
    }

    fn forgotten(&mut self) -> Option<usize> {
        self.slots[..self.next.get()].iter_mut().position(|slot| *slot.live.get_mut())
    }

    /// As [`reset`](Self::reset), for a request that should have followed the plan to its end.
    ///
    /// # Errors
    /// As [`reset`](Self::reset). `OffPlan`, after the reset, if the request stopped early or
    /// forgot a block. With a plan for [several recordings](Trace::covering), early is before the
    /// end of the shortest.
    pub fn finish(&mut self) -> Result<()> {
        let (forgotten, served) = (self.forgotten(), self.next.get());
        self.reset()?;
        match (forgotten, served, self.required) {
            (Some(at), ..) => {
                Err(off_plan(format_args!("block {:?} was never released", self.slots[at].id)))
            }
            (None, served, planned) if served < planned => {
                Err(off_plan(format_args!("it ended after {served} of its {planned} blocks")))
            }
            _ => Ok(()),
        }
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.memory.device
    }
}

impl<D: Device> Allocator for PlannedArena<D> {
    type Owner<'a>
        = Planned<'a>
    where
        D: 'a;

    #[inline]
    fn alloc(&self, len: usize) -> Result<PlannedBlock<'_>> {
        self.alloc(len)
    }

    fn empty<T: Element>(&self, dims: &[usize]) -> Result<TensorOf<T, Planned<'_>>> {
        self.tensor(dims, |_| Ok(()))
    }

    /// The padding after it is zero too, up to the next multiple of the device's alignment.
    fn zeros<T: Element>(&self, dims: &[usize]) -> Result<TensorOf<T, Planned<'_>>> {
        self.tensor(dims, |tensor| self.zero_with_padding(&mut tensor.block))
    }
}

/// A device promises its alignment for every block, so a plan that is packed closer is refused.
fn check_alignment(plan: &Trace, device: &impl Device) -> Result<()> {
    let wanted = device.alignment();
    plan.check_offsets(wanted).map_err(|cause| {
        let bits = plan.blocks().iter().fold(0, |bits, block| bits | block.offset().unwrap_or(0));
        let kept = plan.plan_alignment.map_or(1 << bits.trailing_zeros(), Alignment::get);
        error!(
            InvalidInput,
            "{}: {cause}, which the device gives every block; build the device with `.alignment(Alignment::new({kept})?)`, or plan the original trace again at alignment {wanted}",
            device.id()
        )
    })
}

#[cold]
fn off_plan(how: fmt::Arguments<'_>) -> Error {
    error!(OffPlan, "the request departs from its plan: {how}")
}

impl<D: Device> Drop for PlannedArena<D> {
    fn drop(&mut self) {
        poison::allow(self.memory.data, 0..self.padded_height);
    }
}

impl Drop for Planned<'_> {
    #[inline]
    fn drop(&mut self) {
        self.streams.iter().for_each(Streams::evict_graphs);
        if let Some(Err(error)) = self.streams.as_ref().map(Streams::join) {
            return tracing::warn!(%error, "cannot wait for another stream: the planned block stays live");
        }
        poison::forbid(self.memory.data(), self.slot.bytes.clone());
        self.slot.live.store(false, Ordering::Release);
    }
}

impl Backing for Planned<'_> {
    fn device(&self) -> &dyn Device {
        self.memory.device()
    }

    #[inline]
    fn data(&self) -> Data {
        self.memory.data()
    }

    fn streams(&self) -> Option<&Streams> {
        self.streams.as_ref()
    }
}

impl Sealed for Planned<'_> {
    #[inline]
    fn backing(&self) -> &dyn Backing {
        self
    }
}

impl Owner for Planned<'_> {}
impl Writable for Planned<'_> {}

impl fmt::Debug for Planned<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Planned").field(&self.slot.id).finish()
    }
}

impl<D: Device> fmt::Debug for PlannedArena<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlannedArena")
            .field("device", &self.memory.device.id())
            .field("height", &self.height)
            .field("blocks", &self.slots.len())
            .field("next", &self.next.get())
            .finish()
    }
}
