//! What the lender does between its turns at the lock: calling the device, and asking borrowers.

mod addresses;
mod ask_back;
#[cfg(any(test, feature = "invariants"))]
mod check;
mod fulfil;
mod limits;
mod moving;
mod release;
mod steps;
mod streams;
mod taker;

pub(crate) use taker::Taker;
