//! A trace as a CSV file.
//!
//! Reading finds the `header`, splits the `rows` below it, and gives each to `columns`, which reads
//! every `number`. At the end, `totals` asks whether the last row is a block at all.

mod columns;
mod header;
mod locate;
mod number;
mod read;
mod rows;
mod totals;
mod write;

pub(super) use self::write::{Used, write_blocks};
