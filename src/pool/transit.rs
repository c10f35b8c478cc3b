//! Moving pages between the system and the pool. The device is called with none of the pool's locks
//! taken.

use std::ops::Range;

use super::heap::Settle;
use super::index::{COMMON, Idle, ListId, Spot};
use super::pages::Pages;
use super::refusal::Refusal;
use super::shared::{Core, Locked};
use crate::device::pages::HUGE_PAGE;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{ForkDelay, let_others_in};

/// How many ranges are handled in one turn at the locks.
pub(super) const TURN: usize = 256;
/// How many pages are released before those who wait for room are told.
const PAGES_AT_ONCE: usize = 2048;

/// Which free pages are to go.
#[derive(Clone, Copy)]
pub(super) enum Victims {
    Any,
    /// Those that have stayed free for `trim_after`.
    Rested,
}

/// Pages on their way out, and the offset of the growable block that they were the tail of.
type Leaving = Vec<(Range<usize>, Option<usize>)>;

/// One thread's work on pages. Dropping it gives back its room, which takes the pool's locks, so
/// the thread must not have them then.
pub(super) struct Transit<'a> {
    core: &'a Core,
    /// Its parts of [`Pages::promised`], [`Pages::moving`] and [`Pages::transits`].
    room: usize,
    moving: usize,
    begun: bool,
    _fork: ForkDelay,
}

impl<'a> Transit<'a> {
    /// This waits for a fork that has begun, so the thread must have no lock.
    pub fn new(core: &'a Core) -> Self {
        Self { core, room: 0, moving: 0, begun: false, _fork: ForkDelay::new() }
    }

    /// Notes that the caller has taken addresses, of which `held` bytes are held.
    pub fn begin(&mut self, pages: &mut Pages, held: usize) {
        pages.transits += usize::from(!std::mem::replace(&mut self.begun, true));
        pages.moving += held;
        self.moving += held;
    }

    /// Notes that all pages are with their owners again. The room stays.
    pub fn arrive(&mut self, pages: &mut Pages) {
        pages.transits -= usize::from(std::mem::take(&mut self.begun));
        pages.moving -= std::mem::take(&mut self.moving);
    }

    /// The same, and gives back the room.
    pub fn end(&mut self, pages: &mut Pages) {
        self.arrive(pages);
        pages.promised -= std::mem::take(&mut self.room);
    }

    /// Takes what room there is, up to `bytes` in all, and gives what is still short.
    pub fn take_room(&mut self, pages: &mut Pages, bytes: usize) -> usize {
        if !self.core.paged {
            return 0;
        }
        let more = bytes.saturating_sub(self.room).min(pages.room());
        self.room += more;
        pages.promised += more;
        bytes.saturating_sub(self.room).saturating_add(pages.held.saturating_sub(pages.limit))
    }

    /// Gathers `bytes` of room under the limit, trading free pages for it.
    pub fn gather(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.gather_by(|_| bytes)
    }

    /// The same for an amount that other threads can change meanwhile.
    pub fn gather_by(&mut self, wanted: impl Fn(&Pages) -> usize) -> Result<(), Refusal> {
        let mut all = self.core.lock();
        loop {
            let bytes = wanted(&all.books.pages);
            let short @ 1.. = self.take_room(&mut all.books.pages, bytes) else { return Ok(()) };
            let (leaving, exhausted) = all.evict(Victims::Any, short);
            if leaving.is_empty() && exhausted {
                // All that is held is now touched by a live block, or is moving.
                let pages = &mut all.books.pages;
                let settled = pages.held - (pages.moving - self.moving);
                pages.promised -= std::mem::take(&mut self.room);
                return Err(match settled.saturating_add(bytes).saturating_sub(pages.limit) {
                    0 => Refusal::Busy,
                    short => Refusal::Limit { short },
                });
            }
            all = self.release(all, leaving)?;
        }
    }

    /// Releases about `bytes` of free pages, or all that there are.
    pub fn trim(&mut self, victims: Victims, mut bytes: usize) -> Result<()> {
        let mut all = self.core.lock();
        while bytes > 0 {
            let (leaving, exhausted) = all.evict(victims, bytes);
            bytes = bytes.saturating_sub(leaving.iter().map(|(range, _)| range.len()).sum());
            if leaving.is_empty() && exhausted {
                break;
            }
            all = self.release(all, leaving)?;
        }
        Ok(())
    }

    /// Unlocks, returns the `leaving` pages to the system, and locks again.
    fn release(&mut self, mut all: Locked<'a>, leaving: Leaving) -> Result<Locked<'a>> {
        let bytes = leaving.iter().map(|(range, _)| range.len()).sum();
        let others = !self.begun;
        self.begin(&mut all.books.pages, bytes);
        drop(all);
        if leaving.is_empty() {
            let_others_in();
        }
        let (mut gone, mut result) = (0, Ok(()));
        for (range, _) in &leaving {
            // SAFETY: the pages were free, and nobody can get them now.
            let released = unsafe { self.core.release(range.clone()) };
            gone += usize::from(!matches!(released, Err((_, true))));
            if let Err((error, _)) = released {
                result = Err(error);
                break;
            }
        }

        let mut all = self.core.lock();
        self.moving -= bytes;
        all.books.pages.moving -= bytes;
        if others {
            self.begun = false;
            all.books.pages.transits -= 1;
        }
        for (at, (range, block)) in leaving.into_iter().enumerate() {
            all.settle_leaving(range, block, at < gone);
        }
        all.note_end(0);
        result.map(|()| all)
    }

    /// Releases pages at addresses that stay the caller's. The error is as [`Core::release`]'s.
    ///
    /// # Safety
    /// As [`Core::release`].
    pub unsafe fn release_own(&mut self, pages: Range<usize>) -> Result<(), (Error, bool)> {
        if pages.is_empty() {
            return Ok(());
        }
        self.begin(&mut self.core.books.lock().pages, pages.len());
        // SAFETY: the caller's promise.
        let released = unsafe { self.core.release(pages.clone()) };
        let books = &mut self.core.books.lock().pages;
        if !matches!(released, Err((_, true))) {
            books.held -= pages.len();
            books.released += pages.len();
        }
        self.end(books);
        released
    }

    /// Commits `range`, which the caller has taken and has gathered the room for. If the system
    /// has no memory and `trade` allows, gives it the pool's free pages and asks again.
    pub fn commit(&mut self, range: Range<usize>, trade: bool) -> Result<()> {
        match self.commit_once(range.clone()) {
            Err(error) if trade && self.core.paged && error.kind() == ErrorKind::OutOfMemory => {
                self.core.first.settle(Settle::Wait)?;
                let held = self.core.books.lock().pages.held;
                self.trim(Victims::Any, held)?;
                self.commit_once(range)
            }
            other => other,
        }
    }

    fn commit_once(&mut self, range: Range<usize>) -> Result<()> {
        let (core, len, room) = (self.core, range.len(), self.room.min(range.len()));
        let mut books = core.books.lock();
        self.room -= room;
        books.pages.promised -= room;
        books.pages.held += len;
        self.begin(&mut books.pages, len);
        let end = range.end.min(books.pages.ceiling);
        drop(books);

        let undo = scopeguard::guard(self, |transit| {
            let pages = &mut core.books.lock().pages;
            (pages.held, pages.moving, pages.promised) =
                (pages.held - len, pages.moving - len, pages.promised + room);
            (transit.moving, transit.room) = (transit.moving - len, transit.room + room);
        });
        core.device().commit(if core.paged { range.start } else { 0 }..end)?;
        scopeguard::ScopeGuard::into_inner(undo);
        let pages = &mut core.books.lock().pages;
        pages.committed += len;
        pages.peak = pages.peak.max(pages.held.min(pages.ceiling));
        Ok(())
    }
}

impl Drop for Transit<'_> {
    fn drop(&mut self) {
        if self.begun || self.room > 0 {
            self.end(&mut self.core.books.lock().pages);
        }
    }
}

impl Core {
    /// After `pages` were added to what is held from `start` on: if they complete a huge page that
    /// was first touched as small ones, has the device make it one.
    pub(super) fn consolidate(&self, start: usize, pages: Range<usize>) {
        let first = HUGE_PAGE.round_down(pages.start);
        let huge = first..first + HUGE_PAGE.get();
        if (start..pages.start).contains(&huge.start)
            && huge.end <= pages.end
            && let Some(extension) = self.device().extension()
        {
            extension.consolidate(huge);
        }
    }

    /// Returns pages to the system. An error says too whether they are all still held; if not,
    /// none of them counts as held.
    ///
    /// # Safety
    /// Nothing uses the pages until they are committed again.
    pub(super) unsafe fn release(&self, range: Range<usize>) -> Result<(), (Error, bool)> {
        let range = range.start..range.end.min(self.device().capacity());
        // SAFETY: the caller's promise.
        let released = unsafe { self.device().release(range.clone()) };
        released.map_err(|error| (error, self.device().commit(range).is_ok()))
    }
}

impl Locked<'_> {
    /// Takes up to `bytes` of free pages from their owners, in bounded time. True if there are no
    /// more.
    fn evict(&mut self, victims: Victims, bytes: usize) -> (Leaving, bool) {
        let (page, mut leaving, mut steps) = (self.core.page, Vec::new(), 0);
        let mut left = page.outward(0..bytes.min(PAGES_AT_ONCE.saturating_mul(page.get()))).end;
        for heap in &mut self.heaps {
            let list: ListId = match (victims, heap.resting) {
                (Victims::Rested, None) => continue,
                (Victims::Rested, Some([_, older])) => older,
                (Victims::Any, resting) => {
                    // A page may lie partly in a range that rests, and partly in its neighbour.
                    let mut lists = resting.into_iter().flatten();
                    if !lists.all(|list| heap.index.drain(list, COMMON, TURN)) {
                        return (leaving, false);
                    }
                    COMMON
                }
            };
            loop {
                steps += 1;
                if left == 0 || steps > TURN {
                    return (leaving, false);
                }
                match heap.index.idle(list, page) {
                    Idle::Pages(node, pages) => {
                        // The highest go first, as blocks are placed low.
                        let len = pages.len().min(left);
                        let node = heap.index.take(Spot { node, offset: pages.end - len }, len);
                        leaving.push((heap.index.disown(node), None));
                        left -= len;
                    }
                    Idle::NotYet => {}
                    Idle::None => break,
                }
            }
        }
        let rested = matches!(victims, Victims::Rested);
        while left > 0 && leaving.len() < TURN {
            let Some((block, pages)) = self.books.pages.shed(rested, left) else {
                // What is left of a tail can be had once its present release has ended.
                return (leaving, self.books.pages.tails.is_empty() || rested);
            };
            left -= pages.len();
            leaving.push((pages, Some(block)));
        }
        (leaving, false)
    }

    /// Accounts for pages that are `gone`, or gives them back to their owner.
    fn settle_leaving(&mut self, range: Range<usize>, block: Option<usize>, gone: bool) {
        let pages = &mut self.books.pages;
        if gone {
            pages.held -= range.len();
            pages.released += range.len();
        }
        match block {
            Some(block) => pages.end_shedding(block, (!gone).then_some(range)),
            None if gone => pages.vacant.insert(range),
            None => {
                let node = self.heaps[0].index.adopt(range);
                self.heaps[0].index.free(node, COMMON);
            }
        }
    }
}
