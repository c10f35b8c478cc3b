//! Devices: ranges of memory that never move. The only layer that calls the system or a driver.
//!
//! Most programs need only what the crate's root re-exports. The rest is for setting options and
//! for implementing a [`Device`].
//!
//! ```text
//! |  held  |  not held  |  held  |             not held             |
//! ^ data() ^ size()                                                 ^ capacity()
//! ```
//!
//! A device claims all its addresses when it is made. [`commit`](Device::commit) then backs pages
//! with memory and [`release`](Device::release) returns them, anywhere in the range. A device without
//! pages, such as a [`WrappedDevice`], holds all its memory from the start.

mod addresses;
mod contract;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod data;
#[cfg(unix)]
mod file;
mod forward;
mod graph_record;
mod id;
#[cfg(feature = "cuda")]
mod mapping;
mod open;
#[cfg(feature = "opencl")]
pub(crate) mod opencl;
pub(crate) mod pages;
pub(crate) mod poison;
mod sleep_flag;
mod stream;
mod streams;
pub(crate) mod strided;
mod wrapped;

pub use contract::Device;
pub use cpu::{CpuBuilder, CpuDevice};
#[cfg(feature = "cuda")]
pub use cuda::{CudaBuilder, CudaDevice, PinnedDevice};
pub use data::Data;
#[cfg(unix)]
pub use file::FileDevice;
pub(crate) use forward::forward_device;
pub(crate) use graph_record::{GraphHold, GraphRecord, Source, UnderWay};
pub use id::{DeviceId, DeviceKind};
pub use open::{available, open};
#[cfg(feature = "opencl")]
pub use opencl::{OpenClBuilder, OpenClDevice};
pub(crate) use sleep_flag::SleepFlag;
pub(crate) use stream::Steady;
pub use stream::{CapturePoint, Event, RawStream, Stream};
pub(crate) use streams::{Fate, Streams};
pub use strided::StridedCopy;
pub use wrapped::WrappedDevice;
