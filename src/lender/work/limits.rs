//! Steering a pool's memory from outside: moving a limit, and asking what it leaves.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use scopeguard::ScopeGuard;

use crate::error::Result;
use crate::lender::need::{Need, Refusal, total};
use crate::lender::shared::Lender;
use crate::lender::state::{Arrival, Budget, Claim, PoolId, State, Urge};
use crate::range_set::RangeSet;
use crate::sync::{Backoff, ForkDelay};

/// A heap places blocks best while it keeps its empty pages, so a look ahead only counts those of
/// this many, the last to be listed. The others give theirs back, and are not visited the next time.
const LEFT_ALONE: usize = 32;

impl Lender {
    /// Moves the limit of `pool`. `high_water` is where its blocks have ended at most. `accepted` is
    /// called before any other thread can move a limit.
    pub fn set_limit(
        &self,
        pool: PoolId,
        limit: usize,
        high_water: usize,
        accepted: impl FnOnce(),
    ) -> Result<(), Refusal> {
        let (_turn, mut backoff) = (self.take_turn(), Backoff::default());
        let (old, new) = (self.with(|it| it.budget.of(pool).limit), self.paging.budget_for(limit));
        // Pages that are on their way were booked under the old limit and the old ceiling.
        let moves_ceiling = pool == PoolId::ROOT && self.paging.ceiling(limit) != self.ceiling();
        let has_work = |state: &mut State| state.pending_loans > 0 || state.pending_warms > 0;
        while (new < old || moves_ceiling) && self.with(has_work) {
            backoff.pause();
        }
        let fits = |state: &mut State| {
            let fits = state.budget.of(pool).claimed <= new;
            if fits {
                state.budget.of_mut(pool).limit = new;
            }
            fits
        };
        while !self.with(fits) {
            // Another thread may have collected them just before.
            if !self.collect_empty_pages(Urge::Need)? && !self.with(fits) {
                return Err(Refusal::limit_of(pool));
            }
        }
        let undo = scopeguard::guard((), |()| self.with(|it| it.budget.of_mut(pool).limit = old));
        let need = Need::new(pool, Arrival::RUNNING, usize::MAX);
        if moves_ceiling {
            self.move_ceiling(self.paging.ceiling(limit), high_water, &need)?;
        }
        self.shrink_to_limit(&need)?;
        ScopeGuard::into_inner(undo);

        accepted();
        self.with(|state| {
            state.unreserve(pool, new);
            state.review_exceeded();
            if new > old {
                state.note_release();
            }
            // Some may fit now, and others never.
            state.waiters.wake_all();
        });
        Ok(())
    }

    /// Asks pages back and releases them, until the pool's limit holds.
    fn shrink_to_limit(&self, need: &Need<'_>) -> Result<()> {
        let excess = || self.with(|state| state.budget.excess(need.pool, 0));
        if excess().is_some() {
            self.collect_empty_pages(Urge::Need)?;
        }
        while let Some((pool, bytes)) = excess()
            && self.evict_oldest(pool, bytes, need)
        {}
        let mut backoff = Backoff::default();
        loop {
            self.release_down_to(self.with(|state| state.limit()))?;
            // A trim on another thread may have the rest.
            if self.with(|state| state.held <= state.limit() || state.space.busy.total() == 0) {
                return Ok(());
            }
            backoff.pause();
        }
    }

    fn move_ceiling(&self, to: usize, high_water: usize, need: &Need<'_>) -> Result<(), Refusal> {
        let committed = self.committed_prefix(to);
        let moved = |state: &mut State| {
            let is_moved = state.move_ceiling(to, high_water);
            if is_moved {
                state.adopt_committed(committed.clone());
                self.ceiling.store(to, Relaxed);
            }
            is_moved
        };
        while !self.with(moved) {
            if !self.collect_empty_pages(Urge::Need)? && !self.evict_for_addresses(need) {
                return if self.with(moved) { Ok(()) } else { Err(Refusal::Addresses) };
            }
        }
        Ok(())
    }

    /// Shows `look` the budget and the vacant addresses as a request would find them once it had
    /// asked for every empty page. It may try claims, and leaves the budget as it was.
    pub fn look_ahead<R>(&self, look: impl FnOnce(&mut Budget, &RangeSet) -> R) -> R {
        let _no_fork = ForkDelay::new();
        let (mut look, mut left_alone) = (Some(look), LEFT_ALONE);
        loop {
            let listed: Vec<_> = self.with(|state| state.borrowers.listed().collect());
            let (latest, earlier) = listed.split_at(listed.len().min(left_alone));
            for (_, _, borrower) in earlier {
                // If the driver fails, the answer is only too low.
                let _ = borrower.give_back(Urge::Look);
            }
            let returns = self.with(|state| state.returns);
            let mut empty: Vec<_> = listed.iter().map(|it| (it.1, it.2.empty_pages())).collect();
            empty.retain(|(_, pages)| !pages.is_empty());
            let answer = self.with(|state| {
                // Pages that have come back meanwhile must not count twice.
                if state.returns != returns {
                    if !latest.is_empty() {
                        return None;
                    }
                    empty.clear();
                }
                Some(state.without(&empty, look.take()?))
            });
            match answer {
                Some(answer) => return answer,
                None => left_alone = 0,
            }
        }
    }

    /// The longest block that `pool` could serve now.
    pub fn available(&self, pool: PoolId, arrival: Arrival) -> usize {
        self.look_ahead(|budget, vacant| {
            let room = self.page().round_down(budget.room_to_claim(pool, arrival));
            // The ceiling may cut the longest run short.
            let runs = vacant.at_least(0).rev().take(2);
            runs.map(|run| self.paging.usable_len(run, self.ceiling())).max().unwrap_or(0).min(room)
        })
    }

    /// Commits the vacant pages that `range` touches, and leaves them free. False if the limit has
    /// no room for them.
    pub fn warm(&self, pool: PoolId, range: Range<usize>) -> Result<bool> {
        let _no_fork = ForkDelay::new();
        self.settle_left_behind(true)?;
        let turn = self.take_turn();
        let cold = self.with(|state| {
            let space = &state.space;
            let vacant = space.vacant.present(self.page().outward(range.clone()));
            let cold = vacant.flat_map(|pages| space.free.missing(&pages));
            let mut taken = space.busy.clone();
            taken.extend(state.left_behind.pages_of(|_| true));
            let cold: Vec<_> = cold.flat_map(|pages| taken.missing(&pages)).collect();
            let room = state.room_to_commit().min(state.budget.of(pool).limit);
            if range.end > space.ceiling || total(&cold) > room {
                return None;
            }
            state.space.make_busy(&cold);
            state.held += total(&cold);
            state.pending_warms += 1;
            Some(cold)
        });
        drop(turn);
        let Some(cold) = cold else { return Ok(false) };
        let mut cold = scopeguard::guard(cold, |left| {
            self.with(|state| {
                state.pending_warms -= 1;
                state.held -= total(&left);
                state.held_peak = state.held_peak.max(state.held);
                left.into_iter().for_each(|pages| state.space.busy.remove(pages));
            });
        });
        while let Some(pages) = cold.last().cloned() {
            self.commit(pages.clone())?;
            self.with(|state| state.space.make_free(pages));
            cold.pop();
        }
        Ok(true)
    }
}

impl State {
    /// Shows `look` the budget and the vacant addresses as if these pools had given back these pages.
    fn without<R>(
        &mut self,
        empty: &[(PoolId, Vec<Range<usize>>)],
        look: impl FnOnce(&mut Budget, &RangeSet) -> R,
    ) -> R {
        let pages = || empty.iter().flat_map(|(_, pages)| pages.iter().cloned());
        let claim = |(pool, pages): &(_, Vec<_>)| Claim::used(*pool, -(total(pages) as isize));
        for entry in empty {
            self.budget.apply(claim(entry));
        }
        self.space.vacant.extend(pages());
        let result = look(&mut self.budget, &self.space.vacant);
        for pages in pages() {
            self.space.vacant.remove(pages);
        }
        for entry in empty {
            self.budget.apply(claim(entry).undone());
        }
        result
    }

    /// False if a borrower has addresses beyond the new `ceiling`.
    fn move_ceiling(&mut self, ceiling: usize, high_water: usize) -> bool {
        let (page, space) = (self.space.page(), &mut self.space);
        let [old, new] = [space.ceiling, ceiling].map(|end| page.outward(0..end).end);
        // A block in the last unit may end on either side of the new ceiling.
        let is_cut = high_water.min(space.ceiling) > ceiling;
        let from = if is_cut { page.round_down(ceiling) } else { new };
        if from < old && space.vacant.count(from..old) < old - from {
            return false;
        }
        if new < old {
            self.held -= space.free.count(new..old);
            // The pages stay among the unfinished ones, in case the ceiling rises again.
            space.vacant.remove(new..old);
            space.unfree(&(new..old));
        }
        space.vacant.insert(old..new);
        space.ceiling = ceiling;
        true
    }
}
