//! Pairs allocations and frees, by their addresses, into the blocks of a trace.

use std::collections::HashMap;
use std::ops::Range;

use device_arena::{Lifetime, Trace};

/// An allocation of `size` bytes, or a free if `size` is `None`.
pub struct Change {
    pub address: u64,
    pub size: Option<usize>,
}

/// Blocks are numbered in the order of their allocation, and time counts the changes.
///
/// A free of an address that is not live is skipped: its block was allocated before the recording
/// began. An allocation at a live address ends the block there, whose free was not recorded.
pub fn trace(changes: impl IntoIterator<Item = Change>) -> device_arena::Result<Trace> {
    const NEVER_FREED: u64 = u64::MAX;
    let mut blocks: Vec<(Range<u64>, usize)> = Vec::new();
    let (mut live, mut now) = (HashMap::<u64, usize>::new(), 0);
    for Change { address, size } in changes {
        if let Some(at) = live.remove(&address) {
            blocks[at].0.end = now;
        }
        if let Some(size) = size {
            live.insert(address, blocks.len());
            blocks.push((now..NEVER_FREED, size));
        }
        now += 1;
        // `Trace::new` refuses so many.
        if blocks.len() > Trace::MAX_BLOCKS {
            break;
        }
    }
    drop(live);
    let block = |(at, (time, size)): (usize, (Range<u64>, _))| {
        Lifetime::new(at.to_string(), time.start..time.end.min(now), size)
    };
    Trace::new(blocks.into_iter().enumerate().map(block))
}
