//! One shared descriptor for each distinct shape, on the host and on the device.
//!
//! An entry is *in use* while a [`CachedShape`] refers to it, and *idle* otherwise.
//!
//! Most programs need only what the crate's root re-exports. The rest is options and results.

#![forbid(unsafe_code)]

mod cache;
mod entry;
mod table;

pub use cache::{ShapeCache, ShapeCacheBuilder, ShapeCacheStats};
pub use entry::CachedShape;
