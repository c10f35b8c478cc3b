//! The pool: blocks that are freed in any order, from any thread, under a limit.
//!
//! Most programs need only what the crate's root re-exports. The rest is options and results.
//!
//! # How it works
//!
//! ```text
//!   thread      thread      Pool::alloc takes one heap's lock, and a range from its index.
//!     │           │         Dropping a block gives the range back to the heap that it came from.
//!  ┌──▼───┐   ┌───▼──┐
//!  │ heap │   │ heap │      growable blocks     KV caches
//!  └──▲───┘   └───▲──┘            ▲                 ▲
//!     └───────────┴───────┬───────┴─────────────────┘      whole pages, on the slow path
//!                   ┌─────▼─────┐
//!                   │   pages   │    the held bytes, the limit, the vacant addresses
//!                   └─────┬─────┘
//!                      transit       commits and releases, with no lock taken
//!                         ▼
//!                       Device
//! ```
//!
//! Every address has one owner at a time, so there is no table of pages to keep in step.
//!
//! | word | meaning |
//! | --- | --- |
//! | *held* | Backed by memory. The limit bounds the held bytes. |
//! | *live* | Handed out in a block. |
//! | *free* | Held, and not live. |
//! | *vacant* | Addresses that nobody owns. They are never held. |
//! | *heap* | Held pages under one lock. A pool starts with one, and adds more as threads meet. |
//! | *set aside* | Addresses of a growable block or a KV cache, which it backs as it needs them. |
//! | *tail* | Held pages after those that a growable block uses. The pool may *shed* them. |
//! | *slab* | A KV cache's memory: equal *slots*, each of them backed or *bare*. |
//! | *ceiling* | The offset by which blocks end: the capacity or, without pages, the limit. |
//! | *room* | The limit less the held bytes, and less what transits have been promised. |
//! | *trade* | To release free pages, and so make room for others at addresses that fit. |
//! | *turn* | A bounded piece of work under a lock. Long work lets others in between turns. |
//! | *transit* | One thread's work on pages between two turns at the locks. |
//! | *resting* | A free range that `trim_after` is watching, to see whether it stays free. |
//! | *lane* | A heap's ranges that were freed on one stream, and that only it may use for now. |
//! | *parked* | A block that was dropped while a graph that uses it was being captured. It stays live. |
//! | *tenant* | A KV cache, which gives up what it only caches before a request fails. |

// In order: each uses only those before it.
mod backtraces;
mod report;
mod stats;

mod index;

mod heap;
mod pages;

mod shared;

mod refusal;
mod seats;

mod place;
mod transit;

mod idle;
mod limit;
mod serve;

mod block;
mod lent;

mod block_device;
mod growable;
mod issued;

mod request;

mod handle;

mod builder;
mod captured;
mod raw;
mod slab;

#[cfg(all(test, loom))]
mod loom_tests;

pub use block::{PoolBlock, PoolTensor, Pooled};
pub use block_device::BlockDevice;
pub use builder::PoolBuilder;
pub use captured::Captured;
pub use growable::{Growable, GrowableBlock};
pub use handle::Pool;
pub(crate) use heap::Recording;
#[cfg(any(feature = "capi", feature = "onnxruntime"))]
pub(crate) use issued::Issued;
pub(crate) use refusal::Refusal;
pub(crate) use report::Sighting;
pub use report::{Report, ReportGroup};
pub use request::Request;
pub(crate) use shared::{Tenant, Unused};
pub(crate) use slab::Slab;
pub use stats::PoolStats;
