//! The OpenCL back end on a real implementation, such as PoCL: `-- --include-ignored` runs it.

#![cfg(feature = "opencl")]

#[path = "../conformance/mod.rs"]
mod conformance;
#[path = "../conformance/layouts.rs"]
mod layouts;
#[cfg(target_os = "linux")]
mod watched;

use std::ptr;

use conformance::{MIB, ROOM, conformance, contents, pattern};
use device_arena::{
    Alignment, Arena, CpuDevice, DType, Data, Device, ErrorKind, OpenClDevice, Order, Pool, Shape,
    Stream,
};
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem, retain_mem_object};
use opencl3::program::Program;

conformance!(
    #[ignore = "needs an OpenCL device"]
    by_name,
    device_arena::open("opencl:0").unwrap()
);
conformance!(
    #[ignore = "needs an OpenCL device"]
    over_a_sub_buffer,
    {
        let application = Application::new();
        let (whole, start) = (application.buffer(ROOM + MIB), application.alignment());
        // SAFETY: the region is within the buffer, which nothing else uses.
        let part = unsafe { whole.create_sub_buffer(0, start, ROOM + 4096) }.unwrap();
        OpenClDevice::builder().queue(&application.queue).wrap_buffer(part).unwrap()
    }
);

/// A context and a queue that the crate did not make. No other test waits for its queues.
struct Application {
    queue: CommandQueue,
    context: Context,
    device: opencl3::device::Device,
}

impl Application {
    fn new() -> Self {
        let device = opencl3::device::Device::new(small().context().default_device());
        let context = Context::from_device(&device).unwrap();
        Self { queue: CommandQueue::create_default(&context, 0).unwrap(), context, device }
    }

    fn open(&self) -> OpenClDevice {
        OpenClDevice::builder().queue(&self.queue).capacity(MIB).build().unwrap()
    }

    fn stream(&self) -> Stream {
        Stream::from_opencl(&CommandQueue::create_default(&self.context, 0).unwrap()).unwrap()
    }

    fn buffer(&self, len: usize) -> Buffer<u8> {
        // SAFETY: there is no host pointer.
        unsafe { Buffer::create(&self.context, CL_MEM_READ_WRITE, len, ptr::null_mut()) }.unwrap()
    }

    fn alignment(&self) -> usize {
        self.device.mem_base_addr_align().unwrap() as usize / 8
    }

    /// Holds back the later work of `stream` until the result is dropped.
    fn hold(&self, stream: &Stream) -> Gate {
        let gate = Event::new(create_user_event(self.context.get()).unwrap());
        // SAFETY: the event is alive.
        unsafe { stream.as_opencl().unwrap().enqueue_barrier_with_wait_list(&[gate.get()]) }
            .unwrap();
        Gate(gate)
    }
}

struct Gate(Event);

impl Drop for Gate {
    fn drop(&mut self) {
        set_user_event_status(self.0.get(), CL_COMPLETE).unwrap();
    }
}

fn small() -> OpenClDevice {
    OpenClDevice::builder().capacity(MIB).build().unwrap()
}

/// Queues a fill of a block through its buffer and offset.
fn fill(stream: &Stream, data: Data, len: usize, value: u8) -> Event {
    let Data::Buffer { handle, offset } = data else { panic!("{data:?} is not in a buffer") };
    let mut buffer = std::mem::ManuallyDrop::new(Buffer::<u8>::new(handle.as_ptr()));
    let queue = stream.as_opencl().unwrap();
    // SAFETY: the range is a block's.
    unsafe { queue.enqueue_fill_buffer(&mut buffer, &[value], offset, len, &[]) }.unwrap()
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_kernel_reads_a_tensor_through_its_shape_block() {
    const SOURCE: &str = "
        kernel void gather(global float *out, global const float *in, global const long *shape) {
            long rank = shape[0], rest = get_global_id(0), at = 0;
            for (long axis = rank; axis > 0; axis--) {
                at += rest % shape[axis] * shape[rank + axis];
                rest /= shape[axis];
            }
            out[get_global_id(0)] = in[at];
        }";
    let arena = Arena::new(small());
    let program = Program::create_and_build_from_source(arena.device().context(), SOURCE, "");
    let kernel = Kernel::create(&program.unwrap(), "gather").unwrap();

    let shape = Shape::with_order(DType::F32, &[2, 3], Order::ColumnMajor).unwrap();
    let descriptor = arena.shape_block(&shape).unwrap();
    let mut x = arena.tensor(shape).unwrap().typed::<f32>().unwrap();
    x.copy_from_host(&[1.0, 4.0, 2.0, 5.0, 3.0, 6.0]).unwrap();
    let y = arena.zeros::<f32>(&[2, 3]).unwrap();
    // SAFETY: the arguments are the kernel's, and `y` has one element for each work item.
    unsafe {
        let [y, x, descriptor] =
            [y.sub_buffer(), x.sub_buffer(), descriptor.sub_buffer()].map(Result::unwrap);
        ExecuteKernel::new(&kernel)
            .set_arg(&y)
            .set_arg(&x)
            .set_arg(&descriptor)
            .set_global_work_size(6)
            .enqueue_nd_range(arena.device().queue())
            .unwrap();
    }
    assert_eq!(y.to_vec().unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn every_block_is_accepted_as_a_sub_buffer() {
    let least = Application::new().alignment();
    let open =
        || OpenClDevice::builder().capacity(MIB).alignment(Alignment::new(1).unwrap()).build();
    let (arena, pool) = (Arena::new(open().unwrap()), Pool::new(open().unwrap()).unwrap());
    assert_eq!(arena.device().alignment().get(), least, "the driver counts it in bits");
    let mut kept = Vec::new();
    for len in [1, 7, 16, 127, 129, 1000, 3] {
        let block = arena.alloc(len).unwrap();
        let part = block.sub_buffer().unwrap();
        assert_eq!((part.offset().unwrap(), part.size().unwrap()), (block.offset(), len));
        kept.push(pool.alloc(len).unwrap());
        kept.last().unwrap().sub_buffer().unwrap();
    }
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_misaligned_or_empty_block_is_no_sub_buffer() {
    let arena = Arena::new(small());
    let block = arena.alloc(100).unwrap();
    for range in [1..100, 0..0] {
        let part = block.view().narrow(range).unwrap();
        assert_eq!(part.sub_buffer().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_host_block_is_no_sub_buffer() {
    let arena = Arena::new(CpuDevice::new().unwrap());
    assert_eq!(arena.alloc(8).unwrap().sub_buffer().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_borrowed_buffer_is_never_released_and_an_owned_one_once() {
    let application = Application::new();
    let buffer = application.buffer(MIB);
    let builder = OpenClDevice::builder().queue(&application.queue);
    // SAFETY: the buffer is alive, and unused.
    let device = unsafe { builder.clone().wrap_raw(buffer.get()) }.unwrap();
    assert_eq!((device.size(), buffer.reference_count().unwrap()), (MIB, 2));
    drop(device);
    assert_eq!(buffer.reference_count().unwrap(), 1);

    // SAFETY: the buffer is alive, and the new reference gets an owner.
    unsafe { retain_mem_object(buffer.get()) }.unwrap();
    let device = builder.wrap_buffer(Buffer::new(buffer.get())).unwrap();
    assert_eq!(buffer.reference_count().unwrap(), 2);
    drop(device);
    assert_eq!(buffer.reference_count().unwrap(), 1);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_device_leaves_the_applications_context_and_queue_as_they_were() {
    let application = Application::new();
    let counts = || {
        (
            application.context.reference_count().unwrap(),
            application.queue.reference_count().unwrap(),
        )
    };
    let before = counts();
    let device = application.open();
    assert_eq!(device.context().get(), application.context.get());
    assert_eq!(device.queue().get(), application.queue.get());
    assert_eq!(device.id().to_string(), "opencl:0");
    drop(device);
    assert_eq!(counts(), before);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_wrapped_sub_buffer_starts_aligned_and_keeps_within_itself() {
    let application = Application::new();
    let (whole, start) = (application.buffer(MIB), application.alignment());
    // SAFETY: the region is within the buffer, which nothing else uses.
    let part = unsafe { whole.create_sub_buffer(0, start, 65536) }.unwrap();
    let builder = OpenClDevice::builder().queue(&application.queue);
    let device = builder.alignment(Alignment::new(8192).unwrap()).wrap_buffer(part).unwrap();
    assert_eq!(device.size(), start + 65536 - 8192);
    let arena = Arena::new(device);
    assert_eq!(arena.alloc(8).unwrap().sub_buffer().unwrap().offset().unwrap(), 8192);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn what_belongs_to_another_context_is_refused() {
    let (application, arena) = (Application::new(), Arena::new(small()));
    let wrapped = OpenClDevice::builder().wrap_buffer(application.buffer(MIB));
    let used = arena.alloc(8).unwrap().use_on(&application.stream());
    let other = Arena::new(application.open());
    let copied = arena.alloc(8).unwrap().copy_from(&other.alloc(8).unwrap());
    // SAFETY: null is allowed.
    let null = unsafe { OpenClDevice::builder().wrap_raw(ptr::null_mut()) };
    for result in [wrapped.map(drop), used, copied, null.map(drop)] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
#[ignore = "needs an OpenCL device"]
fn an_out_of_order_queue_is_refused() {
    let application = Application::new();
    let unordered = CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
    let queue = CommandQueue::create_default(&application.context, unordered).unwrap();
    let error = OpenClDevice::builder().queue(&queue).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn devices_of_one_index_copy_between_themselves() {
    let (one, other) = (Arena::new(small()), Arena::new(small()));
    let (mut source, mut target) = (one.alloc(999).unwrap(), other.alloc(999).unwrap());
    source.copy_from_host(&pattern(1, 999)).unwrap();
    target.copy_from(&source).unwrap();
    assert_eq!(contents(target.view()), pattern(1, 999));
}

#[test]
#[ignore = "needs an OpenCL device"]
fn random_layouts_match_the_host() {
    layouts::random_layouts_match_the_host(small());
}

#[test]
#[ignore = "needs an OpenCL device"]
fn parts_of_one_block_copy_between_themselves() {
    let arena = Arena::new(small());
    let mut x = arena.empty::<u8>(&[10, 2]).unwrap();
    x.copy_from_host(&pattern(1, 20)).unwrap();
    let (left, mut right) = x.view_mut().split_at(1, 1).unwrap();
    right.copy_from(&left).unwrap();
    let (mut top, bottom) = x.view_mut().split_at(0, 5).unwrap();
    top.copy_from(&bottom).unwrap();
    let doubled: Vec<_> = pattern(1, 20)[10..].chunks(2).flat_map(|row| [row[0]; 2]).collect();
    assert_eq!(x.to_vec().unwrap(), doubled.repeat(2));
}

#[test]
#[ignore = "needs an OpenCL device"]
fn reuse_after_a_reset_waits_for_a_second_queue() {
    let application = Application::new();
    let (mut arena, second) = (Arena::new(application.open()), application.stream());
    let block = arena.alloc(4096).unwrap();
    block.use_on(&second).unwrap();
    let gate = application.hold(&second);
    fill(&second, block.data(), 4096, 7);
    arena.reset();

    let zeros = arena.zeros::<u8>(&[4096]).unwrap();
    application.queue.flush().unwrap();
    drop(gate);
    second.synchronize().unwrap();
    assert_eq!(zeros.to_vec().unwrap(), [0; 4096]);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_pool_does_not_hand_out_what_a_held_queue_still_uses() {
    let application = Application::new();
    let (pool, second) = (Pool::new(application.open()).unwrap(), application.stream());
    let first = pool.request().stream(&second).alloc(4096).unwrap();
    let (offset, _gate) = (first.offset(), application.hold(&second));
    fill(&second, first.data(), 4096, 7);
    drop(first);
    assert_ne!(pool.alloc(4096).unwrap().offset(), offset);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn synchronize_waits_for_every_known_queue() {
    let application = Application::new();
    let (device, second) = (application.open(), application.stream());
    let gate = application.hold(&second);
    let filled = fill(&second, device.data(), MIB, 7);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            // Time for a `synchronize` that does not wait to get ahead.
            std::thread::sleep(std::time::Duration::from_millis(50));
            drop(gate);
        });
        device.synchronize().unwrap();
        assert_eq!(filled.command_execution_status().unwrap().0, CL_COMPLETE);
    });
}

#[test]
#[ignore = "needs an OpenCL device"]
fn capacity_errors_say_what_to_do() {
    let mut device = OpenClDevice::new(0).unwrap();
    assert!(device.capacity() <= 256 * MIB && device.page_size().is_none());
    let text = device.reserve(device.capacity() + 1).unwrap_err().to_string();
    assert!(text.contains("OpenClBuilder::capacity"), "{text}");
    let text = Arena::new(small()).alloc(2 * MIB).unwrap_err().to_string();
    assert!(text.contains("larger capacity"), "{text}");

    let error = OpenClDevice::builder().capacity(usize::MAX).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("largest buffer"), "{error}");
    assert_eq!(OpenClDevice::builder().capacity(0).build().unwrap().size(), 0);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn the_device_is_listed() {
    let devices = device_arena::device::available();
    assert!(devices.iter().any(|(id, text)| id.to_string() == "opencl:0" && !text.is_empty()));
}

#[test]
fn a_missing_device_is_unavailable() {
    let error = device_arena::open("opencl:9999").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
}

/// Runs the test above where the loader finds no driver, and where the library has no functions.
#[test]
#[cfg(target_os = "linux")]
fn a_missing_driver_is_unavailable() {
    let empty = tempfile::tempdir().unwrap();
    for (variable, value) in
        [("OCL_ICD_VENDORS", empty.path()), ("OPENCL_DYLIB_PATH", "libm.so.6".as_ref())]
    {
        let mut test = std::process::Command::new(std::env::current_exe().unwrap());
        test.args(["--exact", "a_missing_device_is_unavailable"]).env(variable, value);
        let report = String::from_utf8(test.output().unwrap().stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{variable}: {report}");
    }
}
