//! Heaps, which cut blocks out of the pages that they borrow.
//!
//! A pool has one heap for each stream or, on a device without streams, one for each busy thread.
//!
//! ```text
//! set         which heap a request goes to
//!  │
//! search      a request that needs pages     free     a dropped block     graphs     reuse in a capture
//!  │
//! reference   counts a heap's users; the last makes it leave
//!  │
//! shared      the `Heap` and its lock        give_back     what it does when the lender asks
//!  │
//! state       what is under that lock        ranges/       the best fit; integers only
//! ```

mod free;
mod give_back;
mod graphs;
mod ranges;
mod reference;
mod search;
mod set;
mod shared;
mod state;

pub(super) use free::{Extra, Freed};
pub(super) use ranges::NodeId;
pub(super) use reference::HeapRef;
pub(super) use search::Search;
pub(super) use set::{Heaps, MAX_THREAD_HEAPS, heap_number};
pub(super) use shared::Heap;
