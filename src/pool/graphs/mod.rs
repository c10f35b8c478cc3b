//! A pool's side of graphs. `device/graph_record.rs` has what each graph keeps.

mod capture;
mod parking;
mod replays;

pub use capture::Capture;
pub(super) use parking::Parking;
pub(crate) use replays::Replays;
