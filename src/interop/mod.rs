//! Thin bridges to other libraries, one feature each.

#[cfg(feature = "allocator-api2")]
mod allocator_api2;
#[cfg(feature = "cuda")]
mod cudarc;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "onnxruntime")]
pub mod onnxruntime;
#[cfg(feature = "opencl")]
mod opencl;
#[cfg(feature = "safetensors")]
mod safetensors;

#[cfg(all(feature = "cuda", target_os = "linux"))]
pub use self::cudarc::cuda_allocator;
#[cfg(feature = "cuda")]
pub use self::cudarc::{ArenaGraph, CudaOperand, CudaOperandMut, Graph, PinnedBuffer, Staging};
#[cfg(feature = "opencl")]
pub use self::opencl::SubBuffer;
#[cfg(feature = "safetensors")]
pub use self::safetensors::{Checkpoint, CheckpointTensor, Mapped};
