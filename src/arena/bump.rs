//! The arena, its fast path, and freeing: `reset` moves the cursor back to the start.

use std::cell::Cell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;

use super::Mark;
use crate::align::Alignment;
use crate::block::{Block, BlockOf, DeviceInUse, Unique};
use crate::device::{CpuDevice, Device, poison};
use crate::error::Result;

/// Carves aligned blocks out of a device, one after another, and frees them all at once.
///
/// It grows the device on demand. Once it has served a request, serving another that is no larger
/// makes no system call, driver call or heap allocation.
///
/// ```
/// use device_arena::{Arena, CpuDevice};
///
/// let mut arena = Arena::new(CpuDevice::new()?).with_limit(1 << 30);
/// for len in [100, 3000] {
///     let input = arena.zeros::<f32>(&[len, 64])?;
///     let output = arena.empty::<f32>(input.dims())?;
///     assert_eq!(output.offset() % 256, 0);
///     arena.reset();
/// }
/// assert_eq!(arena.used_bytes(), 0);
/// assert!(arena.peak_bytes() >= 2 * 3000 * 64 * 4);
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct Arena<D: Device = CpuDevice> {
    /// The position of the next block. Aligned.
    pub(super) cursor: Cursor,
    /// The fast path may carve up to this position. Aligned. While it is 0, every request takes
    /// the slow path.
    pub(super) end: Cell<usize>,
    pub(super) alignment: Alignment,
    /// Where `cursor` began.
    pub(super) start: usize,
    /// The highest `cursor` before it last went back.
    pub(super) peak: Cell<usize>,
    /// The highest position that a freed block has reached. Pages above it may never have been
    /// touched, and `zeros` keeps them so.
    pub(super) warm: Cell<usize>,
    /// The device's size when it was last asked.
    pub(super) held: Cell<usize>,
    pub(super) limit: Option<usize>,
    /// Whether this arena has told its device of the limit. A scope only inherits one.
    pub(super) confines: bool,
    /// Whether `with_limit` could not return the pages beyond the limit. No request is served until
    /// they are gone.
    pub(super) is_over_limit: Cell<bool>,
    /// How many blocks belong to collections, such as a `Vec`, that have not freed them yet.
    #[cfg(feature = "allocator-api2")]
    pub(crate) collections: Cell<usize>,
    /// The marks that are still good, oldest first, each with its cursor.
    pub(super) marks: Vec<(Mark, usize)>,
    pub(super) state: Cell<State>,
    pub(super) memory: DeviceInUse<D>,
}

/// The position of the next block. It is stored as one less: the bump step starts by subtracting
/// one and ends by adding one, and the compiler can then drop both.
pub(super) struct Cursor(Cell<usize>);

impl Cursor {
    #[inline(always)]
    pub fn get(&self) -> usize {
        self.0.get().wrapping_add(1)
    }

    #[inline(always)]
    pub fn set(&self, position: usize) {
        self.0.set(position.wrapping_sub(1));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Ready,
    /// A scope is open, or the arena is in a call that runs foreign code, such as a `tracing`
    /// subscriber, which must not get a block that the call is about to hand out.
    Busy,
    /// Freed memory was used on other streams, and ordering the own stream after them failed.
    Unjoined,
}

static_assertions::assert_impl_all!(Arena<CpuDevice>: Send);
static_assertions::assert_not_impl_any!(Arena<CpuDevice>: Sync, Clone);

impl<D: Device> Arena<D> {
    /// An arena over `device`, or over `&mut device`. It starts with the memory already reserved.
    pub fn new(device: D) -> Self {
        let (alignment, held) = (device.alignment(), device.size());
        let memory = DeviceInUse::new(device);
        Self::starting_at(memory.base, memory.base, alignment, held, None, memory)
    }

    #[inline]
    pub(super) fn starting_at(
        start: usize,
        warm: usize,
        alignment: Alignment,
        held: usize,
        limit: Option<usize>,
        memory: DeviceInUse<D>,
    ) -> Self {
        let arena = Self {
            cursor: Cursor(Cell::new(start.wrapping_sub(1))),
            end: Cell::new(0),
            alignment,
            start,
            peak: Cell::new(start),
            warm: Cell::new(warm),
            held: Cell::new(held),
            limit,
            confines: false,
            is_over_limit: Cell::new(false),
            #[cfg(feature = "allocator-api2")]
            collections: Cell::new(0),
            marks: Vec::new(),
            state: Cell::new(State::Ready),
            memory,
        };
        arena.update_end();
        arena
    }

    /// A block of `len` bytes, at the device's alignment. Its contents are left-overs.
    ///
    /// # Errors
    /// `OutOfMemory` beyond the limit, the capacity or the system's memory. `Overflow` if the
    /// block's end cannot be represented. `ScopeOpen` while a scope of this arena is open.
    /// `Capturing` or `System` if the driver cannot grow the device. Whatever kept
    /// [`with_limit`](Self::with_limit) from returning pages, for as long as it does.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Block<'_>> {
        let mut position = self.cursor.get();
        match self.alignment.bump(position, self.end.get(), len) {
            Some(next) => self.cursor.set(next),
            None => position = self.carve_slowly(len, Alignment::ONE)?,
        }
        // SAFETY: the cursor has just passed these held bytes, and comes back only through
        // `&mut self` or at the end of the scope that `self` is.
        Ok(unsafe { BlockOf::new(position, len, Unique(&self.memory)) })
    }

    /// A block at `alignment` or the device's, whichever is greater.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    #[inline]
    pub fn alloc_aligned(&self, len: usize, alignment: Alignment) -> Result<Block<'_>> {
        if alignment.is_aligned(self.cursor.get()) {
            return self.alloc(len);
        }
        let position = self.carve_slowly(len, alignment)?;
        // SAFETY: as in `alloc`.
        Ok(unsafe { BlockOf::new(position, len, Unique(&self.memory)) })
    }

    /// Frees every block, in constant time. The memory stays held for the next request.
    #[inline]
    pub fn reset(&mut self) {
        self.marks.clear();
        self.free_from(self.start);
        if let (Some(streams), State::Ready) = (&mut self.memory.streams, self.state.get()) {
            streams.take_others();
        }
    }

    /// Frees the blocks from `position`, an earlier cursor, on.
    #[inline]
    pub(super) fn free_from(&mut self, position: usize) {
        self.clear_leaked(position);
        self.peak.set(self.peak.get().max(self.cursor.get()));
        self.warm.set(self.warm.get().max(self.cursor.get()));
        poison::forbid(self.memory.data, self.offset(position)..self.used_bytes());
        self.cursor.set(position);
        self.state.set(if self.join() { State::Ready } else { State::Unjoined });
        self.update_end();
        if self.is_over_limit.get() {
            self.try_to_meet_limit();
        }
    }

    /// For blocks that are being freed: ends the graphs that use them, and orders the own stream
    /// after the others that did. False if that fails.
    #[inline]
    pub(super) fn join(&self) -> bool {
        let Some(streams) = &self.memory.streams else { return true };
        streams.evict_graphs();
        let joined = streams.join();
        joined.inspect_err(|error| tracing::warn!(%error, "cannot wait for another stream")).is_ok()
    }

    /// Opens the fast path as far as memory and the limit allow, or shuts it.
    #[inline]
    pub(super) fn update_end(&self) {
        let open =
            self.state.get() == State::Ready && !self.is_over_limit.get() && !poison::ENABLED;
        let usable = self.held.get().min(self.limit.unwrap_or(usize::MAX));
        let end = if open { self.memory.base + self.alignment.round_down(usable) } else { 0 };
        self.end.set(end);
    }

    /// A position as an offset. The padding after the last block may lie beyond the device.
    #[inline]
    pub(super) fn offset(&self, position: usize) -> usize {
        (position - self.memory.base).min(self.held.get())
    }

    /// The bytes that live blocks take, with their padding. A scope counts its parents' too.
    #[inline]
    pub fn used_bytes(&self) -> usize {
        self.offset(self.cursor.get())
    }

    /// The bytes that are backed by memory.
    pub fn held_bytes(&self) -> usize {
        self.memory.device.size()
    }

    /// The most bytes ever used at once. Reserving this much serves the same work without growth.
    pub fn peak_bytes(&self) -> usize {
        let peak = self.peak.get().max(self.cursor.get()) - self.memory.base;
        peak.min(self.memory.device.capacity())
    }

    /// Starts the peak afresh, to measure one request.
    pub fn reset_peak(&mut self) {
        // Whatever is poisoned lies below the peak, where `leave` looks for it.
        if poison::ENABLED {
            poison::allow(self.memory.data, self.poisoned_from(self.cursor.get()));
        }
        self.peak.set(self.cursor.get());
    }

    /// The offsets from `position` to the end of what may be poisoned.
    fn poisoned_from(&self, position: usize) -> Range<usize> {
        let end = self.peak_bytes().saturating_add(self.alignment.get());
        self.offset(position)..end.min(self.memory.device.capacity())
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.memory.device
    }

    /// Frees every block, and gives the device back with the memory that it holds.
    pub fn into_device(mut self) -> D {
        self.marks = Vec::new();
        let arena = ManuallyDrop::new(self);
        arena.leave();
        // SAFETY: the arena is not dropped, so this is the only copy. No other field owns memory.
        unsafe { std::ptr::read(&arena.memory) }.device
    }

    /// Whether its device is a block of a sleeping pool.
    #[cfg(feature = "allocator-api2")]
    pub(crate) fn is_asleep(&self) -> bool {
        self.memory.device.sleep_flag().is_some_and(|flag| flag.is_set())
    }

    /// A collection that was leaked may have left uninitialised bytes, which no block may read.
    #[inline]
    #[cfg_attr(not(feature = "allocator-api2"), allow(unused_variables))]
    fn clear_leaked(&self, from: usize) {
        #[cfg(feature = "allocator-api2")]
        if self.collections.get() > 0
            && !self.is_asleep()
            && let Some(data) = self.memory.data.host()
        {
            // After a rewind to a mark, the collection may still lie before that.
            if from == self.start {
                self.collections.set(0);
            }
            let used = self.offset(from)..self.used_bytes();
            poison::allow(self.memory.data, used.clone());
            // SAFETY: the bytes are held, and every block in them is about to be freed.
            unsafe { data.add(used.start).write_bytes(0, used.len()) };
        }
    }

    /// Leaves the memory fit for its next user.
    #[inline]
    fn leave(&self) {
        self.clear_leaked(self.start);
        self.join();
        if self.confines {
            self.confine(usize::MAX);
        }
        if poison::ENABLED {
            poison::allow(self.memory.data, self.poisoned_from(self.start));
        }
    }
}

impl<D: Device> Drop for Arena<D> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}

impl<D: Device> fmt::Debug for Arena<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("device", &self.memory.device.id())
            .field("used", &self.used_bytes())
            .field("held", &self.held_bytes())
            .field("limit", &self.limit)
            .finish()
    }
}
