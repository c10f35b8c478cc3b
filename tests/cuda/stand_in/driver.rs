//! The driver's state, and what every call goes through.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use crate::capture::Capture;
use crate::foreign::Module;
use crate::graph::Graph;
use crate::memory::Memory;
use crate::races::Detector;
use crate::streams::{Event, Stream};
use crate::user_objects::UserObject;

pub type Code = u32;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const STUB_LIBRARY: Code = 34;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const INVALID_HANDLE: Code = 400;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const ILLEGAL_ADDRESS: Code = 700;
pub const NOT_SUPPORTED: Code = 801;
pub const CAPTURE_UNSUPPORTED: Code = 900;
pub const CAPTURE_INVALIDATED: Code = 901;
pub const CAPTURE_MERGE: Code = 902;
pub const CAPTURE_UNMATCHED: Code = 903;
pub const CAPTURE_UNJOINED: Code = 904;
pub const CAPTURE_ISOLATION: Code = 905;
pub const CAPTURE_IMPLICIT: Code = 906;
pub const CAPTURED_EVENT: Code = 907;

pub type Outcome<T = ()> = Result<T, Code>;

/// The process that called `cuInit`, or 0.
pub static STARTED_IN: AtomicU32 = AtomicU32::new(0);

pub struct Options {
    pub gpus: usize,
    /// Bytes on each GPU.
    pub memory: usize,
    /// Bytes that can be reserved in all.
    pub addresses: usize,
    pub granularity: usize,
    pub virtual_memory: bool,
    /// Whether the GPUs can reach each other's memory, export it, and use it for RDMA.
    pub sharing: bool,
    /// Whether the GPUs share the system's memory, of which they then report none as free.
    pub integrated: bool,
    /// Whether this poses as the toolkit's stub library.
    pub stub: bool,
    /// Whether mapping memory needs the relaxed mode during a capture. `cuda.h` does not say, and
    /// PyTorch's expandable segments do without.
    pub careful_mapping: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            gpus: 2,
            memory: 16 << 30,
            addresses: 16 << 40,
            granularity: 2 << 20,
            virtual_memory: true,
            sharing: true,
            integrated: false,
            stub: false,
            careful_mapping: true,
        }
    }
}

pub struct Fault {
    /// The function whose calls count, or all.
    pub function: Option<String>,
    /// Calls that still succeed.
    pub after: u64,
    pub code: Code,
}

#[derive(Default)]
pub struct Driver {
    pub options: Options,
    pub calls: BTreeMap<&'static str, u64>,
    pub fault: Option<Fault>,
    /// The function that the fault hit.
    pub failed: &'static str,
    /// The error of work that faulted, which every later call for work or memory gives too.
    pub sticky: Option<Code>,
    /// Every breach of the driver's rules.
    pub misuse: Vec<String>,
    /// The last text given to the caller.
    pub text: CString,
    /// References to each GPU's primary context.
    pub retained: BTreeMap<usize, usize>,
    pub memory: Memory,
    pub streams: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Event>,
    pub captures: BTreeMap<usize, Capture>,
    /// Graphs and executable graphs.
    pub graphs: BTreeMap<usize, Arc<Graph>>,
    pub races: Detector,
    pub modules: BTreeMap<usize, Module>,
    /// For each kernel that is not the stand-in's own, which of its arguments have 64 bits.
    pub foreign_kernels: BTreeMap<usize, Vec<usize>>,
    /// The user objects that no graph has yet.
    pub user_objects: BTreeMap<usize, UserObject>,
    pub resets: usize,
    pub handles: usize,
}

impl Driver {
    pub fn lock() -> MutexGuard<'static, Self> {
        static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
        let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
        let repeats = crate::capture::forget_answers();
        *driver.calls.entry("cuStreamIsCapturing").or_default() += repeats;
        driver
    }

    pub fn new_handle(&mut self) -> usize {
        self.handles += 1;
        0x1000 + 16 * self.handles
    }

    fn injected(&mut self, function: &'static str) -> Outcome {
        let Some(fault) = &mut self.fault else { return Ok(()) };
        if fault.function.as_ref().is_some_and(|name| name != function) {
            return Ok(());
        }
        if fault.after > 0 {
            fault.after -= 1;
            return Ok(());
        }
        let code = fault.code;
        (self.fault, self.failed) = (None, function);
        Err(code)
    }
}

/// A number that no other thread has had.
pub fn this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(1);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

pub fn require(condition: bool, code: Code) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

/// Counts the call, fails it if that was asked for, and notes whether its caller broke a rule.
pub fn enter(function: &'static str, body: impl FnOnce(&mut Driver) -> Outcome) -> Code {
    // Before the lock, which a forked child may have inherited locked.
    let process = STARTED_IN.load(Ordering::Relaxed);
    if process != std::process::id() && (process != 0 || function != "cuInit") {
        return NOT_INITIALIZED;
    }
    let mut driver = Driver::lock();
    *driver.calls.entry(function).or_default() += 1;
    let without_context = ["cuInit", "cuGet", "cuDevice", "cuCtxGet", "cuCtxSet", "cuThread"];
    let needs_context = || !without_context.iter().any(|start| function.starts_with(start));
    if let Some(code) = driver.sticky.filter(|_| needs_context()) {
        return code;
    }
    if let Err(code) = driver.injected(function) {
        // Waiting for a stream fails because its work did, so none of that work is left to run.
        if function == "cuStreamSynchronize" {
            let _ = body(&mut driver);
        }
        return code;
    }
    let Err(code) = body(&mut driver) else { return 0 };
    let answers = [OUT_OF_MEMORY, STUB_LIBRARY, NO_DEVICE, NOT_READY, ILLEGAL_ADDRESS];
    if !answers.contains(&code) && (function, code) != ("cuStreamIsCapturing", CAPTURE_IMPLICIT) {
        driver.misuse.push(format!("{function} was refused with code {code}"));
    }
    code
}

/// Exports driver functions. Each body has the locked state, and gives an `Outcome`.
macro_rules! export {
    ($(fn $name:ident($driver:pat $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $crate::driver::Code {
            $crate::driver::enter(stringify!($name), |$driver| {
                $body;
                Ok(())
            })
        }
    )*};
}
pub(crate) use export;
