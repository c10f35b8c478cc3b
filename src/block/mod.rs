//! Blocks: ranges of a device that an allocator has handed out.
//!
//! One type, [`BlockOf`], serves every allocator. Its parameter is the block's *owner*, which says
//! how long the memory lives and whether it may be written. Programs use the aliases, and need
//! the traits here only to accept any kind of block.

mod bytes;
mod owner;
mod sparing;
mod strided;
mod transfer;

pub use bytes::{Block, BlockOf, BlockView};
#[cfg(feature = "safetensors")]
pub(crate) use owner::Duplicate;
pub(crate) use owner::{Backing, DeviceInUse, Sealed};
pub use owner::{Borrowed, Owner, Shared, Unique, Writable};
pub(crate) use strided::{Source, Target, copy_strided};
