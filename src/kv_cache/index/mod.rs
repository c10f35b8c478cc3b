//! All that a cache and its lower tiers keep under their one lock. It is bookkeeping only, and calls
//! neither the device nor the lender.
//!
//! ```text
//! tiers, paths    the index: which block of which tier has which prefix
//!   ├─ prefixes   a tree of tokens for each name space
//!   └─ blocks     for each tier: which blocks are live, idle or spare
//!        ├─ eviction    the order in which idle blocks go
//!        ├─ payers      which pool each live block counts against
//!        ├─ slots       which blocks have memory, and on which pages
//!        └─ footprint   the pages that live blocks keep, and what more blocks would add
//! choice          which blocks a sequence gets
//! ```

#![forbid(unsafe_code)]

mod bits;
mod blocks;
mod choice;
mod eviction;
mod footprint;
mod geometry;
mod keys;
mod paths;
mod payers;
mod prefixes;
mod slots;
mod tiers;
mod window;

pub(super) use blocks::{Blocks, Charge, Report, Stamp};
pub(super) use choice::{Obstacle, Victims};
pub(super) use footprint::Footprint;
pub(super) use geometry::Geometry;
pub(super) use keys::{Keys, Text};
pub(super) use payers::{Bill, HOME, PayerId};
pub(super) use prefixes::NodeId;
pub(super) use slots::Slots;
pub(super) use tiers::{Index, Locked, Tier};
pub(super) use window::Window;
