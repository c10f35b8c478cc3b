//! Tensor memory for inference engines.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("device-arena needs a 64-bit target: each device claims gigabytes of addresses");

// The layers, in order. Each uses only those before it.
mod align;
mod error;

mod shape;

pub mod device;

pub mod block;
mod tensor;

mod arena;

pub mod pool;

pub mod shape_cache;

pub mod trace;

pub mod plan;

pub mod interop;

pub use align::Alignment;
pub use arena::{Arena, Scope};
pub use block::{Block, BlockOf, BlockView};
#[cfg(feature = "opencl")]
pub use device::OpenClDevice;
pub use device::{CpuDevice, Data, Device, DeviceId, DeviceKind, Stream, WrappedDevice, open};
#[cfg(feature = "cuda")]
pub use device::{CudaDevice, PinnedDevice};
pub use error::{Error, ErrorKind, Result};
pub use plan::{Plan, PlannedArena, PlannedBlock, Planner};
pub use pool::{GrowableBlock, Pool, PoolBlock, PoolTensor};
pub use shape::{DType, Order, Shape};
pub use shape_cache::{CachedShape, ShapeCache};
pub use tensor::{Bf16, Dyn, Element, F16, Tensor, TensorOf, TensorView, Weights};
pub use trace::{Lifetime, Trace};

#[cfg(all(doctest, feature = "cuda", feature = "opencl"))]
#[doc = include_str!("../docs/gpus.md")]
struct GpusPage;
