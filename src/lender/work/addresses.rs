//! Setting addresses aside, for a borrower that is lent the pages within them later.

#![forbid(unsafe_code)]

use std::ops::Range;

use crate::error::Result;
use crate::lender::shared::Lender;
use crate::lender::state::{State, Urge};

impl Lender {
    /// Sets aside the far end of the longest vacant range, so that heaps can go on growing in one
    /// piece. `len` is told that range's length, and gives how much of it to take.
    pub fn set_aside_at_end(
        &self,
        wish: usize,
        len: impl FnOnce(usize) -> Result<usize>,
    ) -> Result<Range<usize>> {
        let longest = |state: &State| {
            let longest = state.space.vacant.longest();
            self.page().inward(longest.start..longest.end.min(state.space.ceiling))
        };
        // Heaps' empty pages may be all that is in the way.
        if self.with(|state| longest(state).len()) < wish {
            self.collect_empty_pages(Urge::Need)?;
        }
        self.with(|state| {
            let usable = longest(state);
            let addresses = usable.end - len(usable.len())?..usable.end;
            Ok(state.set_aside(addresses))
        })
    }
}
