//! The one error type.

#![forbid(unsafe_code)]

use std::fmt;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed: a [kind](Error::kind) for programs and a message for people.
///
/// After an error every live block is as it was.
///
/// ```
/// use device_arena::{Alignment, ErrorKind};
///
/// let error = Alignment::new(3).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidInput);
/// assert_eq!(error.to_string(), "alignment 3 is not a power of two");
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    requested: Option<usize>,
    live: Option<usize>,
    limit: Option<usize>,
    is_temporary: bool,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, descriptor or file is malformed or out of range.
    InvalidInput,
    /// A size, shape or offset is too large to represent, or a recording too long.
    Overflow,
    /// The request does not fit the limit, the capacity or the system's memory.
    OutOfMemory,
    /// The host cannot read or write this device's memory directly.
    NotHostMemory,
    /// An arena was used while one of its scopes is open.
    ScopeOpen,
    /// The back end is not compiled in, or its driver or device is missing.
    Unavailable,
    /// The operation is not possible while a stream is being captured into a graph.
    Capturing,
    /// The operating system or a driver refused a call.
    System,
    /// A file could not be read or written.
    Io,
    /// It is proven that no plan fits the capacity.
    CannotFit,
    /// No plan that fits was found in time. One may exist.
    TimedOut,
    /// A request departed from its plan.
    OffPlan,
    /// The pool, or the pool of the block or graph, is [asleep](crate::Pool::sleep).
    Asleep,
}

impl Error {
    /// Makes an error, for a [`Device`](crate::Device) implemented outside this crate.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            requested: None,
            live: None,
            limit: None,
            is_temporary: false,
        }))
    }

    pub(crate) fn with_sizes(
        mut self,
        requested: usize,
        live: Option<usize>,
        limit: Option<usize>,
    ) -> Self {
        (self.0.requested, self.0.live, self.0.limit) = (Some(requested), live, limit);
        self
    }

    /// Puts `context` in front of the message.
    pub(crate) fn prefixed(mut self, context: &str) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    pub(crate) fn temporary(mut self, is_temporary: bool) -> Self {
        self.0.is_temporary = is_temporary;
        self
    }

    /// For a refusal to grow something: it is final unless the whole of that `could_fit`.
    pub(crate) fn final_unless(self, could_fit: bool) -> Self {
        let is_temporary = self.is_temporary() && could_fit;
        self.temporary(is_temporary)
    }

    /// Whether a pool or a KV cache has refused only for now, so that the same request may be
    /// served once others have freed their memory. False if it could never fit under the present
    /// limits, and for every kind but `OutOfMemory`.
    pub fn is_temporary(&self) -> bool {
        self.0.is_temporary
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For `OutOfMemory`, the bytes that were asked for.
    pub fn requested(&self) -> Option<usize> {
        self.0.requested
    }

    /// For `OutOfMemory` from an arena or a pool, the bytes that were live.
    pub fn live(&self) -> Option<usize> {
        self.0.live
    }

    /// For `OutOfMemory`, the limit if that is what ran out. `None` if the device's addresses or
    /// the system's memory did.
    pub fn limit(&self) -> Option<usize> {
        self.0.limit
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

static_assertions::assert_impl_all!(Error: std::error::Error, Send, Sync);
// One word, so that a `Result` costs the fast paths nothing.
static_assertions::assert_eq_size!(Result<()>, usize);

/// `error!(Kind, "format", ..)` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)*))
    };
}
pub(crate) use error;

/// Shows a size in a message: rounded to be read, and exact because two sizes often round alike.
pub(crate) struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            1 => f.write_str("1 byte"),
            bytes @ ..1024 => write!(f, "{bytes} bytes"),
            bytes => write!(f, "{} ({bytes} bytes)", bytesize::ByteSize(bytes as u64)),
        }
    }
}
