//! What a pool can tell about itself: figures, reports of live blocks, recordings and watchers.

mod already_live;
pub(super) mod backtraces;
mod counters;
mod log;
mod recording;
mod report;
mod stats;
mod watching;

pub(super) use counters::Counters;
pub(crate) use log::{BlockLog, EntryId, Recording};
pub(crate) use report::Sighting;
pub use report::{Report, ReportGroup};
pub(crate) use stats::Changes;
pub use stats::PoolStats;
