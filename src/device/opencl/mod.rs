//! Any OpenCL 1.2 device, through a library that is loaded at run time.
//!
//! ```text
//! builder ─► device ─► strided ─► window ─► place ─► queue ─► driver, handles
//! ```
//!
//! Each file uses only those to its right. A `device` is one buffer in a `place`: a context and a
//! queue. Every fill or copy goes through a `window`, which is a sub-buffer over just its bytes.
//!
//! opencl3's types panic if a release fails, so each is wrapped in a `Counted`, which does not.

mod builder;
mod device;
mod driver;
mod handles;
mod place;
mod queue;
mod strided;
mod window;

pub use builder::OpenClBuilder;
pub use device::OpenClDevice;
pub(crate) use driver::{available, failure};
pub(crate) use handles::Counted;
pub(crate) use window::sub_buffer;
