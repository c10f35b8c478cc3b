//! NVIDIA GPUs and their pinned host memory, through the CUDA driver.
//!
//! | files | job |
//! | --- | --- |
//! | `builder`, `device`, `pinned` | the two public devices, and opening them |
//! | `physical` | the driver's calls for pages; `../mapping.rs` decides which to make |
//! | `stream`, `strided`, `life` | copies, fills and events; the end of a stream |
//! | `graph`, `nodes`, `waits`, `gate`, `aside` | capturing a graph, and keeping other threads from ruining that |
//! | `context`, `driver` | what every call needs: a current context, and the loaded library |

mod aside;
mod builder;
mod context;
mod device;
mod driver;
mod gate;
mod graph;
mod life;
mod nodes;
mod physical;
mod pinned;
mod stream;
mod strided;
mod waits;

pub use builder::CudaBuilder;
pub(crate) use context::current;
pub use device::CudaDevice;
pub(crate) use driver::{available, check};
#[cfg(target_os = "linux")]
pub(crate) use driver::{call, is_direct};
pub(crate) use gate::Pass;
pub(crate) use graph::Executable;
pub use pinned::PinnedDevice;
#[cfg(target_os = "linux")]
pub(crate) use stream::PER_THREAD;
pub(crate) use stream::{Queue, is_per_thread};
pub(crate) use waits::Announcement;
