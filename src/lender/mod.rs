//! Lending whole pages against a budget, and asking for them back.
//!
//! A pool and all its descendants share one [`Lender`], which owns the device. It knows no kind of
//! borrower: only the traits [`Taker`], for one that wants pages, and [`Borrower`], for one that has
//! some. "The lender" in `docs/architecture.md` has the design.
//!
//! ```text
//! work/    steps 2 to 5 of a request, trims, limits     calls the device and borrowers, with no lock
//!   │
//! shared   the `Lender`: one lock around the state
//!   │
//! state/   the budget, the addresses, who has what      plain data; calls nothing
//! ```

mod fence;
mod grid;
mod need;
mod paging;
mod shared;
mod state;
mod watch;
mod work;

pub(crate) use fence::Fence;
pub(crate) use grid::Grid;
pub(crate) use need::{Loan, Need, Priority, Refusal, Terms};
pub(crate) use shared::Lender;
pub(crate) use state::{
    Arrival, Borrower, Claim, Contents, Offer, PoolId, Shedding, Site, State, Ticket, Token, Urge,
    User,
};
pub use watch::Change;
pub(crate) use watch::Watcher;
pub(crate) use work::{Taker, Transit, memory_of};
