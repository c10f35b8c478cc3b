//! Host memory that grows in place.

mod claim;
mod device;
mod layout;
mod memory;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

pub use device::{CpuBuilder, CpuDevice};
