//! Status codes, and each thread's last error.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use device_arena::{ErrorKind, Result};

/// What a call came to. Later versions may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::upper_case_acronyms)]
pub enum da_status {
    DA_OK = 0,
    /// A null, malformed or foreign argument.
    DA_INVALID_INPUT = 1,
    /// A size is too large to represent, or a recording too long.
    DA_OVERFLOW = 2,
    /// The request does not fit the limit, the capacity or the system's memory.
    DA_OUT_OF_MEMORY = 3,
    /// The back end is not compiled in, or its driver or device is missing.
    DA_UNAVAILABLE = 4,
    /// Not possible while a stream is being captured into a graph.
    DA_CAPTURING = 5,
    /// The operating system or a driver refused a call.
    DA_SYSTEM = 6,
    /// It is proven that no plan fits the capacity.
    DA_CANNOT_FIT = 7,
    /// No plan that fits was found in time. One may exist.
    DA_TIMED_OUT = 8,
    /// A bug in this library.
    DA_INTERNAL = 9,
}

/// `error!(Kind, "format", ..)` makes an `Error`.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        device_arena::Error::new(device_arena::ErrorKind::$kind, format!($($message)*))
    };
}
pub(super) use error;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());
thread_local!(static IS_TEMPORARY: Cell<bool> = const { Cell::new(false) });

/// The message of this thread's last failed call, or "". Valid until its next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn da_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// 1 if this thread's last failed call was refused only for now, and may be served once others have
/// freed their memory. 0 if it could never fit, and after any status but DA_OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn da_last_error_is_temporary() -> c_int {
    IS_TEMPORARY.get().into()
}

/// Runs the body of a C function, and lets no panic out.
pub(super) fn guarded(body: impl FnOnce() -> Result<()>) -> da_status {
    use da_status::*;
    let (status, message, is_temporary) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return DA_OK,
        Ok(Err(error)) => {
            let status = match error.kind() {
                ErrorKind::InvalidInput | ErrorKind::NotHostMemory | ErrorKind::OffPlan => {
                    DA_INVALID_INPUT
                }
                ErrorKind::Overflow => DA_OVERFLOW,
                ErrorKind::OutOfMemory => DA_OUT_OF_MEMORY,
                ErrorKind::Unavailable => DA_UNAVAILABLE,
                ErrorKind::Capturing => DA_CAPTURING,
                ErrorKind::System | ErrorKind::Io => DA_SYSTEM,
                ErrorKind::CannotFit => DA_CANNOT_FIT,
                ErrorKind::TimedOut => DA_TIMED_OUT,
                // Such as `ScopeOpen`, which no C function can meet.
                _ => DA_INTERNAL,
            };
            (status, error.to_string(), error.is_temporary())
        }
        Err(_) => (DA_INTERNAL, "device-arena panicked; see the standard error".to_owned(), false),
    };
    IS_TEMPORARY.set(is_temporary);
    // A thread's destructors may call in after its own storage has gone.
    let _ = LAST_ERROR.try_with(|text| text.replace(CString::new(message).unwrap_or_default()));
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_stops_at_the_boundary_and_its_text_on_its_thread() {
        // SAFETY: the text is valid until this thread's next failure.
        let last =
            || unsafe { std::ffi::CStr::from_ptr(da_last_error()) }.to_str().unwrap().to_owned();
        assert_eq!(guarded(|| panic!("a bug")), da_status::DA_INTERNAL);
        assert!(last().contains("panicked"));
        assert_eq!(std::thread::spawn(last).join().unwrap(), "");
    }
}
