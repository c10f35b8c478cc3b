//! Host memory that grows in place.

mod device;
mod layout;
mod reservation;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

pub use device::{CpuBuilder, CpuDevice};
