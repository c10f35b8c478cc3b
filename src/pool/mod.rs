//! The pool: blocks that are freed in any order, from any thread, under a limit.
//!
//! Most programs need only what the crate's root re-exports. The rest is options and results.

mod block;
mod builder;
mod captured;
mod growable;
mod handle;
mod index;
mod lanes;
mod ledger;
mod memory;
mod report;
mod request;
mod state;
mod stats;

pub use block::{BlockDevice, PoolBlock, PoolTensor, Pooled};
pub use builder::PoolBuilder;
pub use captured::Captured;
pub use growable::{Growable, GrowableBlock};
pub use handle::Pool;
pub(crate) use ledger::Recording;
pub(crate) use report::Sighting;
pub use report::{Report, ReportGroup};
pub use request::Request;
pub use stats::PoolStats;
