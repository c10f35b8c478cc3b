//! NVIDIA GPUs and their pinned host memory, through the CUDA driver.

mod builder;
mod context;
mod device;
mod driver;
mod mapping;
mod pinned;
mod stream;

pub use builder::CudaBuilder;
pub(crate) use context::current;
#[cfg(feature = "capi")]
pub(crate) use context::primary_context;
pub use device::CudaDevice;
pub(crate) use driver::available;
pub use pinned::PinnedDevice;
pub(crate) use stream::Queue;
