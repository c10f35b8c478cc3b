//! The last few plain blocks that were freed.
//!
//! A model often asks next for a length that it has just freed, and that range then serves again
//! without entering the index. Any other request merges them all first, so placement hardly
//! changes.

#![forbid(unsafe_code)]

use crate::pool::index::NodeId;

const SLOTS: usize = 8;

// `% SLOTS` changes no slot. It shows the compiler that an index is in bounds.
pub struct Unmerged {
    count: usize,
    lens: [usize; SLOTS],
    nodes: [NodeId; SLOTS],
}

impl Unmerged {
    pub fn new() -> Self {
        Self { count: 0, lens: [0; SLOTS], nodes: [NodeId::NONE; SLOTS] }
    }

    /// True if there is no room for another.
    #[inline(always)]
    pub fn push(&mut self, node: NodeId, len: usize) -> bool {
        (self.nodes[self.count % SLOTS], self.lens[self.count % SLOTS]) = (node, len);
        self.count += 1;
        self.count == SLOTS
    }

    /// Takes the range of a block that had this length.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Option<NodeId> {
        let slot = (0..self.count).rev().find(|slot| self.lens[slot % SLOTS] == len)? % SLOTS;
        let (node, last) = (self.nodes[slot], (self.count - 1) % SLOTS);
        (self.nodes[slot], self.lens[slot]) = (self.nodes[last], self.lens[last]);
        self.count -= 1;
        Some(node)
    }

    #[inline(always)]
    pub fn drain(&mut self) -> impl Iterator<Item = NodeId> {
        (0..std::mem::take(&mut self.count)).map(|slot| self.nodes[slot % SLOTS])
    }
}
