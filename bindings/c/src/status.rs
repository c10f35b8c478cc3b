//! Status codes, and each thread's last error.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use device_arena::{Error, ErrorKind, Result};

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
    /// The pool, or the pool of the block or the cache, is asleep.
    DA_ASLEEP = 10,
}

/// `error!(Kind, "format", ..)` makes an `Error`.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        device_arena::Error::new(device_arena::ErrorKind::$kind, format!($($message)*))
    };
}
pub(super) use error;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());
thread_local!(static LAST_FIGURES: Cell<Figures> = const { Cell::new(Figures::NONE) });

/// What an error tells besides its message.
#[derive(Clone, Copy)]
struct Figures {
    requested: usize,
    live: usize,
    limit: usize,
    is_temporary: bool,
}

impl Figures {
    const NONE: Self = Self { requested: 0, live: 0, limit: 0, is_temporary: false };

    fn of(error: &Error) -> Self {
        Self {
            requested: error.requested().unwrap_or(0),
            live: error.live().unwrap_or(0),
            limit: error.limit().unwrap_or(0),
            is_temporary: error.is_temporary(),
        }
    }
}

/// The message of this thread's last failed call, or "". Valid until its next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn da_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// 1 if this thread's last failed call was refused only for now, and may be served once others have
/// freed their memory. 0 if it could never fit, and after any status but DA_OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn da_last_error_is_temporary() -> c_int {
    LAST_FIGURES.get().is_temporary.into()
}

/// After DA_OUT_OF_MEMORY, the bytes that this thread's last failed call asked for. Otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn da_last_error_requested() -> usize {
    LAST_FIGURES.get().requested
}

/// After DA_OUT_OF_MEMORY from an arena or a pool, the bytes that were live. Otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn da_last_error_live() -> usize {
    LAST_FIGURES.get().live
}

/// After DA_OUT_OF_MEMORY, the limit if that is what ran out. 0 if the device's addresses or the
/// system's memory did, and after any other status.
#[unsafe(no_mangle)]
pub extern "C" fn da_last_error_limit() -> usize {
    LAST_FIGURES.get().limit
}

/// Runs the body of a C function, and lets no panic out.
pub(super) fn guarded(body: impl FnOnce() -> Result<()>) -> da_status {
    use da_status::*;
    let (status, message, figures) = match catch_unwind(AssertUnwindSafe(body)) {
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
                ErrorKind::Asleep => DA_ASLEEP,
                // Such as `ScopeOpen`, which no C function can meet.
                _ => DA_INTERNAL,
            };
            (status, error.to_string(), Figures::of(&error))
        }
        Err(_) => {
            (DA_INTERNAL, "device-arena panicked; see the standard error".to_owned(), Figures::NONE)
        }
    };
    LAST_FIGURES.set(figures);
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
