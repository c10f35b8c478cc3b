//! Equal slots in a pool's addresses, each backed or not: the memory of a KV cache.
//!
//! On a device with pages the slab has addresses set aside, and holds exactly the pages that its
//! backed slots touch. On any other, a slot is a range of the heap that starts at a multiple of
//! the stride, so the slab takes no share of the device until it needs one.
//!
//! To *back* a slot is to give it memory, and to *unback* it is to give that up. A slot without
//! memory is *bare*. The locks are taken in this order: the slots', the KV cache's, the pool's.

use std::ops::Range;
use std::sync::Weak;

use foldhash::HashMap;

use super::handle::Pool;
use super::heap::{EntryId, Settle};
use super::index::{Grid, NodeId};
use super::pages::Vacant;
use super::place::Need;
use super::refusal::Refusal;
use super::serve::Means;
use super::shared::{Core, Tenant};
use super::transit::{TURN, Transit};
use crate::device::{Data, Device, Stream};
use crate::error::{Result, Size, error};
use crate::sync::{ForkDelay, Lock, Pace};

/// Kernels read a slot's number as an `i32`.
const MAX_SLOTS: usize = i32::MAX as usize;
/// How much is backed or unbacked in one turn at the slots' lock.
const BYTES_AT_ONCE: usize = 8 << 20;

pub(crate) struct Slab {
    pub stride: usize,
    /// The offset of slot 0.
    pub start: usize,
    /// The most slots that may be backed.
    pub capacity: usize,
    /// The stream that the slots are used on.
    stream: Option<Stream>,
    entry: EntryId,
    /// Neighbouring slots share pages, so this lock is kept while the device commits or releases
    /// them, for up to [`Slab::turn`] slots at a time.
    slots: Lock<Slots>,
    abandoned: bool,
    pool: Pool,
}

#[derive(Default)]
struct Slots {
    /// With pages, the numbers of the slots that are not backed.
    bare: Vacant,
    /// Without, the ranges of those that are.
    nodes: HashMap<u32, NodeId>,
}

impl Slab {
    /// Without a `capacity`, takes addresses for more than the limit can back, or half of the
    /// longest vacant range if that is less.
    pub fn new(
        pool: &Pool,
        stride: usize,
        capacity: Option<usize>,
        stream: Option<Stream>,
    ) -> Result<Self> {
        let (core, mut slots) = (&*pool.core, Slots::default());
        let mut all = core.lock();
        let pages = &all.books.pages;
        let wanted = capacity
            .map_or((pages.ceiling - pages.set_aside.min(pages.ceiling)) / 2, |it| {
                it.saturating_mul(stride)
            });
        if core.paged && pages.vacant.longest().len() < wanted {
            // Free pages may be all that is in the way.
            drop(all);
            core.trim(0)?;
            all = core.lock();
        }
        let pages = &mut all.books.pages;
        let (start, capacity) = if core.paged {
            let longest = pages.vacant.longest();
            let usable = core.page.inward(longest.start..longest.end.min(pages.ceiling));
            let ample = pages.limit.saturating_mul(2).max(pages.ceiling / 8).min(usable.len() / 2);
            let capacity = capacity.unwrap_or((ample / stride).max(1)).min(MAX_SLOTS);
            let len = capacity.checked_mul(stride).and_then(|len| core.page.round_up(len));
            let Some(len) = len.filter(|&len| len <= usable.len()) else {
                return Err(error!(
                    OutOfMemory,
                    "{}: addresses ran out: {capacity} KV blocks of {} do not fit the {} that are vacant; build the device with a larger capacity",
                    core.id(),
                    Size(stride),
                    Size(usable.len())
                ));
            };
            // From the far end, so that the heap can go on growing in one piece.
            pages.vacant.remove(usable.end - len..usable.end);
            pages.set_aside += len;
            slots.bare.insert(0..capacity);
            (usable.end - len, capacity)
        } else if core.capacity() / stride > MAX_SLOTS {
            return Err(error!(Overflow, "KV blocks of {} are too many to number", Size(stride)));
        } else {
            (0, capacity.unwrap_or(MAX_SLOTS).min(core.capacity() / stride))
        };
        let entry = all.heaps[0].ledger.open_group("kv cache");
        drop(all);
        let (slots, pool) = (Lock::new(slots), pool.clone());
        Ok(Self { stride, start, capacity, stream, entry, slots, abandoned: false, pool })
    }

    fn core(&self) -> &Core {
        &self.pool.core
    }

    /// The pool's device itself, for fills and copies.
    pub fn device(&self) -> &dyn Device {
        self.core().device()
    }

    #[inline]
    pub fn data(&self) -> Data {
        self.core().first.data
    }

    /// Has the pool ask `tenant` for memory before a request fails.
    pub fn register(&self, tenant: Weak<dyn Tenant>) {
        let tenants = &mut self.core().helpers.lock().tenants;
        tenants.retain(|tenant| tenant.strong_count() > 0);
        tenants.push(tenant);
    }

    /// As a request of the pool: repeats `attempt` while other tenants or the hook free memory.
    pub fn persist<T>(
        &self,
        tenant: &dyn Tenant,
        slots: usize,
        attempt: impl FnMut() -> Result<T, Refusal>,
    ) -> Result<T> {
        self.core().persist_for(Some(tenant), slots.saturating_mul(self.stride), attempt)
    }

    /// Counts so many more slots as live blocks of the pool, or fewer if `slots` is negative.
    pub fn count_live(&self, slots: isize) {
        if slots != 0 {
            let (mut all, bytes) = (self.core().lock(), slots * self.stride as isize);
            all.allow(0, bytes.max(0) as usize);
            let heap = &mut *all.heaps[0];
            heap.counts.headroom = heap.counts.headroom.wrapping_add_signed(-bytes);
            heap.counts.kept = heap.counts.kept.wrapping_add_signed(slots);
            heap.counts.allocations += slots.max(0) as u64;
            heap.ledger.recount(self.entry, slots, bytes);
        }
    }

    fn offset(&self, slot: usize) -> usize {
        let offset = self.start + slot * self.stride;
        if slot == self.capacity { self.core().page.outward(0..offset).end } else { offset }
    }

    /// The pages that no slot outside `slots` touches.
    fn pages_of(&self, slots: Range<usize>) -> Range<usize> {
        self.core().page.inward(self.offset(slots.start)..self.offset(slots.end))
    }

    /// The lowest bare slots, at most `count`, whose new pages come to at most `bytes`; in runs,
    /// each with those pages.
    fn choose(&self, bare: &Vacant, mut count: usize, mut bytes: usize) -> Vec<[Range<usize>; 2]> {
        let (mut chosen, page) = (Vec::new(), self.core().page);
        for run in bare.iter() {
            let pages = self.pages_of(run.clone());
            let paid_to = pages.start.saturating_add(page.round_down(bytes));
            let fit =
                if paid_to >= pages.end { run.end } else { (paid_to - self.start) / self.stride };
            let slots =
                run.start..fit.clamp(run.start, run.end).min(run.start.saturating_add(count));
            if slots.is_empty() {
                break;
            }
            let end = page.outward(0..self.offset(slots.end)).end.clamp(pages.start, pages.end);
            (count, bytes) = (count - slots.len(), bytes - (end - pages.start));
            let whole = slots == run;
            chosen.push([slots, pages.start..end]);
            if !whole {
                break;
            }
        }
        chosen
    }

    /// The most slots that are backed or unbacked at once.
    pub fn turn(&self) -> usize {
        (BYTES_AT_ONCE / self.stride).clamp(1, TURN)
    }

    /// Refuses at once if the live bytes and `slots` more slots alone exceed the limit.
    pub fn check_limit(&self, slots: usize) -> Result<(), Refusal> {
        self.core().lock().check_limit(slots.saturating_mul(self.stride))
    }

    /// Backs up to `count` more slots, and gives each run of them to `backed` as it is ready. With
    /// `trade` it releases the pool's free pages for them, and is an error if they do not all fit.
    /// Without, it backs those that there is room for. Either way it may back fewer if another
    /// thread takes the same slots, so the caller counts what it got.
    pub fn back(
        &self,
        count: usize,
        trade: bool,
        backed: impl Fn(Range<u32>),
    ) -> Result<(), Refusal> {
        let result = match self.core().paged {
            true => self.back_pages(count, trade, backed),
            false => (0..count).try_for_each(|_| self.back_range(trade, &backed)),
        };
        self.core().lock().finish();
        if trade { result } else { Ok(()) }
    }

    fn back_pages(
        &self,
        mut count: usize,
        trade: bool,
        backed: impl Fn(Range<u32>),
    ) -> Result<(), Refusal> {
        let (core, mut pace) = (self.core(), Pace::new());
        let mut transit = Transit::new(core);
        let mut bytes = self.gather_room(&mut transit, count, trade)?;
        while count > 0 {
            pace.between_turns();
            let mut slots = self.slots.lock();
            let chosen = self.choose(&slots.bare, count.min(self.turn()), bytes);
            if chosen.is_empty() {
                break;
            }
            for [run, pages] in chosen {
                if !pages.is_empty() {
                    transit.commit(pages.clone(), trade)?;
                    core.consolidate(self.start, pages.clone());
                    core.first.device.poison(|| pages.clone(), 0, pages.len());
                }
                slots.bare.remove(run.clone());
                backed(run.start as u32..run.end as u32);
                transit.arrive(&mut core.books.lock().pages);
                (count, bytes) = (count - run.len(), bytes - pages.len());
            }
        }
        Ok(())
    }

    /// Gets the room under the limit for `count` more slots, and gives its bytes.
    fn gather_room(
        &self,
        transit: &mut Transit<'_>,
        count: usize,
        trade: bool,
    ) -> Result<usize, Refusal> {
        let (slots, mut all) = (self.slots.lock(), self.core().lock());
        let room = if trade { usize::MAX } else { all.books.pages.room() };
        let chosen = self.choose(&slots.bare, count, room);
        if trade && chosen.iter().map(|[slots, _]| slots.len()).sum::<usize>() < count {
            return Err(self.full());
        }
        let bytes = chosen.iter().map(|[_, pages]| pages.len()).sum();
        let short = transit.take_room(&mut all.books.pages, bytes);
        drop((all, slots));
        if short > 0 && trade {
            self.core().first.settle(Settle::Wait)?;
            transit.gather(bytes)?;
        }
        Ok(bytes)
    }

    fn back_range(&self, trade: bool, backed: impl Fn(Range<u32>)) -> Result<(), Refusal> {
        let (len, grid) = (self.stride, Grid::multiples_of(self.stride));
        let need = Need { len, size: len, grid, stream: self.stream.as_ref(), home: 0 };
        let _fork = ForkDelay::new();
        if self.slots.lock().nodes.len() == self.capacity {
            return Err(self.full());
        }
        let (mut all, node) =
            self.core().serve(&need, if trade { Means::Trade } else { Means::Room })?;
        let range = all.heaps[0].index.range(node);
        all.note_end(range.end);
        drop(all);
        let (mut slots, slot) = (self.slots.lock(), (range.start / len) as u32);
        if slots.nodes.len() == self.capacity {
            self.free(std::iter::once(node));
            return Err(Refusal::Busy);
        }
        self.core().first.device.poison(|| range.clone(), 0, len);
        slots.nodes.insert(slot, node);
        backed(slot..slot + 1);
        Ok(())
    }

    fn full(&self) -> Refusal {
        let (id, most) = (self.core().id(), self.capacity);
        Refusal::Quota(error!(
            OutOfMemory,
            "{id}: the KV cache would have more than its {most} blocks; build it with a larger `max_blocks`"
        ))
    }

    /// How many more slots [`Slab::back`] could back, if all other tenants gave way.
    pub fn room(&self, tenant: &dyn Tenant) -> usize {
        let core = self.core();
        if core.paged {
            let bytes = core.untouched(Some(tenant));
            let chosen = self.choose(&self.slots.lock().bare, usize::MAX, bytes);
            return chosen.iter().map(|[slots, _]| slots.len()).sum();
        }
        let (slots, all) = (self.slots.lock(), core.lock());
        let (pages, top) = (&all.books.pages, all.heaps[0].index.top().end);
        let fits = |free: Range<usize>| {
            let end = if free.end == top { pages.ceiling } else { free.end };
            (end / self.stride).saturating_sub(free.start.div_ceil(self.stride))
        };
        let free: usize = all.free_runs(1).into_iter().map(fits).sum();
        free.min(self.capacity - slots.nodes.len())
    }

    /// The bytes that unbacking the `idle` slots would free.
    pub fn bytes_under(&self, idle: Vec<u32>) -> usize {
        if !self.core().paged {
            return idle.len() * self.stride;
        }
        let (mut runs, slots) = (runs(idle), self.slots.lock());
        let beside = |run: &Range<_>| [slots.bare.ending_at(run.start), slots.bare.around(run.end)];
        let mut neighbours: Vec<_> = runs.iter().flat_map(beside).flatten().collect();
        drop(slots);
        neighbours.dedup();
        let bare: usize = neighbours.iter().map(|run| self.pages_of(run.clone()).len()).sum();
        runs.extend(neighbours);
        runs.sort_unstable_by_key(|run| run.start);
        let merged = runs.chunk_by(|low, high| high.start <= low.end);
        let pages = merged.map(|runs| self.pages_of(runs[0].start..runs[runs.len() - 1].end));
        pages.map(|pages| pages.len()).sum::<usize>().saturating_sub(bare)
    }

    /// Unbacks the slots that `take` gives, at most a [`turn`](Self::turn) of them. The result is
    /// the bytes that this freed, or `None` if `take` gave no slot. After an error, `keep` gets
    /// those that are still backed. Whoever calls this meanwhile waits, and so does not mistake
    /// slots on their way out for memory that cannot be had.
    ///
    /// # Safety
    /// Nothing uses those slots but work that is queued on the slab's stream.
    pub unsafe fn unback(
        &self,
        take: impl FnOnce() -> Vec<u32>,
        keep: impl FnOnce(Vec<u32>),
    ) -> Result<Option<usize>> {
        let core = self.core();
        let mut transit = Transit::new(core);
        let mut slots = self.slots.lock();
        let (mut runs, mut freed) = (runs(take()).into_iter(), None);
        while let Some(run) = runs.next() {
            let bytes = freed.get_or_insert(0);
            if !core.paged {
                *bytes += run.len() * self.stride;
                self.free(run.filter_map(|slot| slots.nodes.remove(&(slot as u32))));
                continue;
            }
            slots.bare.insert(run.clone());
            let bare = self.pages_of(slots.bare.around(run.start).unwrap_or_default());
            let touched = core.page.outward(self.offset(run.start)..self.offset(run.end));
            let pages = touched.start.max(bare.start)..touched.end.min(bare.end);
            *bytes += pages.len();
            // SAFETY: no backed slot touches the pages, and the device waits for queued work.
            if let Err((error, kept)) = unsafe { transit.release_own(pages) } {
                if kept {
                    slots.bare.remove(run.clone());
                }
                let left = kept.then_some(run).into_iter().chain(runs).flatten();
                keep(left.map(|slot| slot as u32).collect());
                return Err(error);
            }
        }
        Ok(freed)
    }

    /// Keeps the slots' memory from being used again, even after the slab is dropped.
    pub fn abandon(&mut self) {
        self.abandoned = true;
    }

    fn free(&self, nodes: impl Iterator<Item = NodeId>) {
        let heap = &mut *self.core().first.state.lock();
        let list = heap.lanes.list_for(&mut heap.index, self.stream.as_ref());
        nodes.for_each(|node| heap.index.free(node, list));
    }
}

/// The slots as unbroken runs, in order.
fn runs(mut slots: Vec<u32>) -> Vec<Range<usize>> {
    slots.sort_unstable();
    let runs = slots.chunk_by(|low, high| low + 1 == *high);
    runs.map(|run| run[0] as usize..run[0] as usize + run.len()).collect()
}

impl Drop for Slab {
    /// What is held joins the heap, behind the work on the slab's stream.
    fn drop(&mut self) {
        if self.abandoned {
            return;
        }
        let Slots { bare, nodes } = std::mem::take(&mut *self.slots.lock());
        let mut nodes: Vec<_> = nodes.into_values().collect();
        let mut all = self.core().lock();
        all.heaps[0].ledger.close(self.entry);
        if self.core().paged {
            let (mut from, end) = (self.start, self.offset(self.capacity));
            all.books.pages.set_aside -= end - from;
            let unheld = bare.iter().map(|run| self.pages_of(run)).filter(|it| !it.is_empty());
            for pages in unheld.chain(std::iter::once(end..end)) {
                nodes.extend(
                    (from < pages.start).then(|| all.heaps[0].index.adopt(from..pages.start)),
                );
                from = pages.end;
                all.books.pages.vacant.insert(pages);
            }
        }
        drop(all);
        self.free(nodes.into_iter());
    }
}
