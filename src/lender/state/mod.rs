//! What the lender keeps under its lock. Nothing here calls the device or a borrower.

#![forbid(unsafe_code)]

mod all;
mod borrowers;
mod budget;
mod offer;
mod sleep;
mod space;
mod unfinished;
mod waiters;

pub(crate) use all::State;
pub(crate) use borrowers::{Borrower, Shedding, Ticket, Urge};
pub(crate) use budget::{Arrival, Budget, Claim, PoolId};
pub(crate) use offer::Offer;
pub(crate) use sleep::{Contents, Token};
pub(crate) use space::Site;
pub(super) use space::Space;
pub(super) use unfinished::Unfinished;
pub(crate) use unfinished::User;
