//! The library's warnings, which are `tracing` events, for a callback.
//!
//! A C library has a copy of `tracing` to itself, so the subscriber that this installs is no other
//! code's. Only Cargo's archive can come to share that copy with a Rust program. So nothing is
//! installed until a callback is set, and a subscriber that is there already stays.
//!
//! A warning takes no lock here, since it can come from a thread that a fork is waiting for.

use std::ffi::{CString, c_char, c_void};
use std::fmt::{self, Write};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::status::{da_status, error, guarded};

/// Later versions may add levels.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum da_log_level {
    /// The library was misused where it has no status to give, as by a wrong free of ONNX Runtime's.
    DA_LOG_ERROR = 0,
    /// A request was refused, memory was kept or leaked, or a slower way was taken.
    DA_LOG_WARNING = 1,
}

/// `message` is UTF-8, may have several lines, and is valid until the callback returns.
pub type da_log_callback =
    Option<unsafe extern "C" fn(context: *mut c_void, level: da_log_level, message: *const c_char)>;

/// What one call of `da_set_log_callback` gave. It is never freed, since another thread may be
/// reading it.
struct Listener {
    callback: da_log_callback,
    context: *mut c_void,
    /// So that a leak checker finds the earlier ones.
    replaced: AtomicPtr<Listener>,
}

static LISTENER: AtomicPtr<Listener> = AtomicPtr::new(ptr::null_mut());

/// Sets the process's one callback for warnings; null removes it. Without one, nothing is printed.
///
/// It runs on any thread, on several at once, and in the middle of a call of this library. So it must
/// not call the library, throw, or wait for a thread that may be in such a call. `context` may be
/// null; it must last until the callback is replaced, and the calls that had begun by then have ended.
///
/// The status is DA_UNAVAILABLE if a Rust program shares the crate `tracing` with this library, and
/// has given it a subscriber. That subscriber gets the warnings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_set_log_callback(
    callback: da_log_callback,
    context: *mut c_void,
) -> da_status {
    static IS_SUBSCRIBED: OnceLock<bool> = OnceLock::new();
    guarded(|| {
        let subscribe = || tracing::subscriber::set_global_default(Forwarder).is_ok();
        if callback.is_some() && !IS_SUBSCRIBED.get_or_init(subscribe) {
            return Err(error!(
                Unavailable,
                "the program has a subscriber of `tracing` already, which gets the warnings"
            ));
        }
        let listener = Listener { callback, context, replaced: AtomicPtr::default() };
        let listener: &Listener = Box::leak(Box::new(listener));
        let replaced = LISTENER.swap(ptr::from_ref(listener).cast_mut(), SeqCst);
        listener.replaced.store(replaced, SeqCst);
        Ok(())
    })
}

struct Forwarder;

impl Subscriber for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() <= Level::WARN
            && metadata.target().starts_with("device_arena")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        // SAFETY: a listener is never freed, and only its atomic field ever changes.
        let listener = unsafe { LISTENER.load(SeqCst).as_ref() };
        let Some(&Listener { callback: Some(callback), context, .. }) = listener else { return };
        let level = match *event.metadata().level() {
            Level::ERROR => da_log_level::DA_LOG_ERROR,
            _ => da_log_level::DA_LOG_WARNING,
        };
        let mut text = Text::default();
        event.record(&mut text);
        // SAFETY: the contract of `da_set_log_callback`.
        unsafe { callback(context, level, text.finish().as_ptr()) }
    }

    // No span is enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// An event as text: `message: error; field=value; field=value`.
#[derive(Default)]
struct Text {
    message: String,
    fields: String,
}

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // Writing to a `String` cannot fail.
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            "error" => write!(self.fields, ": {value:?}"),
            name => write!(self.fields, "; {name}={value:?}"),
        };
    }
}

impl Text {
    fn finish(self) -> CString {
        let text = self.message + self.fields.trim_end();
        CString::new(text.replace('\0', "\\0")).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use device_arena::{CpuDevice, Pool};

    use super::*;

    static HEARD_BY_THE_PROGRAM: AtomicUsize = AtomicUsize::new(0);

    struct ProgramsOwn;

    impl Subscriber for ProgramsOwn {
        fn enabled(&self, metadata: &Metadata<'_>) -> bool {
            *metadata.level() == Level::WARN
        }
        fn event(&self, _: &Event<'_>) {
            HEARD_BY_THE_PROGRAM.fetch_add(1, SeqCst);
        }
        fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
            span::Id::from_u64(1)
        }
        fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
        fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
        fn enter(&self, _: &span::Id) {}
        fn exit(&self, _: &span::Id) {}
    }

    #[test]
    fn a_rust_program_that_shares_tracing_keeps_its_subscriber() {
        extern "C" fn ignore(_: *mut c_void, _: da_log_level, _: *const c_char) {}
        // SAFETY: the callback does nothing.
        let set = |callback| unsafe { da_set_log_callback(callback, ptr::null_mut()) };

        assert_eq!(set(None), da_status::DA_OK);
        tracing::subscriber::set_global_default(ProgramsOwn).unwrap();
        assert_eq!(set(Some(ignore)), da_status::DA_UNAVAILABLE);

        let pool = Pool::builder(CpuDevice::new().unwrap()).limit(1 << 20).build().unwrap();
        assert!(pool.alloc(2 << 20).is_err());
        assert_eq!(HEARD_BY_THE_PROGRAM.load(SeqCst), 1);
    }
}
