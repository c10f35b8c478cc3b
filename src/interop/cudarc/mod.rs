//! Blocks and tensors in cudarc's calls, graphs, and asynchronous copies between host and GPU.

#[cfg(target_os = "linux")]
pub mod cuda_allocator;

mod argument;
mod graph;
mod operand;
mod staging;

pub use graph::{ArenaGraph, Graph};
pub use operand::{CudaOperand, CudaOperandMut};
pub use staging::{PinnedBuffer, Staging};
