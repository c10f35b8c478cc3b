//! The arena: each block starts where the last one ended, and they are all freed at once.
//!
//! ```text
//! the device   | live blocks |     held, and free     |   addresses without memory   |
//!              ^ start       ^ cursor                 ^ end                          ^ capacity
//! ```
//!
//! An allocation only moves the cursor (`bump`). One that would pass `end` takes the slow path, which
//! grows the device or fails (`grow`). Setting `end` to 0 sends every request there, so the fast path
//! needs no other check: that is how an arena refuses requests while its `scope` is open.
//!
//! Cursors are *positions*. A position is an address, or an offset in the buffer on OpenCL.

mod bump;
mod grow;
mod limit;
mod mark;
mod scope;
mod tensors;

pub use bump::Arena;
pub use mark::Mark;
pub use scope::Scope;
