//! What the handles of one pool share, and locking all of it.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use smallvec::SmallVec;

use super::heap::{Heap, PoolDevice, State};
use super::index::COMMON;
use super::pages::Pages;
use super::stats::PoolStats;
use crate::align::Alignment;
use crate::device::{Device, Stream, poison};
use crate::error::{Error, Result};
use crate::sync::{Guard, Lock};

pub(super) const MAX_HEAPS: usize = 16;

pub(crate) struct Core {
    /// The longest block that may take the fast path. It is 0 while every block needs more than a
    /// range: with tracking, during a recording, and under AddressSanitizer.
    pub(super) fast_len: AtomicUsize,
    pub(super) alignment: Alignment,
    pub(super) stream: Option<Stream>,
    pub(super) first: Arc<Heap>,
    /// Heaps are added in order, under the lock of `books`. The first is `first`.
    pub(super) heaps: [OnceLock<Arc<Heap>>; MAX_HEAPS],
    pub(super) books: Lock<Books>,
    pub(super) helpers: Lock<Helpers>,
    /// Whether the device can return pages.
    pub(super) paged: bool,
    /// The unit in which addresses change hands: a page, or the alignment if that is greater.
    pub(super) page: Alignment,
    pub(super) tracking: bool,
    /// See [`poison::gap`].
    pub(super) gap: usize,
}

/// What belongs to no one heap.
#[derive(Default)]
pub(super) struct Books {
    pub pages: Pages,
    pub high_water: usize,
    pub failures: u64,
    /// Since when, and how often, heaps have taken pages from each other.
    pub borrowing: (Option<Instant>, u32),
    /// The committed and released bytes that `tracing` has been told of.
    told: (usize, usize),
}

/// Who is asked for memory before a request fails.
#[derive(Clone, Default)]
pub(super) struct Helpers {
    pub tenants: Vec<Weak<dyn Tenant>>,
    pub hook: Option<Hook>,
}

pub(super) type Hook = Arc<dyn Fn(&Error) -> bool + Send + Sync>;

/// A user of the pool that keeps memory which it can do without. It is called with no lock taken.
pub(crate) trait Tenant: Send + Sync {
    /// The bytes that it would free if it gave up all that it can. It may stop counting at
    /// `enough`.
    fn idle_bytes(&self, enough: usize) -> usize;

    /// Frees about `bytes`. False if it had nothing of that kind.
    fn give_up(&self, kind: Unused, bytes: usize) -> Result<bool>;

    /// A count that rises whenever a user lets go of some of its memory, shared or not.
    fn releases(&self) -> u64;
}

/// What a tenant is asked to give up.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unused {
    /// Free memory that has stayed so for `trim_after`. Each call is one tick.
    Rested,
    Free,
    /// Free memory, and then what is only cached.
    Cached,
    /// The same, and also what it has gathered for a request of its own that is under way.
    Any,
}

/// All of a pool's locks, which are taken in this order.
pub(super) struct Locked<'a> {
    pub core: &'a Core,
    pub books: Guard<'a, Books>,
    pub heaps: SmallVec<[Guard<'a, State>; 4]>,
}

impl Core {
    pub(super) fn new(mut device: Box<dyn Device>, limit: usize, tracking: bool) -> Result<Self> {
        let (alignment, paged) = (device.alignment(), device.page_size().is_some());
        let page = device.page_size().map_or(alignment, |page| page.max(alignment));
        if paged {
            let keep = page.round_down(limit.min(device.size()));
            // A pool returns any page by itself, so it swaps bundles for single pages.
            let bundle = device.extension().and_then(|extension| extension.first_bundle());
            device.trim(bundle.map_or(keep, |start| start.min(keep)))?;
            bundle.map_or(Ok(()), |_| device.commit(0..keep))?;
        }
        let ceiling = device.capacity().min(if paged { usize::MAX } else { limit });
        let mut pages = Pages { limit, ceiling, ..Pages::default() };
        pages.vacant.insert(page.outward(0..ceiling));

        let (stream, gap) = (device.stream().cloned(), poison::gap(&device, limit < usize::MAX));
        let first = Heap::new(&PoolDevice::new(device));
        let mut heaps = [const { OnceLock::new() }; MAX_HEAPS];
        heaps[0] = first.clone().into();
        let (books, helpers) = (Lock::new(Books { pages, ..Books::default() }), Lock::default());
        let fast_len = AtomicUsize::new(0);
        let core = Self {
            fast_len,
            alignment,
            stream,
            first,
            heaps,
            books,
            helpers,
            paged,
            page,
            tracking,
            gap,
        };
        core.open_fast_path(true);
        core.lock().adopt_reserved();
        Ok(core)
    }

    pub(super) fn device(&self) -> &dyn Device {
        &*self.first.device.device
    }

    pub(super) fn open_fast_path(&self, open: bool) {
        let open = open && !self.tracking && !poison::ENABLED;
        self.fast_len.store(if open { isize::MAX as usize } else { 0 }, Relaxed);
    }

    /// The size of the range for a block that may take the fast path. An empty one may not.
    #[inline(always)]
    pub(super) fn fast_size(&self, len: usize) -> Option<usize> {
        let last = len.wrapping_sub(1);
        (last < self.fast_len.load(Relaxed)).then(|| (last | (self.alignment.get() - 1)) + 1)
    }

    pub(super) fn heaps(&self) -> impl Iterator<Item = &Arc<Heap>> {
        self.heaps.iter().map_while(OnceLock::get)
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        let books = self.books.lock();
        let mut heaps = SmallVec::new();
        for heap in self.heaps() {
            let mut state = heap.state.lock();
            state.merge();
            heaps.push(state);
        }
        Locked { core: self, books, heaps }
    }

    pub(super) fn tenants(&self, except: Option<&dyn Tenant>) -> Vec<Arc<dyn Tenant>> {
        let wanted = |it: &&Weak<_>| except.is_none_or(|own| !std::ptr::addr_eq(it.as_ptr(), own));
        self.helpers.lock().tenants.iter().filter(wanted).filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        for heap in self.heaps() {
            let _itself = heap.state.lock().lose_owner();
        }
    }
}

impl Locked<'_> {
    /// Gives the first heap the prefix that the device holds, as far as it is vacant.
    pub fn adopt_reserved(&mut self) {
        let (page, size, pages) =
            (self.core.page, self.core.device().size(), &mut self.books.pages);
        let whole =
            if size >= pages.ceiling { page.outward(0..size) } else { page.inward(0..size) };
        for range in pages.vacant.within(whole) {
            pages.vacant.remove(range.clone());
            pages.held += range.len();
            let node = self.heaps[0].index.adopt(range);
            self.heaps[0].index.free(node, COMMON);
        }
        self.note_held();
    }

    /// The last page may reach past the ceiling.
    pub fn held_bytes(&self) -> usize {
        self.books.pages.held.min(self.books.pages.ceiling)
    }

    pub fn note_held(&mut self) {
        self.books.pages.peak = self.books.pages.peak.max(self.held_bytes());
    }

    pub fn live_bytes(&self) -> usize {
        self.heaps.iter().map(|heap| heap.counts.live_bytes()).sum()
    }

    /// Whether more is held than the limit allows.
    pub fn is_over_limit(&self) -> bool {
        self.core.paged && self.books.pages.held > self.books.pages.limit
    }

    /// Notes that a block ends at `end`, and tells the heaps how far their fast paths may go. An
    /// `end` of 0 does only the second, as is needed after the limit or the held bytes change.
    pub fn note_end(&mut self, end: usize) {
        self.books.high_water = self.books.high_water.max(end);
        let reach = self.books.high_water.min(self.books.pages.ceiling);
        let reach = if self.is_over_limit() { 0 } else { reach };
        self.heaps.iter_mut().for_each(|heap| heap.counts.reach = reach);
    }

    /// Gives a heap the headroom for `len` more live bytes: from the others, or else as a new peak.
    pub fn allow(&mut self, home: usize, len: usize) {
        let counts = &mut self.heaps[home].counts;
        let Some(short @ 1..) = len.checked_sub(counts.headroom) else { return };
        counts.most_live = counts.most_live.max(counts.live_bytes() + len);
        // Taking more than is short, up to what this heap has needed before, saves coming back.
        let (wish, mut got) = (counts.most_live - counts.allowance, 0);
        for other in (0..self.heaps.len()).filter(|&other| other != home) {
            let counts = &mut self.heaps[other].counts;
            got +=
                counts.spare((wish - got).min(counts.headroom / 2).max(short.saturating_sub(got)));
        }
        self.heaps[home].counts.grant(got.max(short));
    }

    pub fn stats(&self) -> PoolStats {
        let counts = self.heaps.iter().map(|heap| &heap.counts);
        PoolStats {
            live_bytes: self.live_bytes(),
            live_peak: counts.clone().map(|counts| counts.allowance).sum(),
            held_bytes: self.held_bytes(),
            held_peak: self.books.pages.peak,
            high_water: self.books.high_water,
            live_blocks: counts.clone().map(|counts| counts.live_blocks()).sum(),
            allocations: counts.map(|counts| counts.allocations).sum(),
            failures: self.books.failures,
        }
    }

    /// Unlocks, and then tells `tracing` what has changed, so that a subscriber can use the pool.
    pub fn finish(mut self) {
        let (core, held) = (self.core, self.held_bytes());
        let now = (self.books.pages.committed, self.books.pages.released);
        let told = std::mem::replace(&mut self.books.told, now);
        drop(self);
        if let returned @ 1.. = now.1 - told.1 {
            tracing::debug!(device = %core.device().id(), returned, held, "pool trimmed");
        }
        if let added @ 1.. = now.0 - told.0 {
            tracing::debug!(device = %core.device().id(), added, held, "pool grew");
        }
    }

    /// Panics unless every invariant holds.
    pub fn check(&self) {
        let pages = &self.books.pages;
        let in_heaps: usize = self.heaps.iter().map(|heap| heap.index.check()).sum();
        if pages.transits == 0 && pages.moving == 0 {
            let vacant: usize = pages.vacant.at_least(0).map(|range| range.len()).sum();
            let all = self.core.page.outward(0..pages.ceiling).len();
            assert_eq!(in_heaps + pages.set_aside + vacant, all, "every address has one owner");
            assert!((in_heaps..=in_heaps + pages.set_aside).contains(&pages.held));
        }
    }
}
