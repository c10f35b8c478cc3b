//! Host memory that grows in place.
//!
//! ```text
//! device ─┬─► claim    the range of addresses            ─► system: `unix.rs` or `windows.rs`
//!         ├─► layout   which parts may be touched
//!         └─► cgroup   a container's limit on memory
//! ```

#[cfg(target_os = "linux")]
mod cgroup;
mod claim;
mod device;
mod layout;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

pub use device::{CpuBuilder, CpuDevice};
#[cfg(windows)]
pub(super) use system::free_addresses;
