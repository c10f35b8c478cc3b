//! Host memory that grows in place.
//!
//! ```text
//! device ─┬─► pages    which are held ─┬─► claim    the range of addresses
//!         │                            └─► layout   which parts may be touched
//!         ├─► moving      pages that go to other addresses
//!         ├─► unwritten   held pages that the system does not count yet
//!         ├─► sealing     pages of sleeping blocks
//!         └─► cgroup      a container's limit on memory
//! ```
//!
//! The calls to the system are in `unix.rs` and `windows.rs`.

#[cfg(target_os = "linux")]
mod cgroup;
mod claim;
mod device;
mod layout;
#[cfg(target_os = "linux")]
mod moving;
mod pages;
mod sealing;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;
#[cfg(target_os = "linux")]
mod unwritten;

pub use device::{CpuBuilder, CpuDevice};
#[cfg(windows)]
pub(super) use system::free_addresses;
