//! Element types, shapes, and the descriptor that kernels read. Values only: no memory.
//!
//! A [`Shape`] (`layout`) is stored as the `words` of its descriptor, so giving it to a kernel
//! converts nothing. `descriptor` parses such words, `strided` and `views` make shapes that are not
//! contiguous, and `walk` turns two shapes into the loops of a copy.

#![forbid(unsafe_code)]

mod descriptor;
mod dtype;
mod layout;
mod order;
mod strided;
mod views;
mod walk;
mod words;

pub use dtype::DType;
pub use layout::Shape;
pub use order::Order;
pub(crate) use walk::{Axis, Walk};
