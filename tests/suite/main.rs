//! Behaviour on the host, by layer.

/// For a `Device` whose field 0 is another: its name and its sizes.
macro_rules! same_sizes_as_the_inner_device {
    () => {
        fn id(&self) -> device_arena::DeviceId {
            self.0.id()
        }
        fn size(&self) -> usize {
            self.0.size()
        }
        fn capacity(&self) -> usize {
            self.0.capacity()
        }
        fn page_size(&self) -> Option<device_arena::Alignment> {
            self.0.page_size()
        }
    };
}

mod arena;
mod bridges;
mod checkpoint;
mod children;
mod devices;
mod diagnostics;
mod events;
mod kv_admission;
mod kv_budget;
mod kv_cache;
mod kv_defaults;
mod kv_neighbours;
mod kv_sharing;
mod kv_tiers;
mod kv_windows;
mod limit;
mod plan;
mod pool;
mod raw;
mod shape;
mod shape_cache;
mod sharing;
mod sleep;
mod sleep_kv;
mod strided;
mod tensor;
mod trace;
#[cfg(windows)]
mod windows;

#[allow(dead_code)]
#[path = "../models/plan.rs"]
mod plan_model;
#[path = "../scale/mod.rs"]
mod scale;

use device_arena::{Arena, CpuDevice, Device, ErrorKind, Pool, Result};

const MIB: usize = 1 << 20;

fn cpu() -> CpuDevice {
    CpuDevice::builder().capacity(4 << 30).build().unwrap()
}

fn page() -> usize {
    // Opening a device is slow under qemu.
    static PAGE: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| cpu().page_size().unwrap().get());
    *PAGE
}

/// With a limit, which also keeps AddressSanitizer's gaps out of the figures.
fn cpu_arena() -> Arena {
    Arena::new(cpu()).with_limit(2 << 30)
}

fn cpu_pool(limit: usize) -> Pool {
    Pool::builder(cpu()).limit(limit).build().unwrap()
}

/// Asserts an error of `kind` whose message has all of `words`.
#[track_caller]
fn refused<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.err().expect("an error");
    let text = error.to_string();
    assert!(error.kind() == kind && words.iter().all(|word| text.contains(word)), "{error:?}");
}
