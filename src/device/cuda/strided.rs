//! Strided copies, as one launch of the kernel in `strided.ptx`.
//!
//! The kernel reads and writes the host's side in pinned memory, so a copy takes none of the GPU's.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys;

use super::context::{Context, Entered};
use super::driver::call;
use super::{PinnedDevice, Queue};
use crate::device::strided::{Ends, Loops, StridedCopy};
use crate::device::{Device, DeviceId};
use crate::error::{Error, Result};
use crate::shape::Walk;
use crate::sync::Mutex;

const PTX: &str = concat!(include_str!("strided.ptx"), "\0");
const THREADS_PER_BLOCK: u32 = 256;
/// Enough to fill any GPU. The threads stride over what is left.
const MOST_BLOCKS: u64 = 65535;
/// Pinning is slow, and unpinning waits for the context, so a buffer of up to this size is kept.
const LARGEST_KEPT: usize = 64 << 20;
const SMALLEST_BUFFER: usize = 1 << 20;

/// The kernel and the pinned buffer of one device, each made at its first use.
#[derive(Default)]
pub(super) struct Copier {
    kernel: OnceLock<Kernel>,
    buffer: Mutex<Option<PinnedDevice>>,
}

/// Whoever drops it has its context current, and no launch of it queued.
pub(super) struct Kernel {
    id: DeviceId,
    module: sys::CUmodule,
    function: sys::CUfunction,
}

// SAFETY: the driver's modules may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as for `Send`.
unsafe impl Sync for Kernel {}

impl Copier {
    /// False if the kernel or the buffer cannot be had.
    ///
    /// # Safety
    /// As [`Device::copy_strided`](crate::device::Device::copy_strided).
    pub unsafe fn copy(&self, StridedCopy { walk, ends, stream }: StridedCopy<'_>) -> Result<bool> {
        let queue = Queue::of(stream)?;
        let entered = match ends {
            Ends::Within { .. } => queue.enter_to_queue()?,
            Ends::Upload { .. } => queue.enter_uncaptured("copy from the host")?,
            Ends::Download { .. } => queue.enter_uncaptured("copy to the host")?,
        };
        let Ok(kernel) = self.kernel(&queue.context).inspect_err(decline) else { return Ok(false) };
        // SAFETY: the caller vouches for the device's side, and the buffer holds every run.
        let launch = |from, to| unsafe { kernel.launch(queue, walk, from, to, &entered) };
        match ends {
            Ends::Within { source, target } => {
                launch(source.map_or(0, |source| source.position()), target.position())?;
                Ok(true)
            }
            Ends::Upload { pack, target } => self.with_buffer(queue, walk.bytes(), |packed| {
                pack(packed);
                queue.finish(|_| launch(packed.as_ptr().expose_provenance(), target.position()))
            }),
            Ends::Download { source, unpack } => self.with_buffer(queue, walk.bytes(), |packed| {
                let target = packed.as_mut_ptr().expose_provenance();
                queue.finish(|_| launch(source.position(), target)).map(|()| unpack(packed))
            }),
        }
    }

    /// Gives up the kernel, for the device to drop with its memory.
    pub fn take_kernel(&mut self) -> Option<Kernel> {
        self.kernel.take()
    }

    fn kernel(&self, context: &Context) -> Result<&Kernel> {
        if let Some(kernel) = self.kernel.get() {
            return Ok(kernel);
        }
        // Two threads may both load it, so that neither waits for the other's driver call.
        let entered = context.enter_relaxed()?;
        let loaded = Kernel::load(context.id, &entered)?;
        Ok(self.kernel.get_or_init(|| loaded))
    }

    /// Lends `len` pinned bytes to `work`, which is done with them if it succeeds.
    fn with_buffer(
        &self,
        queue: &Queue,
        len: usize,
        work: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        let kept = self.buffer.lock().take();
        let size = if len > LARGEST_KEPT { len } else { len.next_power_of_two() };
        let new = || PinnedDevice::in_context(queue.context.clone(), size.max(SMALLEST_BUFFER));
        let buffer = kept.filter(|kept| kept.size() >= len).map_or_else(new, Ok);
        let Ok(mut buffer) = buffer.inspect_err(decline) else { return Ok(false) };
        work(&mut buffer.bytes()[..len])?;
        if size <= LARGEST_KEPT {
            // Another thread's buffer is dropped only after the lock is released.
            let _displaced = self.buffer.lock().replace(buffer);
        }
        Ok(true)
    }
}

fn decline(error: &Error) {
    tracing::warn!(%error, "a strided copy takes a driver call for each run");
}

impl Kernel {
    fn load(id: DeviceId, _: &Entered) -> Result<Self> {
        let mut module = ptr::null_mut();
        // SAFETY: the text ends in a zero, and the driver writes one handle.
        unsafe { call!(id, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))? };
        let mut kernel = Self { id, module, function: ptr::null_mut() };
        // SAFETY: the module is alive, and the driver writes one handle.
        unsafe {
            call!(id, cuModuleGetFunction(&mut kernel.function, module, c"strided".as_ptr()))?
        };
        Ok(kernel)
    }

    /// # Safety
    /// The GPU can read each run at `source`, unless that is 0, and write it at `target`.
    unsafe fn launch(
        &self,
        queue: &Queue,
        walk: &Walk,
        mut source: usize,
        mut target: usize,
        _: &Entered,
    ) -> Result<()> {
        let mut loops = Loops::new(walk, source, target);
        let blocks = loops.units.div_ceil(THREADS_PER_BLOCK.into()).min(MOST_BLOCKS) as u32;
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut target).cast(), (&raw mut source).cast(), (&raw mut loops).cast()];
        let (kernel, threads, stream) =
            (self.function, THREADS_PER_BLOCK, queue.cudarc().cu_stream());
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the arguments, which are the kernel's.
        unsafe {
            call!(
                self.id,
                cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra)
            )
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is ours, its context is current, and no launch of it is queued.
        if let Err(error) = unsafe { call!(self.id, cuModuleUnload(self.module)) } {
            tracing::warn!(%error, "cannot unload a dropped device's kernel");
        }
    }
}
