//! A library that passes OpenCL's calls on to the real one, and watches them. It counts them, fails
//! the one that a test asks it to, and notes what the specification leaves undefined.
//!
//! `watched.rs` builds it by itself, and names it in `OPENCL_DYLIB_PATH`. Every argument of these
//! functions is an integer or a pointer, so each is passed on as a word.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

const OUT_OF_HOST_MEMORY: c_int = -6;

struct Watch {
    calls: usize,
    /// The number of the call to fail.
    failing: usize,
    failed_a_release: bool,
    /// References taken, less those given up.
    references: isize,
    /// The parent, the start and the end of each sub-buffer.
    regions: BTreeMap<usize, (usize, usize, usize)>,
    /// The queue, the region and whether it is written, for each command since the last report.
    uses: Vec<(usize, (usize, usize, usize), bool)>,
    /// The buffers given to the last kernel: the first is written, and the second read.
    arguments: [usize; 2],
}

static WATCH: Mutex<Watch> = Mutex::new(Watch {
    calls: 0,
    failing: 0,
    failed_a_release: false,
    references: 0,
    regions: BTreeMap::new(),
    uses: Vec::new(),
    arguments: [0; 2],
});

impl Watch {
    /// Notes a call that succeeded. `made` is the object that it gave, if it makes one.
    unsafe fn note(&mut self, name: &str, arguments: &[usize], made: usize) {
        let gives_event = name.starts_with("clEnqueue") && arguments.last() != Some(&0);
        self.references += isize::from(made != 0 || gives_event || name.starts_with("clRetain"));
        self.references -= isize::from(name.starts_with("clRelease"));
        let (written, read) = match (name, arguments) {
            ("clCreateBuffer", _) => return self.regions.retain(|&old, _| old != made),
            ("clCreateSubBuffer", &[parent, _, _, region, ..]) => {
                let [start, len] = *(region as *const [usize; 2]);
                self.regions.insert(made, (parent, start, start + len));
                return;
            }
            ("clSetKernelArg", &[_, index, _, value]) if matches!(index as u32, 0 | 2) => {
                return self.arguments[index as u32 as usize / 2] = *(value as *const usize);
            }
            ("clEnqueueFillBuffer" | "clEnqueueWriteBuffer", _) => (arguments[1], 0),
            ("clEnqueueReadBuffer", _) => (0, arguments[1]),
            ("clEnqueueCopyBuffer", _) => (arguments[2], arguments[1]),
            ("clEnqueueNDRangeKernel", _) => self.arguments.into(),
            _ => return,
        };
        for (buffer, writes) in [(written, true), (read, false)].into_iter().filter(|it| it.0 != 0)
        {
            let region = self.regions.get(&buffer).copied().unwrap_or((buffer, 0, usize::MAX));
            self.uses.push((arguments[0], region, writes));
        }
    }
}

/// Counts a call, and makes it unless it is the one to fail.
unsafe fn pass(name: &str, arguments: &[usize], call: impl FnOnce(*mut c_void) -> usize) -> usize {
    // These give an object, and put their status where their last argument points.
    let makes = name.starts_with("clCreate");
    let mut watch = WATCH.lock().unwrap();
    watch.calls += 1;
    if watch.calls == watch.failing {
        watch.failed_a_release = name.starts_with("clRelease");
        if !makes {
            return OUT_OF_HOST_MEMORY as usize;
        }
        *(arguments[arguments.len() - 1] as *mut c_int) = OUT_OF_HOST_MEMORY;
        return 0;
    }
    drop(watch);
    let library = dlopen(c"libOpenCL.so.1".as_ptr(), 2);
    let result = call(dlsym(library, format!("{name}\0").as_ptr().cast()));
    if if makes { result != 0 } else { result as c_int == 0 } {
        WATCH.lock().unwrap().note(name, arguments, if makes { result } else { 0 });
    }
    result
}

macro_rules! watch {
    ($($name:ident($($argument:ident)*))*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: usize),*) -> usize {
            pass(stringify!($name), &[$($argument),*], |real| {
                let real: extern "C" fn($($argument: usize),*) -> usize = std::mem::transmute(real);
                real($($argument),*)
            })
        }
    )*};
}

watch! {
    clGetPlatformIDs(a b c) clGetDeviceIDs(a b c d e) clGetDeviceInfo(a b c d e)
    clCreateContext(a b c d e f) clRetainContext(a) clReleaseContext(a)
    clCreateCommandQueue(a b c d) clGetCommandQueueInfo(a b c d e)
    clRetainCommandQueue(a) clReleaseCommandQueue(a) clFlush(a) clFinish(a)
    clCreateBuffer(a b c d e) clCreateSubBuffer(a b c d e) clGetMemObjectInfo(a b c d e)
    clRetainMemObject(a) clReleaseMemObject(a)
    clCreateProgramWithSource(a b c d e) clBuildProgram(a b c d e f) clReleaseProgram(a)
    clCreateKernel(a b c) clSetKernelArg(a b c d) clReleaseKernel(a)
    clEnqueueReadBuffer(a b c d e f g h i) clEnqueueWriteBuffer(a b c d e f g h i)
    clEnqueueFillBuffer(a b c d e f g h i) clEnqueueCopyBuffer(a b c d e f g h i)
    clEnqueueNDRangeKernel(a b c d e f g h i)
    clEnqueueMarkerWithWaitList(a b c d) clEnqueueBarrierWithWaitList(a b c d)
    clGetEventInfo(a b c d e) clWaitForEvents(a b) clReleaseEvent(a)
}

/// Makes the `nth` call from now fail, or none for 0.
#[unsafe(no_mangle)]
extern "C" fn watcher_fail(nth: usize) {
    let mut watch = WATCH.lock().unwrap();
    watch.failing = if nth == 0 { 0 } else { watch.calls + nth };
}

/// The calls so far, the references held, whether a release was failed, and the *clashes*: commands
/// that wrote a buffer, or a sub-buffer, that overlaps one that another queue used. The last two
/// count from the report before.
#[unsafe(no_mangle)]
unsafe extern "C" fn watcher_report(report: *mut [isize; 4]) {
    let mut watch = WATCH.lock().unwrap();
    let uses = std::mem::take(&mut watch.uses);
    let clashes = uses.iter().filter(|&&(queue, (parent, start, end), writes)| {
        writes
            && uses.iter().any(|&(other, (same, from, to), _)| {
                other != queue && same == parent && from < end && start < to
            })
    });
    let failed_a_release = std::mem::take(&mut watch.failed_a_release).into();
    *report = [watch.calls as isize, watch.references, failed_a_release, clashes.count() as isize];
}
