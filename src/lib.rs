//! Tensor memory for inference engines, on a CPU, a GPU or memory that you already have.
//!
//! A [`Device`] is a range of memory that never moves. One allocator owns it:
//!
//! | allocator | for | frees |
//! | --- | --- | --- |
//! | [`Arena`] | one request at a time | all at once, or a scope at a time |
//! | [`Pool`] | threads, overlapping requests, a hard limit | each block when it is dropped |
//! | [`KvCache`] | a language model's keys and values, under a pool's limit | a block when no sequence has it, and its prefix gives way |
//! | [`PlannedArena`] | a sequence that repeats, in the least memory | each block as its [`Plan`] says |
//!
//! Each hands out aligned [blocks](BlockOf), which a [`Shape`] turns into [tensors](TensorOf).
//!
//! ```
//! use device_arena::{Arena, CpuDevice, Device, Error, Pool, WrappedDevice};
//!
//! fn main() -> Result<(), Error> {
//!     let mut device = CpuDevice::new()?;
//!     device.reserve(64 << 20)?;
//!     let base = device.data();
//!     device.reserve(128 << 20)?; // grows in place
//!     assert_eq!((device.data(), device.size()), (base, 128 << 20));
//!
//!     let mut arena = Arena::new(device);
//!     let block = arena.alloc(1000)?; // through `&self`: many live blocks at once
//!     assert_eq!((block.offset() % 256, block.len()), (0, 1000));
//!     let mut x = arena.zeros::<f32>(&[2, 3])?;
//!     x.as_mut_slice()?[0] = 1.0; // an error where the host cannot read the memory
//!     arena.reset(); // through `&mut self`: no block outlives it
//!
//!     let mut host = vec![0u8; 1 << 20];
//!     let arena = Arena::new(WrappedDevice::from_slice(&mut host));
//!     assert!(arena.alloc(2 << 20).is_err());
//!
//!     let pool = Pool::builder(device_arena::open("cpu")?).limit(1 << 30).build()?;
//!     let block = pool.alloc(4096)?; // `Send + 'static`, and freed on drop
//!     assert_eq!(pool.stats().live_bytes(), 4096);
//!     drop(block);
//!     pool.trim()?;
//!     assert_eq!(pool.stats().held_bytes(), 0);
//!     Ok(())
//! }
//! ```
//!
//! A device's *capacity* is the most that it can reach: it *claims* that many addresses when it is
//! made. Memory is *held* when it is backed by the system, and *live* when it is handed out. A new
//! block's contents are *left-overs*: whatever was last written there.
//!
//! The features are `cuda`, `opencl`, `onnxruntime`, `safetensors`, `half`, `ndarray`,
//! `allocator-api2`, `capi` and `cli`; none is on by default. The manual is in the package's
//! `docs` folder.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("device-arena needs a 64-bit target: each device claims gigabytes of addresses");

// The layers, in order. Each uses only those before it.
mod align;
mod error;
mod range_set;
mod sync;

mod shape;

pub mod device;

pub mod block;
mod tensor;

mod arena;

pub mod pool;

pub mod kv_cache;

pub mod shape_cache;

pub mod trace;

pub mod plan;

pub mod interop;

pub use align::Alignment;
pub use arena::{Arena, Scope};
pub use block::{Block, BlockOf, BlockView};
#[cfg(feature = "opencl")]
pub use device::OpenClDevice;
pub use device::{CpuDevice, Data, Device, DeviceId, DeviceKind, Stream, WrappedDevice, open};
#[cfg(feature = "cuda")]
pub use device::{CudaDevice, PinnedDevice};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "safetensors")]
pub use interop::{Checkpoint, CheckpointTensor};
pub use kv_cache::{KvCache, Prompt, Sequence};
pub use plan::{Plan, PlannedArena, PlannedBlock, Planner};
pub use pool::{GrowableBlock, Pool, PoolBlock, PoolTensor};
pub use shape::{DType, Order, Shape};
pub use shape_cache::{CachedShape, ShapeCache};
pub use tensor::{Allocator, Bf16, Dyn, Element, F16, Tensor, TensorOf, TensorView, Weights};
pub use trace::{Lifetime, Trace};

/// The Rust in the README and the manual, as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/embedding.md")]
    struct Embedding;
    #[doc = include_str!("../docs/wrapping.md")]
    struct Wrapping;
    #[cfg(feature = "cuda")]
    #[doc = include_str!("../docs/gpus.md")]
    #[doc = include_str!("../docs/gpus/graphs.md")]
    #[doc = include_str!("../docs/gpus/memory.md")]
    #[doc = include_str!("../docs/gpus/streams.md")]
    struct Gpus;
    #[cfg(feature = "opencl")]
    #[doc = include_str!("../docs/gpus/opencl.md")]
    struct OpenCl;
    #[doc = include_str!("../docs/limits.md")]
    struct Limits;
    #[doc = include_str!("../docs/kv-cache.md")]
    struct KvCache;
    #[doc = include_str!("../docs/planning.md")]
    struct Planning;
    #[doc = include_str!("../docs/finding-leaks.md")]
    struct FindingLeaks;
    #[cfg(feature = "onnxruntime")]
    #[doc = include_str!("../docs/onnxruntime.md")]
    struct OnnxRuntime;
    #[doc = include_str!("../docs/safety.md")]
    struct Safety;
}
