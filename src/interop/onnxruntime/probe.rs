//! A custom operator that runs loops in ONNX Runtime, and notes the stack inside and outside them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ort::sys::{
    GraphOptimizationLevel, ONNXTensorElementDataType, OrtApi, OrtCustomOp,
    OrtCustomOpInputOutputCharacteristic as Characteristic, OrtKernelContext, OrtKernelInfo,
    OrtMemType,
};
use parking_lot::{Condvar, Mutex};

use super::runtime::{Runtime, check, owned};
use super::stack::frames;
use crate::error::Result;

const DOMAIN: &CStr = c"device_arena";
const OPERATOR: &CStr = c"Probe";
const OUTPUT: &CStr = c"y";

/// How long the loop waits for a second thread. Only a runtime that starts none takes so long.
const PATIENCE: Duration = Duration::from_secs(10);

/// The stack's frames as seen from four places. One that the probe never got to is empty.
#[derive(Clone, Default)]
pub(super) struct Stacks {
    /// In the operator, outside any loop.
    pub outside: Vec<usize>,
    /// In a loop of one turn, which the runtime does not share between threads.
    pub serial: Vec<usize>,
    /// In a parallel loop, on the thread that called `Run`.
    pub caller: Vec<usize>,
    /// In the same loop, on another thread.
    pub worker: Vec<usize>,
}

#[repr(C)]
struct Probe {
    table: OrtCustomOp,
    api: &'static OrtApi,
    /// The thread that calls `Run`.
    caller: ThreadId,
    stacks: Mutex<Stacks>,
    has_looked: Condvar,
    deadline: Instant,
}

/// Runs the probe in a session of two threads, with this `session.dynamic_block_base`.
pub(super) fn run(Runtime { api, environment }: Runtime<'_>, block_base: &CStr) -> Result<Stacks> {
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
    let (caller, deadline) = (thread::current().id(), Instant::now() + PATIENCE);
    let (stacks, has_looked) = Default::default();
    let probe = Probe { table, api, caller, stacks, has_looked, deadline };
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
    Ok(probe.stacks.into_inner())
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
    /// Enough turns that one thread cannot take them all at once.
    const TURNS: usize = 64;
    // SAFETY: the kernel is the probe.
    let Probe { api, stacks, .. } = unsafe { &*kernel.cast::<Probe>() };
    let mut output = ptr::null_mut();
    // SAFETY: the context is this call's, `look` takes the probe, and the output is a scalar.
    // A failure of any call shows in the result of the probe.
    unsafe {
        for turns in [1, TURNS] {
            let _ = check(api, (api.KernelContext_ParallelFor)(context, look, turns, 0, kernel));
        }
        let _ = check(api, (api.KernelContext_GetOutput)(context, 0, &0, 0, &mut output));
    }
    stacks.lock().outside = frames();
}

/// The body of both loops, so that its own frames are no sign of the parallel one.
unsafe extern "C" fn look(probe: *mut c_void, _turn: usize) {
    // SAFETY: `compute` passes the probe.
    let probe = unsafe { &*probe.cast::<Probe>() };
    let (here, mut stacks) = (frames(), probe.stacks.lock());
    if stacks.serial.is_empty() {
        stacks.serial = here;
        return;
    }
    if thread::current().id() == probe.caller {
        stacks.caller = here;
    } else {
        stacks.worker = here;
    }
    // Each thread holds on to its turn until the other has had one.
    probe.has_looked.notify_all();
    let is_alone = |stacks: &mut Stacks| stacks.caller.is_empty() || stacks.worker.is_empty();
    probe.has_looked.wait_while_until(&mut stacks, is_alone, probe.deadline);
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
