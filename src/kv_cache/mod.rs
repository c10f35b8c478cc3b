//! A paged KV cache with shared prefixes, under a pool's limit.
//!
//! Most programs need only [`KvCache`] and [`Sequence`], which the crate's root re-exports.
//!
//! # How it works
//!
//! ```text
//!  sequence A   [ 4 │ 1 │ 7 ]         tables of block numbers
//!  sequence B   [ 4 │ 1 │ 2 │ 5 ]
//!
//!  prefixes     root ── a ── b ── c   a tree with a node for each published block's tokens
//!                       │    │    │
//!  this cache           4    1    ┆   the blocks that have a node's keys and values: its replicas
//!  lower tier                9    3
//!
//!  block n      ┌ plane 0: t0 t1 … t15 ┬ plane 1: t0 t1 … t15 ┬ … ┐   at n × the block stride
//! ```
//!
//! A prefix is apart from the blocks that hold it, and most features follow from that. A node has
//! two replicas if two requests computed it at once, or if it is in two tiers. It has none if it
//! lies before a window. A lookup walks the tree along the prompt, and then picks the longest
//! length for which the nodes that it needs have replicas.
//!
//! The source has three layers. `index` is the state under the cache's lock, and calls nothing.
//! `storage` borrows pages from the pool, gives them back, and copies blocks. `sequence` is what a
//! request does with them.
//!
//! | word | meaning |
//! | --- | --- |
//! | *plane* | One layer's keys, or its values. |
//! | *block* | Every plane of a fixed number of consecutive tokens. |
//! | *live* | A block that is in some sequence's table. |
//! | *replica* | A block that a node of the tree lists. Nobody writes it. |
//! | *idle* | A replica that is not live, and so is there to be evicted. |
//! | *spare* | Backed by memory, but with no contents. |
//! | *bare* | With no memory. |
//! | *payer* | The pool that a live block counts against: the nearest that all of its users are in. |
//! | *name space* | A tree of its own. |
//! | *returning* | A sequence that continues one published earlier, as a chat's next turn does. |

mod admission;
mod batch;
mod builder;
mod cache;
mod index;
mod layout;
#[cfg(all(test, loom))]
mod loom_tests;
mod sequence;
mod stats;
mod storage;
mod tables;

pub use admission::Admission;
pub use batch::Batch;
pub use builder::KvCacheBuilder;
pub use cache::KvCache;
pub use sequence::{Prompt, Sequence};
pub use stats::KvStats;
pub use tables::Tables;
