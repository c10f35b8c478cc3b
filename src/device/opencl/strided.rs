//! Strided copies, as one launch of the kernel in `strided.cl`.

use std::ptr;
use std::sync::OnceLock;

use opencl3::command_queue as cl;
use opencl3::kernel::{Kernel, create_kernel};
use opencl3::memory::{CL_MEM_READ_WRITE, create_buffer};
use opencl3::program::{build_program, create_program_with_source};
use opencl3::types::cl_mem;

use super::handles::Program;
use super::place::Place;
use super::window::Window;
use super::{Counted, failure};
use crate::device::Stream;
use crate::device::strided::{Ends, Loops, StridedCopy};
use crate::error::{Error, ErrorKind, Result, Size, error};
use crate::shape::Walk;

/// The number of work items is a multiple of this, so that the driver can choose wide groups.
const GROUP: usize = 256;

/// The program of one device, built at its first use.
#[derive(Debug, Default)]
pub(super) struct Copier(OnceLock<Result<Counted<Program>>>);

impl Copier {
    /// False if the kernel, or a buffer for the host's side, cannot be had.
    ///
    /// # Safety
    /// As [`Device::copy_strided`](crate::device::Device::copy_strided).
    pub unsafe fn copy(&self, place: &Place, copy: StridedCopy<'_>) -> Result<bool> {
        let Ok(program) = self.program(place).inspect_err(decline) else { return Ok(false) };
        // SAFETY: the caller's promise.
        match unsafe { run(place, program, copy) } {
            // Some drivers take a buffer's memory only when a command first uses it.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                decline(&error);
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// A failure is kept too, so that a device without a compiler is not asked at every copy.
    fn program(&self, place: &Place) -> Result<&Program> {
        // Two threads may both build it, so that neither waits for the other's compiler.
        let program = self.0.get().unwrap_or_else(|| {
            let built = build(place);
            self.0.get_or_init(|| built)
        });
        program.as_deref().map_err(Error::clone)
    }
}

fn decline(error: &Error) {
    tracing::warn!(%error, "a strided copy takes a driver call for each run");
}

fn build(place: &Place) -> Result<Counted<Program>> {
    let program = create_program_with_source(place.context.get(), &[include_str!("strided.cl")])
        .map(|program| Counted::new(Program(program)))
        .map_err(failure(place.id, "clCreateProgramWithSource"))?;
    // With no devices listed it is built for all in the context, and so for any of its queues.
    build_program(program.get(), &[], c"", None, ptr::null_mut())
        .map_err(failure(place.id, "clBuildProgram"))?;
    Ok(program)
}

/// # Safety
/// As [`Copier::copy`].
unsafe fn run(place: &Place, program: &Program, copy: StridedCopy<'_>) -> Result<()> {
    let StridedCopy { walk, ends, stream } = copy;
    let (read, written) = walk.extents();
    // SAFETY: the caller vouches for the device's side, and a packed buffer holds every run.
    unsafe {
        let launch = |from, to| launch(place, program, stream, walk, from, to);
        match ends {
            Ends::Within { source: Some(source), target } => {
                let [from, to] = Window::open_pair(place, [(source, read), (target, written)])?;
                launch(Some(&from), &to)
            }
            Ends::Within { source: None, target } => {
                launch(None, &Window::open(place, target, written)?)
            }
            Ends::Upload { pack, target } => {
                let (packed, mut bytes) = packed_buffers(place, walk.bytes())?;
                pack(&mut bytes);
                packed.write(place, &bytes, stream)?;
                launch(Some(&packed), &Window::open(place, target, written)?)
            }
            Ends::Download { source, unpack } => {
                let (packed, mut bytes) = packed_buffers(place, walk.bytes())?;
                launch(Some(&Window::open(place, source, read)?), &packed)?;
                packed.read(place, &mut bytes, stream).map(|()| unpack(&bytes))
            }
        }
    }
}

/// `len` bytes on the device, and as many on the host.
fn packed_buffers(place: &Place, len: usize) -> Result<(Window, Vec<u8>)> {
    let (id, mut bytes) = (place.id, Vec::new());
    // SAFETY: the context is alive, and there is no host pointer.
    let buffer =
        unsafe { create_buffer(place.context.get(), CL_MEM_READ_WRITE, len, ptr::null_mut()) }
            .map(Window::whole)
            .map_err(failure(id, "clCreateBuffer"))?;
    (bytes.try_reserve_exact(len))
        .map_err(|_| error!(OutOfMemory, "{id}: the heap has no room for {}", Size(len)))?;
    bytes.resize(len, 0);
    Ok((buffer, bytes))
}

/// # Safety
/// Each run of `walk` lies within both windows.
unsafe fn launch(
    place: &Place,
    program: &Program,
    stream: &Stream,
    walk: &Walk,
    source: Option<&Window>,
    target: &Window,
) -> Result<()> {
    // A kernel holds its arguments, so threads cannot share one.
    let kernel = create_kernel(program.get(), c"strided")
        .map(|kernel| Counted::new(Kernel::new(kernel)))
        .map_err(failure(place.id, "clCreateKernel"))?;
    let (source, from): (cl_mem, _) =
        source.map_or((ptr::null_mut(), 0), |source| (source.buffer(), source.offset));
    let loops = Loops::new(walk, from, target.offset);
    // SAFETY: these are the types of the kernel's arguments.
    let set = || unsafe {
        kernel.set_arg(0, &target.buffer())?;
        kernel.set_arg(1, &target.offset)?;
        kernel.set_arg(2, &source)?;
        kernel.set_arg(3, &from)?;
        kernel.set_arg(4, &loops)
    };
    set().map_err(failure(place.id, "clSetKernelArg"))?;
    let (items, none) = ((loops.units as usize).next_multiple_of(GROUP), ptr::null());
    // SAFETY: the caller's promise, and the driver reads one size.
    place.enqueue("clEnqueueNDRangeKernel", stream, |queue| unsafe {
        cl::enqueue_nd_range_kernel(queue, kernel.get(), 1, none, &items, none, 0, ptr::null())
    })
}
