//! Adds to an error the file or the line that it is about.

use crate::error::Error;

/// The same error, with the place that it is about.
pub(super) fn within(place: impl std::fmt::Display, error: &Error) -> Error {
    Error::new(error.kind(), format!("{place}: {error}"))
}

pub(super) fn on_line(line: u32) -> impl Fn(Error) -> Error {
    move |error| within(format_args!("line {line}"), &error)
}
