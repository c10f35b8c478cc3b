//! What a family of pools shares, and all that can be done without waiting for a turn.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::books::Books;
use super::borrower::{Borrower, Ticket};
use super::budget::{Budget, PoolId};
use super::space::Space;
use super::unfinished::User;
use crate::align::Alignment;
use crate::device::{Device, poison};
use crate::error::Result;
use crate::pool::announced::Announced;
use crate::pool::watch::{Change, Watch};
use crate::sync::{ForkDelay, Lock, Queue};

pub(crate) struct Lender {
    device: Box<dyn Device>,
    /// Whether the device can return pages.
    pub paged: bool,
    /// The unit of lending: a page, or the alignment if that is greater or there are no pages.
    pub page: Alignment,
    /// A copy of [`Space::ceiling`], for the heaps.
    pub(super) ceiling: AtomicUsize,
    /// How many reasons there are for every request to take the slow path: recordings, and a limit
    /// that has been passed.
    pub detours: AtomicUsize,
    /// Set from when a request is let past a limit until every limit holds again.
    pub is_exceeded: AtomicBool,
    /// How many KV caches have a share of the addresses, for want of a size of their own.
    pub address_shares: AtomicUsize,
    pub watch: Watch,
    pub announced: Announced,
    pub(super) books: Lock<Books>,
    pub(super) queue: Queue,
    poisoned: poison::Regions,
}

impl Lender {
    /// Starts with the memory that the device has reserved, up to `limit`.
    pub fn new(mut device: Box<dyn Device>, limit: usize) -> Result<Self> {
        let (alignment, paged) = (device.alignment(), device.page_size().is_some());
        let page = device.page_size().map_or(alignment, |page| page.max(alignment));
        if paged {
            let keep = page.round_down(limit.min(device.size()));
            // A pool returns any page by itself, so it swaps bundles for single pages.
            let bundle = device.first_bundle();
            device.trim(bundle.map_or(keep, |start| start.min(keep)))?;
            bundle.map_or(Ok(()), |_| device.commit(0..keep))?;
        }
        let ceiling = device.capacity().min(if paged { usize::MAX } else { limit });
        let lender = Self {
            paged,
            page,
            ceiling: ceiling.into(),
            detours: 0.into(),
            is_exceeded: false.into(),
            address_shares: 0.into(),
            books: Lock::new(Books::new(Budget::new(0), Space::new(page, ceiling))),
            queue: Queue::default(),
            watch: Watch::default(),
            announced: Announced::default(),
            poisoned: poison::Regions::of(&*device),
            device,
        };
        let (committed, mut books) = (lender.committed_prefix(ceiling), lender.books.lock());
        books.budget.set_limit(PoolId::ROOT, lender.budget_for(limit));
        books.adopt_committed(committed.clone());
        drop(books);
        lender.watch.tell(Change::Committed, committed);
        Ok(lender)
    }

    #[inline]
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    #[inline(always)]
    pub fn ceiling(&self) -> usize {
        self.ceiling.load(Relaxed)
    }

    /// The budget for a limit. Without pages, the last unit may reach past the limit.
    pub fn budget_for(&self, limit: usize) -> usize {
        let whole = |bytes| self.page.outward(0..bytes).end;
        let limit = limit.min(whole(self.device.capacity()));
        if self.paged { limit } else { whole(limit) }
    }

    pub(super) fn committed_prefix(&self, ceiling: usize) -> Range<usize> {
        match self.device.size() {
            size if size >= ceiling => self.page.outward(0..ceiling),
            size => self.page.inward(0..size),
        }
    }

    pub fn open_pool(&self, parent: PoolId, limit: usize) -> PoolId {
        let limit = self.budget_for(limit);
        self.books.lock().budget.open(parent, limit)
    }

    pub fn close_pool(&self, pool: PoolId) {
        self.books.lock().budget.close(pool);
    }

    /// Has `borrower` asked for pages from now on.
    pub fn register(&self, pool: PoolId, borrower: Weak<dyn Borrower>) -> Ticket {
        self.books.lock().borrowers.add(pool, borrower)
    }

    pub fn unregister(&self, ticket: Ticket) {
        self.books.lock().borrowers.remove(ticket);
    }

    /// Takes back pages and their addresses. Work that `users` have queued may still use them.
    pub fn take_back(&self, pool: PoolId, pages: &[Range<usize>], users: &[User]) {
        self.books.lock().take_back(pool, pages, users, true);
    }

    /// The same for pages whose addresses stay set aside.
    pub fn take_back_pages(&self, pool: PoolId, pages: &[Range<usize>], users: &[User]) {
        self.books.lock().take_back(pool, pages, users, false);
    }

    /// Ends the setting aside of `addresses`. `keep` may give the first of them, with their pages, to
    /// a heap, and says how many. The books are locked meanwhile.
    pub fn vacate(&self, addresses: Range<usize>, keep: impl FnOnce() -> usize) {
        let space = &mut self.books.lock().space;
        space.set_aside -= addresses.len();
        space.vacant.insert(addresses.start + keep()..addresses.end);
    }

    /// The held bytes of `pool`, and their peak.
    pub fn held(&self, pool: PoolId) -> [usize; 2] {
        let books = self.books.lock();
        let line = books.budget.line(pool);
        match pool {
            PoolId::ROOT => [books.held, books.held_peak].map(|held| held.min(books.space.ceiling)),
            _ => [line.lent, line.lent_peak],
        }
    }

    pub fn reset_held_peak(&self, pool: PoolId) {
        let mut books = self.books.lock();
        books.budget.reset_peak(pool);
        if pool == PoolId::ROOT {
            books.held_peak = books.held;
        }
    }

    /// What `pool`'s descendants have reserved and do not use, and the addresses that are set aside.
    pub fn kept_from_use(&self, pool: PoolId) -> (usize, usize) {
        let books = self.books.lock();
        let line = books.budget.line(pool);
        (line.claimed - line.lent, books.space.set_aside)
    }

    /// The bytes that `pool` can be lent without any being asked back. With `warm`, only those that
    /// need no release either: room to commit, and the free pages in that range.
    pub fn room(&self, pool: PoolId, warm: Option<Range<usize>>) -> usize {
        let books = self.books.lock();
        let at_hand = warm.map(|range| books.room_to_commit() + books.space.free.count(range));
        books.budget.room(pool).min(at_hand.unwrap_or(usize::MAX))
    }

    /// A count that rises whenever room may have been made, other than by freeing a block.
    pub fn progress(&self) -> u64 {
        let _no_fork = ForkDelay::new();
        let books = self.books.lock();
        let (loosenings, borrowers) = (books.loosenings, books.borrowers.all());
        drop(books);
        loosenings + borrowers.iter().map(|(_, borrower)| borrower.releases()).sum::<u64>()
    }

    /// Tells AddressSanitizer that the block at the start of `range` has changed its length.
    #[inline]
    pub fn poison(&self, range: Range<usize>, from: usize, to: usize) {
        /// Poison costs an eighth of the bytes that it covers, and a range can be vast.
        const GUARD: usize = 64 << 10;
        if poison::ENABLED {
            let (Range { start, end }, data) = (range, self.device.data());
            let end = end.min(self.device.capacity()).min(start + from.max(to) + GUARD);
            self.poisoned.forbid(data, start + to..end);
            poison::allow(data, start + from.min(to)..start + to);
        }
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        self.poisoned.allow_all(&*self.device);
    }
}
