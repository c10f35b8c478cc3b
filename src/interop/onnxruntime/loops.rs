//! Telling whether the calling thread is inside one of the runtime's parallel loops.
//!
//! An exception must not leave the body of such a loop. On a worker it ends the process. On the
//! thread that called `Run`, which takes its share of the loop, it unwinds a stack that the workers
//! still use. So knowing the thread is not enough.
//!
//! The runtime has no call that tells, and its library has no symbols. But every loop reaches its
//! body through the same few functions. A *probe*, a custom operator that runs one loop, finds them
//! as the frames that are on the stack inside its loop and not outside it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ort::sys::{
    GraphOptimizationLevel, ONNXTensorElementDataType, OrtApi, OrtCustomOp,
    OrtCustomOpInputOutputCharacteristic as Characteristic, OrtKernelContext, OrtKernelInfo,
    OrtMemType,
};
use parking_lot::Mutex;

use super::runtime::{Runtime, check, owned};
use super::stack::frames;
use crate::error::{Result, error};

const DOMAIN: &CStr = c"device_arena";
const OPERATOR: &CStr = c"Probe";
const OUTPUT: &CStr = c"y";

/// The frames that mark a parallel loop.
#[derive(Default)]
pub(super) struct Loops(Vec<usize>);

impl Loops {
    /// Runs the probe, in a session of its own for each way that the runtime shares out a loop.
    pub fn find(runtime: Runtime<'_>) -> Result<Self> {
        Ok(Self([probe(runtime, c"0")?, probe(runtime, c"4")?].concat()))
    }

    /// This walks the stack, so it is for the rare request that the pool has refused.
    pub fn has_this_thread(&self) -> bool {
        frames().iter().any(|frame| self.0.contains(frame))
    }
}

#[repr(C)]
struct Probe {
    table: OrtCustomOp,
    api: &'static OrtApi,
    /// The thread that calls `Run`.
    caller: ThreadId,
    /// The frames of that thread inside the loop, and then only those that it lacks outside.
    marks: Mutex<Vec<usize>>,
    has_looked: AtomicBool,
}

/// The frames that mark a loop in a session with this `session.dynamic_block_base`.
fn probe(Runtime { api, environment }: Runtime<'_>, block_base: &CStr) -> Result<Vec<usize>> {
    let table = OrtCustomOp {
        // The first version of the table that has every function that the runtime insists on.
        version: 14,
        CreateKernel: Some(create_kernel),
        GetName: Some(name),
        GetExecutionProviderType: Some(on_the_cpu),
        GetInputType: Some(float),
        GetInputTypeCount: Some(count::<0>),
        GetOutputType: Some(float),
        GetOutputTypeCount: Some(count::<1>),
        KernelCompute: Some(compute),
        KernelDestroy: Some(destroy_kernel),
        GetInputCharacteristic: Some(required),
        GetOutputCharacteristic: Some(required),
        GetInputMemoryType: Some(default_memory),
        GetVariadicInputMinArity: Some(one),
        GetVariadicInputHomogeneity: Some(one),
        GetVariadicOutputMinArity: Some(one),
        GetVariadicOutputHomogeneity: Some(one),
        // SAFETY: the other fields are optional functions.
        ..unsafe { std::mem::zeroed() }
    };
    let (marks, has_looked) = Default::default();
    let probe = Probe { table, api, caller: thread::current().id(), marks, has_looked };
    let (model, key) = (model(), c"session.dynamic_block_base");
    // SAFETY: each call is as the runtime's header describes it. The objects are released in the
    // reverse of this order, and all before the probe.
    unsafe {
        let create = |out| (api.CreateCustomOpDomain)(DOMAIN.as_ptr(), out);
        let domain = owned(api, create, api.ReleaseCustomOpDomain)?;
        check(api, (api.CustomOpDomain_Add)(*domain, (&raw const probe).cast()))?;

        let options = owned(api, |out| (api.CreateSessionOptions)(out), api.ReleaseSessionOptions)?;
        check(api, (api.AddCustomOpDomain)(*options, *domain))?;
        check(api, (api.SetIntraOpNumThreads)(*options, 2))?;
        check(api, (api.AddSessionConfigEntry)(*options, key.as_ptr(), block_base.as_ptr()))?;
        // A node without inputs would otherwise be folded into a constant, with no threads.
        let unoptimised = GraphOptimizationLevel::ORT_DISABLE_ALL;
        check(api, (api.SetSessionGraphOptimizationLevel)(*options, unoptimised))?;

        let (bytes, len) = (model.as_ptr().cast(), model.len());
        let create = |out| (api.CreateSessionFromArray)(environment, bytes, len, *options, out);
        let session = owned(api, create, api.ReleaseSession)?;
        let run = |out| {
            (api.Run)(*session, ptr::null(), ptr::null(), ptr::null(), 0, &OUTPUT.as_ptr(), 1, out)
        };
        owned(api, run, api.ReleaseValue)?;
    }
    let marks = probe.marks.into_inner();
    if marks.is_empty() {
        return Err(error!(System, "the stack shows no sign of a parallel loop"));
    }
    Ok(marks)
}

/// An ONNX model whose only node is the probe.
fn model() -> Vec<u8> {
    // Protobuf's fields, by their numbers in `onnx.proto`. Each is shorter than 128 bytes.
    let number = |field: u8, value: u8| vec![field << 3, value];
    let bytes = |field: u8, bytes: &[u8]| [&[field << 3 | 2, bytes.len() as u8], bytes].concat();
    let text = |field, text: &CStr| bytes(field, text.to_bytes());
    let message = |field, parts: &[Vec<u8>]| bytes(field, &parts.concat());

    let node = message(1, &[text(2, OUTPUT), text(4, OPERATOR), text(7, DOMAIN)]);
    let float_tensor = message(2, &[message(1, &[number(1, 1)])]);
    let output = message(12, &[text(1, OUTPUT), float_tensor]);
    let graph = message(7, &[node, text(2, OPERATOR), output]);
    let import = |domain, version| message(8, &[text(1, domain), number(2, version)]);
    let format_version = number(1, 8);
    [format_version, graph, import(c"", 17), import(DOMAIN, 1)].concat()
}

unsafe extern "system" fn compute(kernel: *mut c_void, context: *mut OrtKernelContext) {
    /// Enough turns that the workers cannot take them all at once.
    const TURNS: usize = 64;
    // SAFETY: the kernel is the probe.
    let Probe { api, marks, .. } = unsafe { &*kernel.cast::<Probe>() };
    let mut output = ptr::null_mut();
    // SAFETY: the context is this call's, `look` takes the probe, and the output is a scalar.
    // A failure of either call shows in the result of the probe.
    unsafe {
        let _ = check(api, (api.KernelContext_ParallelFor)(context, look, TURNS, 0, kernel));
        let _ = check(api, (api.KernelContext_GetOutput)(context, 0, &0, 0, &mut output));
    }
    let outside = frames();
    marks.lock().retain(|frame| !outside.contains(frame));
}

/// The body of the probe's loop.
unsafe extern "C" fn look(probe: *mut c_void, _turn: usize) {
    // SAFETY: `compute` passes the probe.
    let probe = unsafe { &*probe.cast::<Probe>() };
    if thread::current().id() == probe.caller {
        if !probe.has_looked.swap(true, Ordering::Relaxed) {
            *probe.marks.lock() = frames();
        }
        return;
    }
    // A worker holds back, so that a turn is left for the caller.
    let started = Instant::now();
    while !probe.has_looked.load(Ordering::Relaxed) && started.elapsed() < Duration::from_secs(1) {
        thread::yield_now();
    }
}

extern "system" fn create_kernel(
    probe: *const OrtCustomOp,
    _: *const OrtApi,
    _: *const OrtKernelInfo,
) -> *mut c_void {
    probe.cast_mut().cast()
}

extern "system" fn destroy_kernel(_: *mut c_void) {}

extern "system" fn name(_: *const OrtCustomOp) -> *const c_char {
    OPERATOR.as_ptr()
}

extern "system" fn on_the_cpu(_: *const OrtCustomOp) -> *const c_char {
    ptr::null()
}

extern "system" fn float(_: *const OrtCustomOp, _index: usize) -> ONNXTensorElementDataType {
    ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
}

extern "system" fn count<const N: usize>(_: *const OrtCustomOp) -> usize {
    N
}

extern "system" fn required(_: *const OrtCustomOp, _index: usize) -> Characteristic {
    Characteristic::INPUT_OUTPUT_REQUIRED
}

extern "system" fn default_memory(_: *const OrtCustomOp, _index: usize) -> OrtMemType {
    OrtMemType::OrtMemTypeDefault
}

extern "system" fn one(_: *const OrtCustomOp) -> c_int {
    1
}
