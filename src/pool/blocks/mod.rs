//! What a pool hands out: blocks of a fixed length, blocks that grow, and a block as a device.

mod block;
mod block_device;
mod growable;

pub use block::{PoolBlock, PoolTensor, Pooled};
pub use block_device::BlockDevice;
pub use growable::{Growable, GrowableBlock};
