//! Builds, loads and controls the CUDA stand-in of `tests/cuda/stand_in`. Linux only.
//!
//! A test starts with `let driver = StandIn::start();`, and then uses the crate and cudarc as on a
//! GPU.

#![allow(dead_code)]

pub mod kernels;

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::CUresult;
use libloading::Library;

/// Builds the stand-in if it is out of date, and gives the folder of its `libcuda.so`.
pub fn directory() -> &'static Path {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
        // The benchmarks' package, one folder down, includes this file too.
        let root = env!("CARGO_MANIFEST_DIR").trim_end_matches("/benches");
        let script = format!("{root}/tests/cuda/stand_in/build");
        let status = Command::new("sh").arg(script).arg(&directory).status().unwrap();
        assert!(status.success(), "cannot build the CUDA stand-in");
        directory
    });
    &DIRECTORY
}

/// Pinned memory through GPU 0, on any driver.
pub fn pinned(capacity: usize) -> device_arena::Result<device_arena::PinnedDevice> {
    // SAFETY: no test gives a slice of it to cudarc.
    unsafe { device_arena::PinnedDevice::new(0, capacity) }
}

/// A fresh driver, which one test has to itself: others wait in `start`.
///
/// Dropping it fails the test if anything was leaked, work raced or a rule of the driver was broken,
/// so it is declared before whatever uses the driver.
pub struct StandIn(MutexGuard<'static, Library>);

impl StandIn {
    pub fn start() -> Self {
        static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
            // SAFETY: the stand-in has no initialisers.
            Mutex::new(unsafe { Library::new(directory().join("libcuda.so")) }.unwrap())
        });
        let driver = Self(LIBRARY.lock().unwrap_or_else(PoisonError::into_inner));
        driver.reset();
        driver
    }

    /// Forgets every object, count and option, and with them any leak.
    pub fn reset(&self) {
        // SAFETY: the type is that of `stand_in.h`.
        unsafe { self.function::<extern "C" fn()>("stand_in_reset")() }
    }

    /// Sets one of the options that `stand_in.h` lists.
    pub fn set(&self, option: &str, value: usize) {
        let option = CString::new(option).unwrap();
        // SAFETY: the type is that of `stand_in.h`.
        let set = unsafe { self.function::<extern "C" fn(*const c_char, usize)>("stand_in_set") };
        set(option.as_ptr(), value);
    }

    /// Makes the `nth` call from now fail, counting from 1: of `function`, or of any. 0 cancels.
    pub fn fail(&self, function: Option<&str>, nth: u64, code: CUresult) {
        let function = function.map(|name| CString::new(name).unwrap());
        // SAFETY: the type is that of `stand_in.h`.
        let fail =
            unsafe { self.function::<extern "C" fn(*const c_char, u64, u32)>("stand_in_fail") };
        fail(function.as_deref().map_or(ptr::null(), CStr::as_ptr), nth, code as u32);
    }

    /// Cancels `fail`, and names the function that it hit.
    pub fn stop_failing(&self) -> Option<String> {
        let failed = self.report("failed");
        self.fail(None, 0, CUresult::CUDA_SUCCESS);
        (!failed.is_empty()).then_some(failed)
    }

    /// Counts `calls`, the calls of one function such as `cuMemMap`, `bytes`, or another of the
    /// things that `stand_in.h` lists.
    pub fn count(&self, what: &str) -> usize {
        let what = CString::new(what).unwrap();
        // SAFETY: the type is that of `stand_in.h`.
        unsafe {
            self.function::<extern "C" fn(*const c_char) -> usize>("stand_in_count")(what.as_ptr())
        }
    }

    /// Runs all queued work, and lists what has not been freed.
    pub fn leaks(&self) -> String {
        self.report("leaks")
    }

    /// Takes the list of broken rules.
    pub fn misuse(&self) -> String {
        self.report("misuse")
    }

    /// Takes the list of accesses to the same memory that nothing ordered.
    pub fn races(&self) -> String {
        self.report("races")
    }

    fn report(&self, what: &str) -> String {
        type Report = extern "C" fn(*const c_char) -> *const c_char;
        let what = CString::new(what).unwrap();
        // SAFETY: the type is that of `stand_in.h`, and the text lasts until the next report.
        let text =
            unsafe { CStr::from_ptr(self.function::<Report>("stand_in_report")(what.as_ptr())) };
        text.to_string_lossy().into_owned()
    }

    /// # Safety
    /// `F` is the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller's promise. The library is never unloaded.
        *unsafe { self.0.get::<F>(name) }.unwrap()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.leaks(), "", "leaked");
            assert_eq!(self.misuse(), "", "the driver was misused");
            assert_eq!(self.races(), "", "work raced");
        }
    }
}
