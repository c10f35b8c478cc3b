//! What a pool hands out: blocks of a fixed length, blocks that grow, and a block as a device or
//! as bytes on the host.

mod block;
mod block_device;
mod growable;
mod host;
mod zeros;

pub use block::{PoolBlock, PoolTensor, Pooled};
pub use block_device::BlockDevice;
pub use growable::{Growable, GrowableBlock};
pub use host::HostBlock;
