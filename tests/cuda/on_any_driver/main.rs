//! What must hold on a real GPU. `scripts/gpu-check` runs it there, and `cargo test` runs it on the
//! stand-in. To add checks, add a file of tests that each begin with `let _driver = driver();`.

#![cfg(all(feature = "cuda", target_os = "linux"))]

#[path = "../../conformance/mod.rs"]
mod conformance;
#[path = "../../conformance/layouts.rs"]
mod layouts;
#[path = "../support/mod.rs"]
mod support;

mod benchmark;
mod graph_memory;
mod graph_model;
mod graphs;
mod kv_cache;
mod moves;
mod pages;
mod pool;
mod shapes;
mod sharing;
mod sleep;
mod streams;
mod strided;
mod suite;
mod tensors;

use device_arena::{CudaDevice, Stream};
use support::StandIn;

/// The stand-in, unless `GPU_CHECK_SYSTEM_DRIVER` asks for the `libcuda` that the system finds.
/// A real driver needs `--test-threads=1`, because a capture concerns the whole context.
#[must_use]
fn driver() -> Option<StandIn> {
    std::env::var_os("GPU_CHECK_SYSTEM_DRIVER").is_none().then(StandIn::start)
}

/// Another stream in the context of `device`.
fn second_stream(device: &CudaDevice) -> Stream {
    Stream::from_cuda(&device.context().new_stream().unwrap()).unwrap()
}
