//! A paged KV cache with shared prefixes, under a pool's limit.
//!
//! Most programs need only [`KvCache`] and [`Sequence`], which the crate's root re-exports.
//!
//! # How it works
//!
//! ```text
//!  sequence A   [ 4 │ 1 │ 7 ]        tables of block numbers
//!  sequence B   [ 4 │ 1 │ 2 │ 5 ]
//!                 │   │
//!  prefixes     root─4─1─9           a tree of full blocks, found by their tokens
//!
//!  block n      ┌ plane 0: t0 t1 … t15 ┬ plane 1: t0 t1 … t15 ┬ … ┐   at n × the block stride
//! ```
//!
//! | word | meaning |
//! | --- | --- |
//! | *plane* | One layer's keys, or its values. |
//! | *block* | Every plane of a fixed number of consecutive tokens. |
//! | *live* | A block that is in some sequence's table. |
//! | *cached* | A block that is in the tree. Nobody writes it. |
//! | *idle* | Cached and not live, and so there to be evicted. |
//! | *spare* | Backed by memory, but neither live nor cached. |
//! | *name space* | A tree of its own. |
//! | *returning* | A sequence that continues one published earlier, as a chat's next turn does. |

// In order: each uses only those before it. The first three are integers only.
mod eviction;
mod prefixes;

mod blocks;

mod store;

mod sequence;

mod growth;
mod tokens;

mod cache;

mod batch;
mod builder;
mod swap;

pub use batch::Batch;
pub use blocks::KvStats;
pub use builder::KvCacheBuilder;
pub use cache::KvCache;
pub use sequence::Sequence;
