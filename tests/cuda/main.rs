//! The CUDA back end, unchanged, on the stand-in driver.

#![cfg(all(feature = "cuda", target_os = "linux"))]

#[path = "../conformance/mod.rs"]
mod conformance;
#[path = "../stand_in/mod.rs"]
mod stand_in;

mod checkpoint;
mod contexts;
mod faults;
mod memory;
mod operands;
mod pool;
mod staging;
mod strictness;
mod suite;
