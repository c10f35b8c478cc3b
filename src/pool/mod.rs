//! The pool: blocks that are freed in any order, from any thread, under a limit.
//!
//! Most programs need only what the crate's root re-exports. The rest is options and results.
//!
//! # How it works
//!
//! A pool and its descendants share one lender, which owns the device and lends whole pages to
//! their heaps, growable blocks and KV caches. A request takes the best fit in its heap, under that
//! heap's lock alone. If there is none, the heap borrows pages. If a limit is in the way, the lender
//! asks for pages back: free ones first, then those that are only cached, and then it calls the
//! user's hook. "The pool" in `docs/architecture.md` has a diagram and the rest.
//!
//! The shared state is split by how long it has to live.
//!
//! | | one for each pool | one for a pool and all its descendants |
//! | --- | --- | --- |
//! | until the last [`Pool`] is dropped | `Core`: the heaps | `Family`: the idle thread, raw blocks |
//! | until the last block is too | `Account`: the limit, figures and hook | `Lender`: the device |

// In order: each uses only those before it.
mod announced;
mod backtraces;
mod recording;
mod report;
mod stats;
mod watch;

mod fence;
mod ledger;
mod ranges;

mod heap_state;
mod lender;

mod meter;

mod account;

mod heap;
mod idle;
mod lent;
mod refusal;

mod block;

mod block_device;
mod growable;
mod issued;

mod core;

mod request;

mod handle;

mod already_live;
mod builder;
mod captured;
mod child;
mod raw;
mod watching;

mod gpu;

#[cfg(all(test, loom))]
mod loom_tests;

pub(crate) use account::Account;
pub use block::{PoolBlock, PoolTensor, Pooled};
pub use block_device::BlockDevice;
pub use builder::PoolBuilder;
pub use captured::Captured;
pub use child::ChildBuilder;
pub use gpu::Capture;
pub use growable::{Growable, GrowableBlock};
pub use handle::Pool;
pub(crate) use heap_state::Tally;
pub use issued::RawBlock;
pub(crate) use ledger::{EntryId, Recording};
pub(crate) use lender::{Ask, Borrower, Need, Offer, Refusal, Taker, Ticket, Turn, Urge, User};
pub(crate) use ranges::Grid;
pub(crate) use report::Sighting;
pub use report::{Report, ReportGroup};
pub use request::Request;
pub use stats::PoolStats;
pub use watch::Change;
