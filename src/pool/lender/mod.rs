//! Lending whole pages against a budget, and asking for them back.
//!
//! A pool and all its descendants share one [`Lender`], which owns the device. Its [`Books`] are
//! plain data under one short lock. Whoever has to call the device for pages, or ask borrowers for
//! them, first waits for a [`Turn`], and turns come in order.

// In order: each uses only those before it.
mod budget;
mod space;
mod unfinished;

mod borrower;

mod books;

mod shared;

mod turn;

mod reclaim;

mod lend;
mod limits;

pub(crate) use books::{Offer, Refusal};
pub(crate) use borrower::{Borrower, Ticket, Urge};
pub(crate) use budget::PoolId;
pub(crate) use lend::Taker;
pub(crate) use reclaim::Ask;
pub(crate) use shared::Lender;
pub(crate) use space::{Need, Site};
pub(crate) use turn::Turn;
pub(crate) use unfinished::User;
