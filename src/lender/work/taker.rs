//! A borrower's side of one request.

#![forbid(unsafe_code)]

use crate::lender::need::{Loan, Need, Refusal, Terms};
use crate::lender::shared::Lender;

/// A borrower that wants pages, or room.
pub(crate) trait Taker {
    /// The bytes that the request would make live. If a limit has no room even for those, it is
    /// refused before any page is asked back. 0 leaves that check out.
    fn live_bytes(&mut self) -> usize {
        0
    }

    /// Step 1: serves the request from what the borrower has already.
    fn take_own(&mut self) -> bool {
        false
    }

    /// Locks the borrower, and has it choose from the lender's [offer](Lender::offer).
    fn book(&mut self, need: &Need<'_>, terms: Terms) -> Result<Loan, Refusal>;

    /// The pages of a pending loan are ready.
    fn finish(&mut self) {}

    /// They could not be had. A borrower that has booked them in its own state takes them out, and
    /// cancels the loan in the same step.
    fn cancel(&mut self, lender: &Lender, need: &Need<'_>, loan: &Loan) {
        lender.with(|state| state.cancel(need.pool, loan));
    }

    /// Step 6: serves the request from what another borrower of the same pool has.
    fn take_elsewhere(&mut self) -> bool {
        false
    }
}

/// A borrower that has no state of its own to change after the booking.
impl<F: FnMut(&Need<'_>, Terms) -> Result<Loan, Refusal>> Taker for F {
    fn book(&mut self, need: &Need<'_>, terms: Terms) -> Result<Loan, Refusal> {
        self(need, terms)
    }
}
