//! A cache's memory: all that calls the lender or the device.
//!
//! ```text
//! taking      a sequence is promised blocks, and then takes them
//! giving      the lender asks for pages: spare blocks, eviction and packing
//!   ├─ spilling   copies to a lower tier and back
//!   └─ backing    loans of pages for bare blocks
//! filling     zeros for new blocks and for slots that were cut off; `null_block` is all zeros
//! eager       keeps fills and copies out of graphs
//! sleeping    what it gives up when its pool sleeps
//! claim       every change of the index, and what the lender is told of it
//! store       what a cache's handles share; `owner` is their hold on it
//! slab        where the blocks lie; the one file that asks whether the device has pages
//! ```

mod backing;
mod claim;
mod copy;
mod eager;
mod filling;
mod giving;
mod null_block;
mod owner;
mod slab;
mod sleeping;
mod spilling;
mod store;
mod taking;

pub(super) use claim::Payer;
pub(super) use copy::copy_blocks;
pub(super) use owner::Owner;
pub(super) use slab::Slab;
pub(super) use store::Store;
