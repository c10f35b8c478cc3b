//! Sleep: a pool gives up its memory, and keeps its addresses.
//!
//! ```text
//! handle      the pool's methods; a step that fails is undone by its opposite
//!   ├─ falling    save the pages, release them, and then give up the room
//!   └─ waking     take the room, get memory for the pages, and restore them
//!        │
//! batches     one thread copies a batch while the other maps and unmaps its neighbours
//! saved       the copies, which are blocks of another pool
//! captures    none of it goes into a graph
//! ```
//!
//! The lender knows which pages sleep (`lender/state/sleep.rs`). Heaps and growable blocks take no part.

mod batches;
mod captures;
mod falling;
mod handle;
mod saved;
mod waking;

pub use handle::Slept;
