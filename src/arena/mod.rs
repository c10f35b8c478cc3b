//! Bump allocation: the per-request hot path.

mod bump;
mod grow;
mod limit;
mod scope;
mod tensors;

pub use bump::Arena;
pub use scope::Scope;
