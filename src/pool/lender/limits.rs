//! Steering a pool's memory from outside: trims, limits, reservations, and what they leave.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::books::{Books, Refusal, total};
use super::borrower::{Urge, Visit};
use super::budget::PoolId;
use super::reclaim::Ask;
use super::shared::Lender;
use super::turn::Turn;
use crate::error::Result;
use crate::range_set::RangeSet;

impl Lender {
    /// Keeps `bytes` of `parent`'s room for `child`, asking pages back if that would do.
    pub fn reserve(&self, parent: PoolId, child: PoolId, bytes: usize) -> Result<(), Refusal> {
        let reserve = |books: &mut Books| {
            books.check_room(parent, bytes).map(|()| books.budget.set_reserved(child, bytes))
        };
        let mut books = self.books.lock();
        if !books.making_room && reserve(&mut books).is_ok() {
            return Ok(());
        }
        drop(books);
        let (turn, ask) = (self.turn()?, Ask::new(parent, bytes));
        if turn.room_after_reclaim(ask) < bytes {
            return reserve(&mut self.books.lock());
        }
        turn.reclaim(ask, reserve)
    }

    /// Lowers a pool's reservation to at most `bytes`.
    pub fn unreserve(&self, pool: PoolId, bytes: usize) {
        let mut books = self.books.lock();
        if books.budget.line(pool).reserved > bytes {
            books.budget.set_reserved(pool, bytes);
            books.loosenings += 1;
        }
    }
}

impl Turn<'_> {
    fn borrowers_within(&self, pool: PoolId) -> Vec<Visit> {
        let books = self.books.lock();
        let is_within = |(own, _): &Visit| books.budget.lineage(*own).any(|it| it == pool);
        let (within, others): (_, Vec<_>) = books.borrowers.all().into_iter().partition(is_within);
        drop((books, others));
        within
    }

    /// Releases free pages until `pool` holds at most `keep` bytes, or has none left.
    pub fn trim(&self, pool: PoolId, keep: usize) -> Result<()> {
        let ([held, _], [all, _]) = (self.held(pool), self.held(PoolId::ROOT));
        for (_, borrower) in self.borrowers_within(pool) {
            borrower.give_back(Urge::Trim)?;
        }
        self.settle(|_| true, true)?;
        let keep = self.page.outward(0..keep.min(held)).end;
        let most = match pool {
            PoolId::ROOT => keep,
            _ => all.saturating_sub(held.saturating_sub(keep.max(self.held(pool)[0]))),
        };
        self.release_down_to(most)
    }

    /// One tick of `trim_after`: releases the pages that were free at the last two as well, and
    /// have not been lent in between.
    pub fn tick(&self) -> Result<()> {
        for (_, borrower) in self.borrowers_within(PoolId::ROOT) {
            borrower.give_back(Urge::Watch)?;
        }
        let mut books = self.books.lock();
        let leaving: Vec<_> = books.space.idle[1].iter().collect();
        leaving.iter().for_each(|pages| books.space.unfree(pages));
        let space = &mut books.space;
        space.idle[1] = std::mem::replace(&mut space.idle[0], space.free.clone());
        drop(books);
        self.release(leaving)
    }

    /// Moves the limit of `pool`. `high_water` is where its blocks have ended at most.
    pub fn set_limit(&self, pool: PoolId, limit: usize, high_water: usize) -> Result<(), Refusal> {
        let is_ceiling = pool == PoolId::ROOT && !self.paged;
        let new = self.budget_for(limit);
        let ceiling = limit.min(self.device().capacity());
        let committed = self.committed_prefix(ceiling);
        let mut fits = |books: &mut Books| {
            if books.budget.line(pool).claimed > new {
                return Err(Refusal::Limit { pool, wanted: 0 });
            }
            if is_ceiling {
                move_ceiling(books, ceiling, high_water)?;
                books.adopt_committed(committed.clone());
                self.ceiling.store(ceiling, Relaxed);
            }
            Ok(())
        };

        let mut books = self.books.lock();
        let old = books.budget.line(pool).limit;
        books.budget.set_limit(pool, new);
        let undo = scopeguard::guard((), |()| self.books.lock().budget.set_limit(pool, old));
        let at_once = fits(&mut books);
        drop(books);
        at_once.or_else(|_| self.reclaim(Ask::new(pool, usize::MAX), &mut fits))?;
        let most = self.books.lock().limit();
        self.release_down_to(most)?;
        scopeguard::ScopeGuard::into_inner(undo);
        self.books.lock().loosenings += u64::from(new > old);
        self.unreserve(pool, new);
        Ok(())
    }

    /// The longest block that `pool` could serve now.
    pub fn available(&self, pool: PoolId) -> usize {
        let room = self.page.round_down(self.room_after_reclaim(Ask::new(pool, 0)));
        let ceiling = self.ceiling();
        let usable = |run: Range<usize>| {
            let pages = self.page.inward(run);
            let run = pages.start..pages.end.min(ceiling);
            if self.paged { self.page.inward(run).len() } else { run.len() }
        };
        if usable(self.books.lock().space.vacant.longest()) >= room {
            return room;
        }
        // The ceiling may cut the longest run short.
        let addresses = self.unused_addresses();
        addresses.at_least(0).rev().take(2).map(usable).max().unwrap_or(0).min(room)
    }

    /// The addresses that are vacant, or would be if heaps gave back their free ranges.
    pub fn unused_addresses(&self) -> RangeSet {
        let mut addresses = self.books.lock().space.vacant.clone();
        let borrowers = self.borrowers_within(PoolId::ROOT);
        let free = borrowers.iter().flat_map(|(_, borrower)| borrower.free_ranges());
        addresses.extend(free.map(|range| self.page.inward(range)));
        addresses
    }

    /// Commits the vacant pages that `range` touches, and leaves them free. False if the limit has
    /// no room for them.
    pub fn warm(&self, pool: PoolId, range: Range<usize>) -> Result<bool> {
        let books = self.books.lock();
        let vacant = books.space.vacant.present(self.page.outward(range.clone()));
        let cold: Vec<_> = vacant.flat_map(|pages| books.space.free.missing(&pages)).collect();
        let room = books.room_to_commit().min(books.budget.line(pool).limit);
        drop(books);
        if range.end > self.ceiling() || total(&cold) > room {
            return Ok(false);
        }
        for pages in cold {
            self.commit(pages.clone())?;
            self.books.lock().space.free.insert(pages);
        }
        Ok(true)
    }

    /// Panics unless every invariant holds. No other thread may be making a request.
    pub fn check(&self) {
        let borrowers = self.borrowers_within(PoolId::ROOT);
        let owned: usize = borrowers.iter().map(|(_, borrower)| borrower.check()).sum();
        let books = self.books.lock();
        let (space, lent) = (&books.space, books.budget.line(PoolId::ROOT).lent);
        books.budget.check();
        assert_eq!(books.held, lent + space.free.total(), "every held page is lent or free");
        assert!(books.is_within_limits() || self.is_exceeded.load(Relaxed));
        let all = self.page.outward(0..space.ceiling).len();
        assert_eq!(
            owned + space.set_aside + space.vacant.total(),
            all,
            "each address has an owner"
        );
        let is_free = |pages: Range<usize>| space.free.count(pages.clone()) == pages.len();
        assert!(space.idle.iter().flat_map(RangeSet::iter).all(is_free));
        let in_reach = |pages: Range<usize>| pages.start.min(all)..pages.end.min(all);
        assert!(books.unfinished.pages_of(|_| true).map(in_reach).all(is_free));
    }
}

/// Where pages cannot be returned, the root's limit is an offset that no block may pass.
fn move_ceiling(books: &mut Books, ceiling: usize, high_water: usize) -> Result<(), Refusal> {
    let space = &mut books.space;
    let [old, new] = [space.ceiling, ceiling].map(|end| space.page.outward(0..end).end);
    // A block in the last unit may end on either side of the new ceiling.
    let is_cut = high_water.min(space.ceiling) > ceiling;
    let from = if is_cut { space.page.round_down(ceiling) } else { new };
    if from < old && space.vacant.count(from..old) < old - from {
        return Err(Refusal::Addresses);
    }
    if new < old {
        books.held -= space.free.count(new..old);
        // The pages stay among the unfinished ones, in case the ceiling rises again.
        space.vacant.remove(new..old);
        space.unfree(&(new..old));
    }
    space.vacant.insert(old..new);
    space.ceiling = ceiling;
    Ok(())
}
