//! A heap: held memory under one lock, from which blocks are taken and to which they return.
//!
//! Nothing here knows of the limit or asks the device for pages.

mod counts;
mod fences;
mod free;
mod lanes;
mod ledger;
mod state;
mod unmerged;

pub(super) use fences::Settle;
pub(super) use lanes::Extra;
pub(super) use ledger::EntryId;
pub(crate) use ledger::Recording;
pub(super) use state::{Freed, Heap, PoolDevice, State};
