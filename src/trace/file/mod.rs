//! A trace as a CSV file.
//!
//! Reading finds the `header`, splits the `rows` below it, and gives each to `columns`, which reads
//! every `number`. At the end, `totals` asks whether the last row is a block at all.

mod columns;
mod header;
mod number;
mod read;
mod rows;
mod totals;
mod write;

pub(super) use self::write::{Used, write_blocks};
use crate::error::Error;

/// The same error, with the place that it is about.
fn within(place: impl std::fmt::Display, error: &Error) -> Error {
    Error::new(error.kind(), format!("{place}: {error}"))
}

fn on_line(line: u32) -> impl Fn(Error) -> Error {
    move |error| within(format_args!("line {line}"), &error)
}
