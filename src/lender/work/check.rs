//! The lender's invariants, for the model tests.

#![forbid(unsafe_code)]

use std::ops::Range;

use crate::lender::shared::Lender;
use crate::lender::state::PoolId;
use crate::range_set::RangeSet;

impl Lender {
    /// Panics unless every invariant holds. No other thread of the user's may be using the family.
    pub fn check(&self) {
        let _no_tick = self.checks.join();
        let borrowers = self.with(|state| state.borrowers.within(PoolId::ROOT, &state.budget));
        let owned: usize = borrowers.iter().map(|borrower| borrower.check()).sum();
        self.with(|state| {
            let (space, root) = (&state.space, state.budget.of(PoolId::ROOT));
            state.budget.check();
            assert_eq!((state.pending_loans, space.busy.total()), (0, 0));
            assert_eq!(state.held, root.lent + space.free.total(), "held pages are lent or free");
            assert!(state.held <= state.limit() || self.is_exceeded());
            state.sleep.check(root);
            let all = self.page().outward(0..space.ceiling).len();
            let known = owned + space.set_aside + space.vacant.total();
            assert_eq!(known, all, "each address has an owner");
            let is_free = |pages: Range<usize>| space.free.count(pages.clone()) == pages.len();
            assert!(space.idle.iter().flat_map(RangeSet::iter).all(is_free));
            let in_reach = |pages: Range<usize>| pages.start.min(all)..pages.end.min(all);
            assert!(state.unfinished.pages_of(|_| true).map(in_reach).all(is_free));
        });
    }
}
