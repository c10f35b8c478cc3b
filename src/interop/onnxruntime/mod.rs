//! A pool as the CPU allocator of ONNX Runtime.

mod allocator;
mod loops;
mod probe;
mod runtime;
mod stack;

use ort::environment::Environment;

pub(crate) use self::allocator::install;
pub(crate) use self::runtime::Runtime;
#[cfg(feature = "capi")]
pub(crate) use self::runtime::owned;
use crate::error::Result;
use crate::pool::Pool;

/// Makes `pool` serve the weights and tensors of every session of `environment` that is built
/// `with_env_allocators()`. The pool then lives as long as the process.
///
/// A request that the pool refuses fails as an `ort` error, and the session stays usable. (That
/// takes a C++ exception through this crate, so a program built with `panic = "abort"` aborts.)
///
/// The runtime cannot survive a failure inside a parallel loop, so the scratch memory that an
/// operator takes there is served even past the limit. The excess shows in the pool's held bytes.
///
/// Build sessions `with_memory_pattern(false)`: a pattern merges a request's tensors into one
/// block, which raises the peak and gains nothing on a pool.
///
/// ```no_run
/// use device_arena::{CpuDevice, Pool};
///
/// let environment = ort::init().with_telemetry(false).build()?;
/// let pool = Pool::builder(CpuDevice::new()?).limit(1 << 30).build()?;
/// device_arena::interop::onnxruntime::register(&environment, &pool)?;
/// let session = ort::session::Session::builder(&environment)?
///     .with_env_allocators()?
///     .with_memory_pattern(false)?
///     .commit_from_file("model.onnx")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// `NotHostMemory` unless the pool is over host memory. `InvalidInput` if its device is aligned to
/// less than 64 bytes. `System` if the runtime refuses the allocator.
pub fn register(environment: &Environment, pool: &Pool) -> Result<()> {
    install(Runtime::of(environment), pool)
}
