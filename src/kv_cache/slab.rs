//! Equal slots in a pool's addresses: the memory of a KV cache.
//!
//! On a device with pages the slab has addresses set aside, and borrows exactly the pages that its
//! *backed* slots touch. The others are *bare*. On any other device a slot is a range that starts at
//! a multiple of the stride, so the slab takes no share of the device until it needs one.
//!
//! Slots are backed and unbacked only by the thread that has the pool's turn.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::{Data, Device, Stream};
use crate::error::{Result, Size, error};
use crate::pool::{Account, Ask, Borrower, EntryId, Grid, Need, Offer, Refusal};
use crate::pool::{Taker, Tally, Turn, User};
use crate::range_set::RangeSet;
use crate::sync::Lock;

/// Kernels read a slot's number as an `i32`.
const MAX_SLOTS: usize = i32::MAX as usize;

pub struct Slab {
    pub stride: usize,
    /// The offset of slot 0.
    pub start: usize,
    /// The most slots that may be backed.
    pub capacity: usize,
    pub data: Data,
    pub account: Arc<Account>,
    /// Whose work may still use a slot that is unbacked.
    pub user: Option<User>,
    stream: Option<Stream>,
    /// Whether it is counted in the lender's `address_shares`.
    has_share: bool,
    entry: EntryId,
    slots: Lock<Slots>,
}

#[derive(Default)]
struct Slots {
    bare: RangeSet,
    backed: usize,
    /// The bytes that the slab has borrowed.
    lent: usize,
}

/// Runs of slots, each with the pages that backing it takes.
type Choice = Vec<[Range<usize>; 2]>;

impl Slab {
    pub fn new(
        account: &Arc<Account>,
        stride: usize,
        capacity: Option<usize>,
        stream: Option<Stream>,
    ) -> Result<Self> {
        let device = account.lender.device();
        let (start, count) = match account.lender.paged {
            true => set_aside(account, stride, capacity)?,
            false if device.capacity() / stride <= MAX_SLOTS => (0, device.capacity() / stride),
            false => {
                return Err(error!(
                    Overflow,
                    "KV blocks of {} are too many to number",
                    Size(stride)
                ));
            }
        };
        let slots =
            Lock::new(Slots { bare: std::iter::once(0..count).collect(), ..<_>::default() });
        let (entry, user) = (EntryId::new(), stream.clone().map(User::Stream));
        account.each_ledger(|ledger| ledger.open_group(entry, "kv cache"));
        let has_share = account.lender.paged && capacity.is_none();
        account.lender.address_shares.fetch_add(has_share.into(), Relaxed);
        let (capacity, data) = (capacity.unwrap_or(count).min(count), device.data());
        Ok(Self {
            stride,
            start,
            capacity,
            data,
            account: account.clone(),
            user,
            stream,
            has_share,
            entry,
            slots,
        })
    }

    /// The pool's device itself, for fills and copies.
    pub fn device(&self) -> &dyn Device {
        self.account.lender.device()
    }

    /// Counts so many more slots as live blocks of the pool, or fewer if `slots` is negative.
    pub fn count_live(&self, slots: isize) {
        if slots != 0 {
            let live_bytes = slots * self.stride as isize;
            let [allocations, frees] = [slots, -slots].map(|count| count.max(0) as u64);
            self.account.count(Tally { live_bytes, allocations, frees, high_water: 0 });
            self.account.each_ledger(|ledger| ledger.recount(self.entry, slots, live_bytes));
        }
    }

    pub fn lent_bytes(&self) -> usize {
        self.slots.lock().lent
    }

    fn offset(&self, slot: usize) -> usize {
        let (offset, lender) = (self.start + slot * self.stride, &self.account.lender);
        if slot == self.capacity && lender.paged {
            lender.page.outward(0..offset).end
        } else {
            offset
        }
    }

    /// The pages that no slot outside `slots` touches.
    fn pages_of(&self, slots: Range<usize>) -> Range<usize> {
        self.account.lender.page.inward(self.offset(slots.start)..self.offset(slots.end))
    }

    /// The lowest bare slots, at most `count`, whose new pages come to at most `bytes`.
    fn choose(&self, mut count: usize, mut bytes: usize) -> Choice {
        let (mut chosen, page) = (Vec::new(), self.account.lender.page);
        for run in self.slots.lock().bare.iter() {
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

    fn ask<'a>(&'a self, cache: &'a dyn Borrower, count: usize) -> Ask<'a> {
        let ask = Ask::new(self.account.id, count.saturating_mul(self.stride));
        Ask { stream: self.stream.as_ref(), asker: Some(cache), keeps_own: true, ..ask }
    }

    /// Backs `count` more slots, with whatever the pool can ask back, and gives each run of them to
    /// `backed`.
    pub fn back(
        &self,
        (turn, cache): (&Turn<'_>, &dyn Borrower),
        count: usize,
        backed: impl Fn(Range<u32>),
    ) -> Result<(), Refusal> {
        if count > self.capacity - self.slots.lock().backed {
            let (id, most) = (self.device().id(), self.capacity);
            return Err(Refusal::Other(error!(
                OutOfMemory,
                "{id}: the KV cache would have more than its {most} blocks; build it with a larger `max_blocks`"
            )));
        }
        self.lend(turn, self.ask(cache, count), count, usize::MAX, &backed)
    }

    /// Whether [`back_some`](Self::back_some) could back a slot without asking pages back.
    pub fn has_room(&self) -> bool {
        match self.account.lender.paged {
            true => !self.choose(1, self.room_at_hand()).is_empty(),
            false => self.slots.lock().backed < self.capacity && self.room_at_hand() >= self.stride,
        }
    }

    fn room_at_hand(&self) -> usize {
        let (lender, addresses) = (&self.account.lender, self.start..self.offset(self.capacity));
        lender.room(self.account.id, lender.paged.then_some(addresses))
    }

    /// Backs up to `count` more slots that the cache could do without. With `older_than`, the pool
    /// first asks back free pages, and cached contents that were last used before then.
    pub fn back_some(
        &self,
        (turn, cache): (&Turn<'_>, &dyn Borrower),
        count: usize,
        older_than: Option<u64>,
        backed: impl Fn(Range<u32>),
    ) {
        let count = count.min(self.capacity - self.slots.lock().backed);
        let ask = Ask { older_than: older_than.or(Some(0)), ..self.ask(cache, count) };
        let mut bytes = self.room_at_hand();
        if older_than.is_some() && turn.paged {
            let wanted = self.choose(count, usize::MAX).iter().map(|[_, pages]| pages.len()).sum();
            let _ = turn.make_room(ask, wanted);
            bytes = turn.room(self.account.id, None);
        }
        let _ = self.lend(turn, ask, count, bytes, &backed);
    }

    fn lend(
        &self,
        turn: &Turn<'_>,
        ask: Ask<'_>,
        count: usize,
        bytes: usize,
        backed: &impl Fn(Range<u32>),
    ) -> Result<(), Refusal> {
        let (requests, count) = if turn.paged { (1, count) } else { (count, 1) };
        for _ in 0..requests {
            let mut backing = Backing { slab: self, count, bytes, chosen: Vec::new() };
            turn.lend(Ask { len: ask.len / requests, ..ask }, &mut backing)?;
            for [run, pages] in backing.chosen {
                turn.poison(pages.clone(), 0, pages.len());
                let mut slots = self.slots.lock();
                slots.bare.remove(run.clone());
                (slots.backed, slots.lent) = (slots.backed + run.len(), slots.lent + pages.len());
                drop(slots);
                if !turn.paged {
                    self.account.count(Tally { high_water: pages.end, ..Tally::default() });
                }
                backed(run.start as u32..run.end as u32);
            }
        }
        Ok(())
    }

    /// How many more slots [`back`](Self::back) could back.
    pub fn room(&self, cache: &dyn Borrower) -> usize {
        let Ok(turn) = self.account.lender.turn() else { return 0 };
        let bytes = turn.room_after_reclaim(self.ask(cache, 0));
        if turn.paged {
            return self.choose(usize::MAX, bytes).iter().map(|[slots, _]| slots.len()).sum();
        }
        let fits = |free: Range<usize>| {
            let end = free.end.min(turn.ceiling());
            (end / self.stride).saturating_sub(free.start.div_ceil(self.stride))
        };
        let free: usize = turn.unused_addresses().iter().map(fits).sum();
        free.min(bytes / self.stride).min(self.capacity - self.slots.lock().backed)
    }

    /// For each page that the slab has, from the last one down, the slots that touch it. None at all
    /// if slots are so large that each frees a page by itself.
    pub fn shared_pages(&self) -> impl Iterator<Item = Range<u32>> {
        let (page, stride) = (self.account.lender.page, self.stride);
        let are_shared = self.account.lender.paged && stride < 2 * page.get();
        let mut end = if are_shared { self.capacity * stride } else { 0 };
        std::iter::from_fn(move || {
            let bare = self.slots.lock().bare.around(end.checked_sub(1)? / stride);
            end = page.round_down(bare.map_or(end, |run| run.start * stride).checked_sub(1)?);
            Some((end / stride) as u32..(end + page.get()).div_ceil(stride) as u32)
        })
    }

    /// Backs `count` *holes*, which are bare slots on pages that the slab has anyway, or none if
    /// there are fewer. It takes none of `except`, and none before `from`, which it moves on.
    pub fn back_holes(
        &self,
        count: usize,
        except: Range<u32>,
        from: &mut usize,
    ) -> Option<Vec<u32>> {
        let mut slots = self.slots.lock();
        let start = slots.bare.around(*from).map_or(*from, |run| run.start);
        let holes = slots.bare.present(start..self.capacity).flat_map(|run| {
            let pages = self.pages_of(run.clone());
            if pages.is_empty() {
                return [run, 0..0];
            }
            let [low, high] = [pages.start, pages.end].map(|offset| offset - self.start);
            [run.start..low / self.stride, high.div_ceil(self.stride)..run.end]
        });
        let holes = holes.flatten().map(|slot| slot as u32).filter(|slot| !except.contains(slot));
        let holes = Some(Vec::from_iter(holes.take(count))).filter(|it| it.len() == count)?;
        *from = *holes.last()? as usize;
        runs(holes.clone()).into_iter().for_each(|run| slots.bare.remove(run));
        slots.backed += count;
        Some(holes)
    }

    /// Unbacks slots that only queued work on the slab's stream uses, and gives the bytes that this
    /// returned to the pool.
    pub fn unback(&self, unused: Vec<u32>) -> usize {
        let (mut slots, mut freed) = (self.slots.lock(), Vec::new());
        for run in runs(unused) {
            slots.bare.insert(run.clone());
            let bare = self.pages_of(slots.bare.around(run.start).unwrap_or_default());
            let touched =
                self.account.lender.page.outward(self.offset(run.start)..self.offset(run.end));
            let pages = touched.start.max(bare.start)..touched.end.min(bare.end);
            (slots.backed, slots.lent) = (slots.backed - run.len(), slots.lent - pages.len());
            freed.extend((!pages.is_empty()).then_some(pages));
        }
        drop(slots);
        self.give(&freed);
        freed.iter().map(Range::len).sum()
    }

    fn give(&self, pages: &[Range<usize>]) {
        let Account { lender, id, .. } = &*self.account;
        match lender.paged {
            true => lender.take_back_pages(*id, pages, self.user.as_slice()),
            false => lender.take_back(*id, pages, self.user.as_slice()),
        }
    }
}

/// Gives the offset and the number of a slab's slots. Without a `capacity`, that is as many as the
/// limit could back, while enough addresses stay for heaps.
fn set_aside(account: &Account, stride: usize, capacity: Option<usize>) -> Result<(usize, usize)> {
    let (turn, limit) = (account.lender.turn()?, account.tightest_limit());
    let (ceiling, mut count) = (turn.ceiling(), 0);
    // The limit may be raised later.
    let ample = match (account.is_root(), turn.address_shares.load(Relaxed)) {
        (true, 0) => limit.saturating_mul(2).max(ceiling / 8),
        (true, _) => limit.max(ceiling / 8),
        (false, _) => limit.saturating_mul(2),
    };
    let for_heaps = limit.saturating_add(limit / 2).min(ceiling / 4) * usize::from(limit < ceiling);
    let wish = capacity.map_or(ample.min(ceiling / 2), |count| count.saturating_mul(stride));
    let addresses = turn.set_aside_at_end(Ask::new(account.id, wish), wish, |vacant| {
        // Two halves leave a quarter. From then on the nth cache gets about an nth of what heaps can
        // do without, so that thousands of caches neither use that up nor go beyond it.
        let share = ample.min(match turn.address_shares.load(Relaxed) {
            0 | 1 => vacant / 2,
            earlier => vacant.saturating_sub(for_heaps).max(vacant / 8) / earlier,
        });
        count = capacity.unwrap_or(share.div_ceil(stride).max(1)).min(MAX_SLOTS);
        let len = count.checked_mul(stride).and_then(|len| turn.page.round_up(len));
        len.filter(|&len| len <= vacant).ok_or_else(|| {
            error!(
                OutOfMemory,
                "{}: addresses ran out: {count} KV blocks of {} do not fit the {} that are vacant; build the device with a larger capacity",
                turn.device().id(),
                Size(stride),
                Size(vacant)
            )
        })
    })?;
    Ok((addresses.start, count))
}

/// A request for up to `count` slots, whose new pages come to at most `bytes`.
struct Backing<'a> {
    slab: &'a Slab,
    count: usize,
    bytes: usize,
    chosen: Choice,
}

impl Taker for Backing<'_> {
    fn choose(&mut self, offer: &mut Offer<'_>) {
        let (space, size) = (offer.space(), self.slab.stride);
        self.chosen = if self.slab.account.lender.paged {
            self.slab.choose(self.count, self.bytes)
        } else {
            let need = Need { len: size, size, grid: Grid::multiples_of(size) };
            let site = space.find(need, 0, |run| run).or_else(|| space.search(need, |run| run));
            let Some(block) = site.map(|site| site.block) else { return };
            vec![[block.start / size..block.end / size, block]]
        };
        let pages = self.chosen.iter().map(|[_, pages]| pages.clone());
        offer.accept(&pages.filter(|pages| !pages.is_empty()).collect::<Vec<_>>());
    }
}

/// The slots as unbroken runs, in order.
fn runs(mut slots: Vec<u32>) -> Vec<Range<usize>> {
    slots.sort_unstable();
    let runs = slots.chunk_by(|low, high| low + 1 == *high);
    runs.map(|run| run[0] as usize..run[0] as usize + run.len()).collect()
}

impl Drop for Slab {
    fn drop(&mut self) {
        let lender = &self.account.lender;
        let count =
            if lender.paged { self.capacity } else { self.device().capacity() / self.stride };
        let addresses = self.start..self.offset(count);
        let unlent: RangeSet =
            self.slots.lock().bare.iter().map(|run| self.pages_of(run)).collect();
        self.give(&unlent.missing(&addresses));
        if lender.paged {
            lender.vacate(addresses, || 0);
        }
        lender.address_shares.fetch_sub(self.has_share.into(), Relaxed);
        self.account.each_ledger(|ledger| ledger.close(self.entry));
    }
}
