//! What the lender does between its turns at the lock: calling the device, and asking borrowers.

mod addresses;
mod ask_back;
#[cfg(any(test, feature = "invariants"))]
mod check;
mod fulfil;
mod limits;
mod memory;
mod moving;
mod release;
mod steps;
mod streams;
mod taker;
mod transit;

pub(super) use memory::Memory;
pub(crate) use memory::memory_of;
pub(crate) use taker::Taker;
pub(crate) use transit::Transit;
