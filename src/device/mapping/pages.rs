//! A range of GPU addresses, and the memory mapped into it.
//!
//! The driver unmaps only whole allocations, and takes as long to make a large one as a small one.
//! So an allocation is either one *page*, which can be returned by itself, or a *bundle* of many,
//! which is quick to take and is returned only as a whole.
//!
//! ```text
//! addresses    |p|p|p|    bundle    |    bundle    |p|   not held   |p|
//! ```
//!
//! Driver calls are slow, so no lock is held during one. A thread instead lists the range that it is
//! about to change, which is its *turn* there. Only a thread whose range overlaps that one waits.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Condvar;
use scopeguard::ScopeGuard;

use super::old_addresses::{OldAddresses, PageId};
use super::virtual_memory::{VirtualMemory, while_doing};
use crate::align::Alignment;
use crate::device::{Device, DeviceId};
use crate::error::{Result, Size, error};
use crate::range_set::RangeSet;
use crate::sync::{Mutex, Rank};

/// The bytes in a bundle. Larger ones would save little more time, and be slower to cut.
const BUNDLE: usize = 64 << 20;

/// Whoever drops a mapping has entered its driver, and has waited for all work on the memory.
pub(crate) struct Mapping<D: VirtualMemory> {
    pub address: u64,
    pub len: usize,
    pub page: Alignment,
    state: Mutex<State<D>>,
    turn_ended: Condvar,
    /// Taken while one of them is unmapped, since a turn covers only where a page is now.
    pub(super) old: Mutex<OldAddresses>,
    pub driver: D,
}

struct State<D: VirtualMemory> {
    held: RangeSet,
    /// What is mapped at each offset. Together these are exactly `held`.
    allocations: BTreeMap<usize, Allocation<D>>,
    /// The ranges that threads are changing.
    turns: Vec<Range<usize>>,
}

pub(super) struct Allocation<D: VirtualMemory> {
    pub id: PageId,
    pub len: usize,
    memory: Arc<D::Memory>,
}

impl<D: VirtualMemory> Clone for Allocation<D> {
    fn clone(&self) -> Self {
        Self { memory: self.memory.clone(), ..*self }
    }
}

/// What growth is made of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Units {
    Pages,
    /// Bundles wherever they fit, and pages elsewhere.
    Bundles,
}

/// Allocations, each with the offset that it is for.
pub(super) type Placed<D> = Vec<(usize, Allocation<D>)>;

impl<D: VirtualMemory> Mapping<D> {
    /// Claims `len` bytes of addresses, rounded up to at least one page.
    pub fn new(
        driver: D,
        len: usize,
        page: Alignment,
        alignment: Alignment,
        entered: &D::Entered,
    ) -> Result<Self> {
        let id = driver.id();
        let len = (page.round_up(len.max(1)))
            .ok_or_else(|| error!(Overflow, "{id}: capacity {len} overflows"))?;
        let address = driver.claim(len, alignment.max(page), entered).map_err(|cause| {
            let cause = while_doing(id, format_args!("claim {} of addresses", Size(len)), &cause);
            error!(OutOfMemory, "{cause}; ask for a smaller capacity")
        })?;
        let (held, allocations, turns, turn_ended) = Default::default();
        let state = Mutex::new(Rank::DevicePages, State { held, allocations, turns });
        let old = Mutex::new(Rank::OldAddresses, OldAddresses::default());
        Ok(Self { address, len, page, state, turn_ended, old, driver })
    }

    /// Everything below this offset is held.
    pub fn prefix(&self) -> usize {
        self.state.lock().held.prefix()
    }

    /// Where the lowest bundle starts.
    pub fn first_bundle(&self) -> Option<usize> {
        let state = self.state.lock();
        state.allocations.iter().find(|(_, it)| it.len > self.page.get()).map(|(&start, _)| start)
    }

    /// The bundle that has pages on both sides of `offset`.
    fn bundle_around(&self, offset: usize) -> Option<Range<usize>> {
        let state = self.state.lock();
        let (&start, allocation) = state.allocations.range(..offset).next_back()?;
        let range = start..start + allocation.len;
        (offset < range.end && allocation.len > self.page.get()).then_some(range)
    }

    /// Backs all the pages that `range` touches, or none.
    pub fn commit(&self, range: Range<usize>, units: Units) -> Result<()> {
        let range = self.page.outward(range);
        let _turn = self.take_turn(std::slice::from_ref(&range));
        let (missing, held) = {
            let state = self.state.lock();
            (state.held.missing(&range), state.held.total())
        };
        let more: usize = missing.iter().map(Range::len).sum();
        if more == 0 {
            return Ok(());
        }
        let entered = self.driver.enter()?;
        let grow = || {
            self.driver.check_free(more, &entered)?;
            // SAFETY: whoever moved pages from here vouched that no work would still use them.
            unsafe { self.unmap_old_addresses_in(&missing, &entered)? };
            let placed = self.allocate(&missing, units, &entered)?;
            self.map(&placed, &missing, &entered).map(|()| self.keep(placed))
        };
        grow().map_err(|cause| {
            while_doing(
                self.id(),
                format_args!("add {} to the {} held", Size(more), Size(held)),
                &cause,
            )
        })
    }

    /// Returns each page and each bundle that lies inside `range`, once queued work has finished.
    ///
    /// # Safety
    /// No more work is queued on the range.
    pub unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let _turn = self.take_turn(std::slice::from_ref(&range));
        let inside: Vec<_> = (self.state.lock().allocations.range(range.clone()))
            .map(|(&start, allocation)| (start..start + allocation.len, allocation.id))
            .filter(|(part, _)| part.end <= range.end)
            .collect();
        if inside.is_empty() {
            return Ok(());
        }
        let entered = self.driver.wait()?;
        for (part, id) in inside {
            // SAFETY: the part is mapped, earlier work has finished, and the caller queues no more.
            unsafe {
                self.unmap_old_addresses(|old| old.of(id), &entered)?;
                self.unmap(&part, &entered)?;
            }
            drop(self.forget(part));
        }
        Ok(())
    }

    /// If a bundle lies across `end`, moves its bytes before `end` to single pages at the same
    /// addresses, and returns it. After an error the bundle is as it was.
    ///
    /// # Safety
    /// `end` is the start of a page. `device` is over this mapping, and nothing else uses it
    /// meanwhile.
    pub unsafe fn cut_bundle_at(&self, end: usize, device: &dyn Device) -> Result<()> {
        let Some(bundle) = self.bundle_around(end) else { return Ok(()) };
        let (entered, kept) = (self.driver.wait()?, bundle.start..end);
        let kept = std::slice::from_ref(&kept);
        let (start, mut bytes) = (bundle.start, vec![0; end - bundle.start]);
        let pages = self.allocate(kept, Units::Pages, &entered)?;
        // SAFETY: the bytes are held. Once they are read, the GPU is idle.
        unsafe {
            device.read(start, &mut bytes, None)?;
            self.unmap(&bundle, &entered)?;
        }
        let old = vec![(bundle.start, self.forget(bundle.clone()))];
        let moved = self.map(&pages, kept, &entered).and_then(|()| {
            // SAFETY: the pages were just mapped.
            let filled = unsafe { device.write(start, &bytes, None) };
            // SAFETY: the copy has ended, and nothing else was queued.
            filled.inspect_err(|_| unsafe { self.unmap_all(&pages, &entered) })
        });
        match moved {
            Ok(()) => self.keep(pages),
            Err(_) => self.map(&old, &[bundle], &entered).map(|()| self.keep(old))?,
        }
        moved
    }

    /// Has the driver grant access to all that is mapped again, after it has gained a peer.
    pub fn renew_access(&self) -> Result<()> {
        let all = 0..self.len;
        let (_turn, _entered) = (self.take_turn(std::slice::from_ref(&all)), self.driver.enter()?);
        let mut mapped = self.state.lock().held.clone();
        mapped.extend(self.old.lock().within(all).into_iter().map(|at| at..at + self.page.get()));
        // SAFETY: each range is made of whole mappings, which stay during the turn.
        let allow =
            |it: Range<usize>| unsafe { self.driver.allow_access(self.at(it.start), it.len()) };
        mapped.iter().try_for_each(allow)
    }

    fn id(&self) -> DeviceId {
        self.driver.id()
    }

    fn at(&self, offset: usize) -> u64 {
        self.address + offset as u64
    }

    pub(super) fn take_turn(&self, ranges: &[Range<usize>]) -> impl Drop + use<'_, D> {
        let overlaps = |other: &Range<usize>| {
            ranges.iter().any(|range| other.start < range.end && range.start < other.end)
        };
        let mut state = self.state.lock();
        state.wait_while(&self.turn_ended, |state| state.turns.iter().any(overlaps));
        state.turns.extend_from_slice(ranges);
        scopeguard::guard(ranges.to_vec(), |ranges| {
            self.state.lock().turns.retain(|other| !ranges.contains(other));
            self.turn_ended.notify_all();
        })
    }

    /// Memory for `ranges`, which are whole pages.
    fn allocate(
        &self,
        ranges: &[Range<usize>],
        units: Units,
        entered: &D::Entered,
    ) -> Result<Placed<D>> {
        static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
        let (page, mut placed) = (self.page.get(), Vec::new());
        let bundle = page.max(BUNDLE);
        for range in ranges {
            let mut at = range.start;
            while at < range.end {
                // Small blocks gather at the start of a device, and most trims end there.
                let fits = bundle <= at && at + bundle <= range.end;
                let len = if units == Units::Bundles && fits { bundle } else { page };
                let memory = Arc::new(self.driver.allocate(len, entered)?);
                placed
                    .push((at, Allocation { id: ALLOCATIONS.fetch_add(1, Relaxed), len, memory }));
                at += len;
            }
        }
        Ok(placed)
    }

    /// Makes all of `placed` usable, or none. Together they fill `ranges`, where nothing is mapped.
    pub(super) fn map(
        &self,
        placed: &Placed<D>,
        ranges: &[Range<usize>],
        entered: &D::Entered,
    ) -> Result<()> {
        // SAFETY: nothing has been told of the memory that is unmapped again.
        let mut mapped = scopeguard::guard(0, |n| unsafe { self.unmap_all(&placed[..n], entered) });
        for (offset, Allocation { len, memory, .. }) in placed {
            // SAFETY: the addresses are ours and unmapped, and the allocation is as long.
            unsafe { self.driver.map(self.at(*offset), *len, memory)? };
            *mapped += 1;
        }
        for range in ranges {
            // SAFETY: the range is made of the mappings above.
            unsafe { self.driver.allow_access(self.at(range.start), range.len())? };
        }
        ScopeGuard::into_inner(mapped);
        Ok(())
    }

    /// Counts mapped allocations as held.
    pub(super) fn keep(&self, placed: Placed<D>) {
        let mut state = self.state.lock();
        for (offset, allocation) in placed {
            state.held.insert(offset..offset + allocation.len);
            let earlier = state.allocations.insert(offset, allocation);
            debug_assert!(earlier.is_none());
        }
    }

    /// Stops counting the allocation that was mapped at `range`, and gives it.
    pub(super) fn forget(&self, range: Range<usize>) -> Allocation<D> {
        let mut state = self.state.lock();
        state.held.remove(range.clone());
        state.allocations.remove(&range.start).expect("the caller has the turn at this range")
    }

    /// What is mapped from `offset` on, if an allocation starts there.
    pub(super) fn allocation_at(&self, offset: usize) -> Option<Allocation<D>> {
        self.state.lock().allocations.get(&offset).cloned()
    }

    /// # Safety
    /// No queued work uses `ranges`, where the caller has the turn.
    pub(super) unsafe fn unmap_old_addresses_in(
        &self,
        ranges: &[Range<usize>],
        entered: &D::Entered,
    ) -> Result<()> {
        let within =
            |old: &OldAddresses| ranges.iter().flat_map(|it| old.within(it.clone())).collect();
        // SAFETY: the caller's promise.
        unsafe { self.unmap_old_addresses(within, entered) }
    }

    /// # Safety
    /// No queued work uses the offsets that `choose` gives.
    unsafe fn unmap_old_addresses(
        &self,
        choose: impl FnOnce(&OldAddresses) -> Vec<usize>,
        entered: &D::Entered,
    ) -> Result<()> {
        let mut old = self.old.lock();
        for offset in choose(&old) {
            // SAFETY: one page is mapped there, and the caller's promise.
            unsafe { self.unmap(&(offset..offset + self.page.get()), entered)? };
            old.remove(offset);
        }
        Ok(())
    }

    /// # Safety
    /// One allocation is mapped at exactly `range`, and no queued work uses it.
    unsafe fn unmap(&self, range: &Range<usize>, _: &D::Entered) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.driver.unmap(self.at(range.start), range.len()) }
    }

    /// Unmaps as much as the driver will, on the way out of a failure.
    ///
    /// # Safety
    /// As [`unmap`](Self::unmap), for each.
    unsafe fn unmap_all(&self, placed: &[(usize, Allocation<D>)], entered: &D::Entered) {
        for (offset, allocation) in placed {
            // SAFETY: the caller's promise.
            let _ = unsafe { self.unmap(&(*offset..offset + allocation.len), entered) };
        }
    }
}

impl<D: VirtualMemory> Drop for Mapping<D> {
    fn drop(&mut self) {
        let allocations = mem::take(&mut self.state.get_mut().allocations);
        let held = allocations.iter().map(|(&offset, allocation)| (offset, allocation.len));
        let old =
            self.old.get_mut().within(0..self.len).into_iter().map(|at| (at, self.page.get()));
        // SAFETY: each is mapped there, and whoever drops the mapping has entered and waited.
        let unmap = |(offset, len)| unsafe { self.driver.unmap(self.at(offset), len) };
        // SAFETY: this is exactly what was reserved, and nothing is mapped in it.
        let free = |()| unsafe { self.driver.unclaim(self.address, self.len) };
        if let Err(error) = held.chain(old).map(unmap).fold(Ok(()), Result::and).and_then(free) {
            tracing::warn!(%error, "cannot return a dropped device's memory");
        }
    }
}
