//! A thread's turn at the device: committing pages, releasing them, and asking how far streams are.
//! No lock is taken during those calls, so requests that find memory go on meanwhile.

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::shared::Lender;
use super::unfinished::User;
use crate::error::{ErrorKind, Result, error};
use crate::pool::fence::Fence;
use crate::pool::watch::Change;
use crate::sync::{self, ForkDelay, Place, emit};

/// How long a thread that has one pool's turn waits for another's. Two that each want the other's
/// would otherwise wait for ever.
const NESTED_WAIT: Duration = Duration::from_secs(1);

sync::thread_local!(static TURNS: Cell<usize> = Cell::new(0));

pub(crate) struct Turn<'a> {
    lender: &'a Lender,
    /// `None` if this turn lies within another of the same thread.
    place: Option<Place<'a>>,
    _fork: ForkDelay,
}

impl Lender {
    /// Waits for the threads that came before. The caller has no lock.
    pub fn turn(&self) -> Result<Turn<'_>> {
        self.turn_until(None)
    }

    /// The same. A thread that others may be waiting for, such as one that spills, has a `deadline`.
    pub fn turn_until(&self, deadline: Option<Instant>) -> Result<Turn<'_>> {
        let nested = || Turn::is_taken().then(|| Instant::now() + NESTED_WAIT);
        self.turn_by(deadline.or_else(nested)).ok_or_else(|| {
            let id = self.device().id();
            error!(OutOfMemory, "{id}: the pool cannot find pages while it is moving others")
        })
    }

    pub fn turn_by(&self, deadline: Option<Instant>) -> Option<Turn<'_>> {
        let _fork = ForkDelay::new();
        // A borrower that is being asked for pages may need some: a KV cache, for its lower tier.
        let is_asked = Turn::is_taken() && self.queue.is_first() && self.books.lock().making_room;
        let place = if is_asked { None } else { Some(self.queue.join(deadline)?) };
        TURNS.with(|turns| turns.set(turns.get() + 1));
        Some(Turn { lender: self, place, _fork })
    }
}

impl Deref for Turn<'_> {
    type Target = Lender;

    fn deref(&self) -> &Lender {
        self.lender
    }
}

impl Turn<'_> {
    /// Whether this thread has the turn of any pool.
    pub fn is_taken() -> bool {
        TURNS.with(Cell::get) > 0
    }

    /// Whether this turn serves a borrower that an outer one is asking for pages.
    pub(super) fn is_within_reclaim(&self) -> bool {
        self.place.is_none()
    }

    /// Backs pages that are not held. The caller has made sure that the limit has room.
    pub(super) fn commit(&self, pages: Range<usize>) -> Result<()> {
        self.books.lock().held += pages.len();
        let undo = scopeguard::guard((), |()| self.books.lock().held -= pages.len());
        // A device without pages holds a prefix.
        let start = if self.paged { pages.start } else { 0 };
        self.device().commit(start..pages.end.min(self.ceiling()))?;
        scopeguard::ScopeGuard::into_inner(undo);
        self.watch.tell(Change::Committed, pages.clone());
        let mut books = self.books.lock();
        books.held_peak = books.held_peak.max(books.held);
        books.moved.0 += pages.len();
        Ok(())
    }

    /// Releases free pages until at most `most` bytes are held, or none is free.
    pub(super) fn release_down_to(&self, most: usize) -> Result<()> {
        let mut books = self.books.lock();
        let leaving = books.space.choose_to_release(books.held.saturating_sub(most));
        leaving.iter().for_each(|pages| books.space.unfree(pages));
        drop(books);
        self.release(leaving)
    }

    /// Returns to the system pages that the caller has taken out of the free ones. After an error,
    /// those that are still held are free again.
    pub(super) fn release(&self, leaving: Vec<Range<usize>>) -> Result<()> {
        let mut left = scopeguard::guard(leaving, |left| self.books.lock().space.free.extend(left));
        while self.paged
            && let Some(pages) = left.last().cloned()
        {
            let range = pages.start..pages.end.min(self.device().capacity());
            // SAFETY: the pages are not lent, and cannot be until this turn has ended.
            let released = unsafe { self.device().release(range.clone()) };
            // Some may have gone before an error. They count as held only if all can be had back.
            if released.is_ok() || self.device().commit(range).is_err() {
                left.pop();
                self.watch.tell(Change::Released, pages.clone());
                let mut books = self.books.lock();
                books.unfinished.remove(&pages);
                books.held -= pages.len();
                books.moved.1 += pages.len();
            }
            released?;
        }
        Ok(())
    }

    /// Lets every stream have the free pages that the `wanted` users have finished with. With
    /// `wait`, the host waits for them to finish.
    pub(super) fn settle(&self, wanted: impl Fn(&User) -> bool, wait: bool) -> Result<()> {
        let count = self.books.lock().unfinished.batches.len();
        for at in (0..count).rev() {
            let mut books = self.books.lock();
            let batch = &mut books.unfinished.batches[at];
            if !wanted(&batch.user) {
                continue;
            }
            batch.sealed = true;
            let (user, event, is_empty) =
                (batch.user.clone(), batch.event.take(), batch.pages.total() == 0);
            drop(books);
            let passed = match user {
                _ if is_empty => true,
                User::Stream(stream) => {
                    let mut fence = Fence { event, ..Fence::later(stream) };
                    let passed = fence.has_passed(wait)?;
                    self.books.lock().unfinished.batches[at].event = fence.event;
                    passed
                }
                User::AnyStream => match self.device().synchronize() {
                    Err(error) if error.kind() == ErrorKind::Capturing => false,
                    other => other.map(|()| true)?,
                },
            };
            // Dropping a stream or an event calls the driver, so that is left until after the lock.
            let _finished = passed.then(|| self.books.lock().unfinished.batches.remove(at));
        }
        Ok(())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        TURNS.with(|turns| turns.set(turns.get() - 1));
        let mut books = self.books.lock();
        books.making_room = self.is_within_reclaim();
        if self.is_exceeded.load(Relaxed) && books.is_within_limits() {
            self.is_exceeded.store(false, Relaxed);
            self.detours.fetch_sub(1, Relaxed);
        }
        let (added, returned) = std::mem::take(&mut books.moved);
        let held = books.held.min(books.space.ceiling);
        drop(books);
        if added + returned > 0 {
            let device = self.device().id();
            emit(move || {
                if returned > 0 {
                    tracing::debug!(%device, returned, held, "pool trimmed");
                }
                if added > 0 {
                    tracing::debug!(%device, added, held, "pool grew");
                }
            });
        }
    }
}
