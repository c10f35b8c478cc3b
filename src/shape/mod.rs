//! Element types, shapes, and the descriptor that kernels read. Values only: no memory.

#![forbid(unsafe_code)]

mod descriptor;
mod dtype;
mod layout;
mod views;
mod walk;

pub use dtype::DType;
pub use layout::{Order, Shape};
pub(crate) use walk::{Axis, Walk};
