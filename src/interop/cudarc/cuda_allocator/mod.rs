//! A pool as the allocator of candle, cudarc, or any other code that links the CUDA driver.
//!
//! [`install_cuda_allocator!`](crate::install_cuda_allocator) defines the driver's functions for
//! allocating in the program itself, where the linker finds them first. `docs/gpus/candle.md` is the
//! manual.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use device_arena::interop::cuda_allocator;
//! use device_arena::{CudaDevice, Pool};
//!
//! let pool = Pool::builder(CudaDevice::new(0)?).limit(8 << 30).build()?;
//! device_arena::install_cuda_allocator!(&pool)?;
//!
//! let stream = CudaContext::new(0)?.per_thread_stream();
//! let request = pool.child().limit(1 << 30).build()?;
//! let refused = cuda_allocator::with_pool(&request, || stream.alloc_zeros::<u8>(2 << 30))?;
//! assert!(refused.is_err());
//! assert_eq!(cuda_allocator::take_error().unwrap().limit(), Some(1 << 30));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// cudarc ──► the macro's definitions ──► `entry` ──┬─► `blocks`    allocating and freeing
//                                                  ├─► `captures`  the memory of graphs
//                                                  ├─► `loans`     our tensors, as cudarc's slices
//                                                  └─► `next`      the driver, for all the rest
//
// `pools` says which pool serves a call, and `streams` which `Stream` a handle is. `foreign` follows
// the streams of other contexts.

mod blocks;
mod captures;
mod definitions;
#[doc(hidden)]
pub mod entry;
mod foreign;
mod loans;
mod next;
mod pools;
mod streams;

pub use entry::take_error;
pub use loans::{lend, lend_plane};
pub(super) use pools::Choice;
pub use pools::with_pool;
