//! Any OpenCL 1.2 device, through a library that is loaded at run time.
//!
//! opencl3's types panic if a release fails, so each is wrapped in a `Counted`.

mod builder;
mod device;
mod driver;
mod handles;
mod queue;
mod strided;
mod window;

pub use builder::OpenClBuilder;
pub use device::OpenClDevice;
pub(crate) use driver::{available, failure};
pub(crate) use handles::Counted;
pub(crate) use window::sub_buffer;
