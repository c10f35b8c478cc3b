//! The pool: blocks that are freed in any order, from any thread, under a limit.
//!
//! Most programs need only what the crate's root re-exports. The rest is options and results.
//!
//! # How it works
//!
//! A pool and its descendants share one lender, which owns the device and lends whole pages to
//! their heaps, growable blocks and KV caches. A request takes the best fit in its heap, under that
//! heap's lock alone. If there is none, the heap borrows pages. If a limit is in the way, the lender
//! asks for pages back: empty ones first, then those that are only cached, and then the pool calls
//! the user's hook. "The lender" in `docs/architecture.md` has a diagram and the rest.
//!
//! The shared state is split by how long it has to live.
//!
//! | | one for each pool | one for a pool and all its descendants |
//! | --- | --- | --- |
//! | until the last [`Pool`] is dropped | `Core`: the heaps | `Family`: the idle thread, raw blocks |
//! | until the last block is too | `PoolState`: the limit, figures and hook | `Lender`: the device |

mod blocks;
mod diagnostics;
mod graphs;
mod heap;
mod raw;
mod serving;
mod sleep;

mod builder;
mod child;
mod core;
mod device;
mod fast_path;
mod handle;
mod idle;
mod request;

#[cfg(all(test, loom))]
pub(crate) mod loom_tests;

pub use blocks::{BlockDevice, Growable, GrowableBlock, HostBlock, PoolBlock, PoolTensor, Pooled};
pub use builder::PoolBuilder;
pub use child::ChildBuilder;
pub(crate) use diagnostics::{Changes, EntryId, Recording, Sighting};
pub use diagnostics::{PoolStats, Report, ReportGroup};
pub use graphs::Capture;
pub use handle::Pool;
pub use raw::RawBlock;
pub use request::Request;
pub use serving::Waiting;
pub(crate) use serving::{Hooks, PoolState, Refused, Waiter};
pub use sleep::Slept;

pub use crate::lender::Change;
