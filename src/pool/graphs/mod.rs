//! Graph captures, and the blocks that a captured graph keeps.

mod announced;
mod capture;
mod captured;

pub(super) use announced::Announced;
pub use capture::Capture;
pub use captured::Captured;
