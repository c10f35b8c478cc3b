//! The last few small ranges that were freed, and have not been merged yet.
//!
//! A decoder often asks next for a size that it has just freed. That range then serves again as it
//! is, which saves a decoder a tenth of the time. Any other request merges them all first. Large ranges never
//! wait here, since reusing those where they lie costs about 3% more memory than the best fit.

use super::classes::NodeId;

const SLOTS: usize = 8;
const MAX_SIZE: usize = 16 << 10;

// `% SLOTS` changes no slot. It shows the compiler that an index is in bounds.
#[derive(Default)]
pub struct Recent {
    count: usize,
    ranges: [(u32, NodeId); SLOTS],
}

impl Recent {
    /// False if the range is too large, or there is no room.
    #[inline(always)]
    pub fn push(&mut self, node: NodeId, size: usize) -> bool {
        let fits = size <= MAX_SIZE && self.count < SLOTS;
        if fits {
            self.ranges[self.count % SLOTS] = (size as u32, node);
            self.count += 1;
        }
        fits
    }

    /// Takes the newest range of just this size.
    #[inline(always)]
    pub fn take(&mut self, size: usize) -> Option<NodeId> {
        let at = (0..self.count).rev().find(|at| self.ranges[at % SLOTS].0 as usize == size)?;
        self.count -= 1;
        let last = self.ranges[self.count % SLOTS];
        Some(std::mem::replace(&mut self.ranges[at % SLOTS], last).1)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline(always)]
    pub fn drain(&mut self) -> impl Iterator<Item = NodeId> {
        self.ranges.iter().take(std::mem::take(&mut self.count)).map(|&(_, node)| node)
    }
}
