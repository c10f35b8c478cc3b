//! Blocks and tensors in cudarc's calls, and asynchronous copies between host and GPU.

mod argument;
mod operand;
mod staging;

pub use operand::{CudaOperand, CudaOperandMut};
pub use staging::{PinnedBuffer, Staging};
