//! Tensor memory for inference engines, on a CPU, a GPU or memory that you already have.
//!
//! # Start here
//!
//! A [`Device`] is a range of memory that never moves. Open one, give it to an allocator, and take
//! aligned blocks and tensors from that.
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
//! # The types that most programs need
//!
//! | to | use |
//! | --- | --- |
//! | get memory | [`CpuDevice`]; [`WrappedDevice`] for a buffer of your own; [`open`] for a GPU, by name |
//! | serve one request at a time, and free it all at once | [`Arena`], which gives a [`Block`] or a [`Tensor`] |
//! | free in any order, from any thread, under a limit | [`Pool`], which gives a [`PoolBlock`] or a [`PoolTensor`] |
//! | keep a language model's keys and values | [`KvCache`] and [`Sequence`] |
//! | see why something failed | [`Error`] |
//!
//! The methods of every block are under [`BlockOf`], and those of every tensor under [`TensorOf`].
//!
//! # The rest
//!
//! | to | see |
//! | --- | --- |
//! | describe a tensor to a kernel | [`Shape`], [`DType`], [`shape_cache`] |
//! | serve a sequence that repeats, in the least memory | [`plan`], [`trace`] |
//! | view weights in a mapped file | [`Weights`], and `Checkpoint` in [`interop`] |
//! | use cudarc, OpenCL or ONNX Runtime | [`interop`] |
//! | set a device's options, use streams, or write a back end | [`device`] |
//! | make child pools, and read statistics and reports | [`pool`] |
//! | write code for any allocator | [`Allocator`], [`block`] |
//!
//! # Words and features
//!
//! A device's *capacity* is the most that it can reach: it *claims* that many addresses when it is
//! made. Memory is *held* when it is backed by the system, and *live* when it is handed out. A new
//! block's contents are *left-overs*: whatever was last written there.
//!
//! The features are `cuda`, `opencl`, `onnxruntime`, `safetensors`, `half`, `ndarray`,
//! `allocator-api2` and `cli`; none is on by default. The manual is in the package's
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

mod lender;

pub mod pool;

pub mod kv_cache;

pub mod shape_cache;

pub mod trace;

pub mod plan;

pub mod interop;

pub use align::Alignment;
pub use arena::{Arena, Mark, Scope};
#[doc(inline)]
pub use block::{Block, BlockOf};
#[cfg(feature = "cuda")]
#[doc(inline)]
pub use device::CudaDevice;
#[doc(inline)]
pub use device::{CpuDevice, Device, WrappedDevice, open};
pub use error::{Error, ErrorKind, Result};
#[doc(inline)]
pub use kv_cache::{KvCache, Sequence};
#[doc(inline)]
pub use pool::{Pool, PoolBlock, PoolTensor};
pub use shape::{DType, Order, Shape};
pub use tensor::{Allocator, Bf16, Dyn, Element, F16, Tensor, TensorOf, TensorView, Weights};

// Fewer programs need these. The front page only links to them, apart from the types above.
#[cfg(feature = "opencl")]
#[doc(no_inline)]
pub use device::OpenClDevice;
#[cfg(feature = "cuda")]
#[doc(no_inline)]
pub use device::PinnedDevice;
#[cfg(feature = "safetensors")]
#[doc(no_inline)]
pub use interop::{Checkpoint, CheckpointTensor};
#[doc(no_inline)]
pub use {
    block::BlockView,
    device::{Data, DeviceId, DeviceKind, Stream},
    kv_cache::Prompt,
    plan::{Plan, PlannedArena, PlannedBlock, Planner},
    pool::GrowableBlock,
    shape_cache::{CachedShape, ShapeCache},
    trace::{Lifetime, Trace},
};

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
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    #[doc = include_str!("../docs/gpus/candle.md")]
    struct Candle;
    #[cfg(feature = "opencl")]
    #[doc = include_str!("../docs/gpus/opencl.md")]
    struct OpenCl;
    #[doc = include_str!("../docs/limits.md")]
    struct Limits;
    #[doc = include_str!("../docs/kv-cache.md")]
    struct KvCache;
    #[doc = include_str!("../docs/sleep.md")]
    struct Sleep;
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
