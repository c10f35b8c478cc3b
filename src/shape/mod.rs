//! Element types, shapes, and the descriptor that kernels read. Values only: no memory.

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
