//! Moving free pages to where a loan needs them.

use std::ops::Range;

use crate::error::Result;
use crate::lender::need::{Loan, Need, total};
use crate::lender::shared::Lender;
use crate::lender::watch::Change;
use crate::range_set::RangeSet;
use crate::sync::{ForkDelay, defer};

impl Lender {
    /// Has the device move the traded pages to the cold ones. Those that it does not move stay in the
    /// loan, to be released and committed.
    pub(super) fn move_traded(&self, need: &Need<'_>, loan: &mut Loan) -> Result<()> {
        if loan.traded.is_empty() {
            return Ok(());
        }
        let mut movable: RangeSet = loan.traded.iter().cloned().collect();
        let (from, users) = self.with(|state| {
            for pages in state.unfinished.pages_of(|user| user.holds_pages_in_place(need)) {
                movable.remove(pages);
            }
            let from = first_bytes(movable.iter(), total(&loan.cold) - loan.room);
            let users: Vec<_> = state.unfinished.users(&from).cloned().collect();
            (from, users)
        });
        if from.is_empty() {
            return Ok(());
        }
        let to = first_bytes(loan.cold.iter().cloned(), total(&from));
        // The capacity may cut the last page short, and only whole ones move.
        if from.iter().chain(&to).any(|pages| pages.end > self.device().capacity()) {
            return Ok(());
        }
        self.order_after_all(need, &users, &from)?;
        // SAFETY: `from` is busy and `to` is booked, so both are this thread's. The loan's stream now
        // follows the work on `from`, and `left_behind` keeps its addresses until that has finished.
        match unsafe { self.device().move_pages(&from, &to) } {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(error) => {
                self.forget_lost_pages(&from, loan);
                return Err(error);
            }
        }
        for pages in &from {
            self.watch.tell(Change::Released, pages.clone());
        }
        for pages in &to {
            self.watch.tell(Change::Committed, pages.clone());
        }
        loan.traded = without(&loan.traded, &from);
        loan.cold = without(&loan.cold, &to);
        self.with(|state| state.note_move(&from, &to));

        // An event that is recorded now passes sooner than one that waits to be needed.
        let _ = self.settle_left_behind(false);
        let (device, moved) = (self.device().id(), total(&from));
        defer(move || tracing::debug!(%device, moved, "pool moved pages"));
        Ok(())
    }

    /// Releases the free pages if the device moves none, since that cannot be done during a capture.
    pub fn release_unmovable(&self) -> Result<()> {
        let _no_fork = ForkDelay::new();
        // SAFETY: no page is named.
        if unsafe { self.device().move_pages(&[], &[])? } {
            Ok(())
        } else {
            self.release_down_to(0)
        }
    }

    /// After a failed move, the traded pages `from` count as held only if they can be had back.
    fn forget_lost_pages(&self, from: &[Range<usize>], loan: &mut Loan) {
        for pages in from {
            if self.device().commit(pages.clone()).is_err() {
                loan.traded = without(&loan.traded, std::slice::from_ref(pages));
                self.note_gone(pages.clone(), 0);
            }
        }
    }
}

fn first_bytes(runs: impl Iterator<Item = Range<usize>>, mut bytes: usize) -> Vec<Range<usize>> {
    let mut first = Vec::new();
    for run in runs {
        let len = run.len().min(bytes);
        if len > 0 {
            first.push(run.start..run.start + len);
        }
        bytes -= len;
    }
    first
}

fn without(all: &[Range<usize>], parts: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut left: RangeSet = all.iter().cloned().collect();
    for part in parts {
        left.remove(part.clone());
    }
    left.iter().collect()
}
