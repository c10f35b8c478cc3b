//! The CUDA back end, unchanged, on the stand-in driver.

#![cfg(all(feature = "cuda", target_os = "linux"))]

#[path = "../../conformance/mod.rs"]
mod conformance;
#[path = "../../conformance/layouts.rs"]
mod layouts;
#[path = "../support/mod.rs"]
mod support;

mod bundles;
mod checkpoint;
mod children;
mod contexts;
mod default_streams;
mod during_capture;
mod faults;
mod kv_tiers;
mod memory;
mod moves;
mod operands;
mod ownership;
mod pool;
mod programs;
mod raw;
mod reuse;
mod sharing;
mod sleep;
mod staging;
mod strictness;
mod strided;
mod suite;
