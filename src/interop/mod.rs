//! Thin bridges to other libraries, one feature each.

#[cfg(feature = "cuda")]
mod cudarc;

#[cfg(feature = "cuda")]
pub use self::cudarc::{CudaOperand, CudaOperandMut, PinnedBuffer, Staging};
#[cfg(feature = "onnxruntime")]
mod issued;
#[cfg(feature = "onnxruntime")]
pub mod onnxruntime;
