//! Kernels and graph capture for tests. They work the same on the stand-in and on a GPU.

#![allow(dead_code)]

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaStream, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use device_arena::block::{Owner, Writable};
use device_arena::{BlockOf, TensorOf};

/// How long `fill` and `copy` idle on a GPU before they start, in nanoseconds. It is there what
/// deferring is on the stand-in: time for work that should have waited to overtake them.
const DELAY: u64 = 20_000_000;

const CONFIG: LaunchConfig =
    LaunchConfig { grid_dim: (32, 1, 1), block_dim: (128, 1, 1), shared_mem_bytes: 0 };

/// None of these calls `use_on`: that is for the test to do, or to leave out.
pub struct Kernels {
    fill: CudaFunction,
    copy: CudaFunction,
    gather: CudaFunction,
    paged: CudaFunction,
}

impl Kernels {
    pub fn load(context: &Arc<CudaContext>) -> Self {
        let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx"))).unwrap();
        let [fill, copy, gather, paged] =
            ["fill", "copy", "gather", "paged"].map(|name| module.load_function(name).unwrap());
        Self { fill, copy, gather, paged }
    }

    /// Queues a slow fill of `target` with `value`.
    pub fn fill(&self, stream: &CudaStream, target: &mut BlockOf<impl Writable>, value: u8) {
        let (value, len) = (u64::from(value), target.len());
        let mut launch = stream.launch_builder(&self.fill);
        // SAFETY: the arguments are the kernel's, and it writes `len` bytes.
        unsafe { launch.arg(target).arg(&value).arg(&len).arg(&DELAY).launch(CONFIG) }.unwrap();
    }

    /// Queues a slow copy.
    pub fn copy(
        &self,
        stream: &CudaStream,
        target: &mut BlockOf<impl Writable>,
        source: &BlockOf<impl Owner>,
    ) {
        let len = target.len();
        assert_eq!(len, source.len());
        let mut launch = stream.launch_builder(&self.copy);
        // SAFETY: the arguments are the kernel's, and it copies `len` bytes.
        unsafe { launch.arg(target).arg(source).arg(&len).arg(&DELAY).launch(CONFIG) }.unwrap();
    }

    /// Queues a copy of the elements of `source` into `target`, in row-major order. The kernel
    /// knows the layout only from `descriptor`, which must hold that of `source`.
    pub fn gather(
        &self,
        stream: &CudaStream,
        target: &mut TensorOf<f32, impl Writable>,
        source: &TensorOf<f32, impl Owner>,
        descriptor: &BlockOf<impl Owner>,
    ) {
        let len = target.len();
        assert!(len == source.len() && target.shape().is_contiguous());
        let mut launch = stream.launch_builder(&self.gather);
        // SAFETY: the arguments are the kernel's, and it reads only elements of `source`.
        unsafe { launch.arg(target).arg(source).arg(&len).arg(descriptor).launch(CONFIG) }.unwrap();
    }

    /// Queues a copy of one plane of a sequence's tokens into `target`. The kernel knows only the
    /// `plane`'s address, the sequence's row of the `table`, and the `sizes` in `kernels.ptx`.
    pub fn paged(
        &self,
        stream: &CudaStream,
        target: &mut BlockOf<impl Writable>,
        plane: u64,
        table: &TensorOf<i32, impl Owner>,
        sizes: &TensorOf<u64, impl Owner>,
    ) {
        let mut launch = stream.launch_builder(&self.paged);
        // SAFETY: the arguments are the kernel's, and it reads only blocks of the table.
        unsafe { launch.arg(target).arg(&plane).arg(table).arg(sizes).launch(CONFIG) }.unwrap();
    }
}

/// Captures what `work` queues on `stream`, in the strictest mode. Panics if the capture was
/// invalidated.
pub fn capture<R>(stream: &Arc<CudaStream>, work: impl FnOnce() -> R) -> (CudaGraph, R) {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let result = work();
    (stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap(), result)
}
