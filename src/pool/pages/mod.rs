//! The one owner of a pool's pages: how many are held, the limit, and the addresses that have none.
//!
//! This is arithmetic only. `transit.rs` makes the calls to the device.

#![forbid(unsafe_code)]

mod budget;
mod vacant;

pub(super) use budget::{Pages, Tail};
pub(super) use vacant::Vacant;
