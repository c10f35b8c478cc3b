//! Heaps, which cut blocks out of the pages that they borrow.
//!
//! A pool has one heap for each stream or, on a device without streams, one for each busy thread.

// In order: each uses only those before it.
mod shell;

mod graphs;

mod free;
mod serve;

mod set;

pub(super) use free::{Extra, Freed};
pub(super) use serve::Order;
pub(super) use set::{Heaps, MAX_THREAD_HEAPS, heap_number};
pub(super) use shell::Heap;
