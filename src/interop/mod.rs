//! Thin bridges to other libraries, one feature each.

#[cfg(feature = "capi")]
mod capi;
#[cfg(feature = "cuda")]
mod cudarc;
#[cfg(any(feature = "capi", feature = "onnxruntime"))]
mod issued;
#[cfg(feature = "onnxruntime")]
pub mod onnxruntime;
#[cfg(feature = "opencl")]
mod opencl;

#[cfg(feature = "cuda")]
pub use self::cudarc::{CudaOperand, CudaOperandMut, PinnedBuffer, Staging};
#[cfg(feature = "opencl")]
pub use self::opencl::SubBuffer;
