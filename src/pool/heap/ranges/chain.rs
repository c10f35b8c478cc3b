//! The steps that every request and free is made of: split, join, list and unlist.
//!
//! ```text
//!   chain:  │ gap │ taken │ free │ taken │ gap │ taken │ free │ gap ...
//!                             │                            └─ the top, which is used last
//!   free lists, by size class ┘
//! ```
//!
//! The chain links every range to its neighbours, so a freed one merges with them at once. A gap
//! is addresses that the heap does not have.

use super::classes::{Classes, NodeId, class_of};

/// The gap that ends the chain.
pub const END: NodeId = NodeId(1);

#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub enum Kind {
    #[default]
    Taken,
    Free,
    Gap,
}

#[derive(Clone, Default)]
pub struct Node {
    pub start: usize,
    pub size: usize,
    /// Its neighbours in the chain.
    pub below: NodeId,
    pub above: NodeId,
    /// Its neighbours in a free list, which has the newest first. Unused nodes are a list too.
    pub newer: NodeId,
    pub older: NodeId,
    pub kind: Kind,
    /// Whether this free range is known to have no whole page.
    pub searched: bool,
}

impl Node {
    /// Of the free ranges that fit, the least is the best.
    #[inline(always)]
    pub fn rank(&self) -> (usize, usize) {
        (self.size, self.start)
    }
}

/// Where the free ranges and the unused nodes are found.
pub struct Lists {
    pub classes: Classes,
    /// The free range before `END`, or `NONE`. It is in no class.
    pub top: NodeId,
    /// The range that became free last, or `NONE`. It joins its class only when another follows it,
    /// since more often than not it is split or merged before then.
    pub latest: NodeId,
    pub unused: NodeId,
}

/// An index that is being changed. With the nodes as a slice, the compiler can keep their address
/// in a register. The first is `NONE`, which takes the writes that would go to a missing neighbour.
pub struct Chain<'a> {
    pub nodes: &'a mut [Node],
    pub lists: &'a mut Lists,
}

impl Chain<'_> {
    #[inline(always)]
    pub fn at(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }

    /// Cuts the first `size` bytes off a range that is in no list, and gives them as a taken range.
    /// There is an unused node.
    #[inline(always)]
    pub fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        let (new, upper) = (self.lists.unused, self.at(id));
        let (start, below) = (upper.start, upper.below);
        (upper.start, upper.size, upper.below) = (start + size, upper.size - size, new);
        self.at(below).above = new;
        let lower = self.at(new);
        (lower.start, lower.size, lower.below, lower.above) = (start, size, below, id);
        lower.kind = Kind::Taken;
        self.lists.unused = lower.older;
        new
    }

    /// Undoes [`split`](Self::split): the upper range takes in the lower, and is given.
    #[inline(always)]
    pub fn join(&mut self, lower: NodeId, upper: NodeId) -> NodeId {
        let unused = std::mem::replace(&mut self.lists.unused, lower);
        let node = self.at(lower);
        let (start, size, below) = (node.start, node.size, node.below);
        node.older = unused;
        self.at(below).above = upper;
        let node = self.at(upper);
        (node.start, node.size, node.below) = (start, node.size + size, below);
        upper
    }

    /// Frees a taken range, merged with its free neighbours.
    #[inline(always)]
    pub fn free(&mut self, mut id: NodeId) {
        let (below, above) = (self.at(id).below, self.at(id).above);
        debug_assert_eq!(self.at(id).kind, Kind::Taken);
        if self.at(below).kind == Kind::Free {
            self.unlist(below);
            self.join(below, id);
        }
        if self.at(above).kind == Kind::Free {
            self.unlist(above);
            id = self.join(id, above);
        }
        self.list(id);
    }

    /// Makes a range free, whose neighbours are not.
    #[inline(always)]
    pub fn list(&mut self, id: NodeId) {
        self.at(id).kind = Kind::Free;
        if self.at(id).above == END {
            self.lists.top = id;
            return;
        }
        let id = std::mem::replace(&mut self.lists.latest, id);
        if id != NodeId::NONE {
            let class = class_of(self.at(id).size);
            let older = self.lists.classes.push(class, id);
            self.at(older).newer = id;
            let node = self.at(id);
            (node.newer, node.older, node.searched) = (NodeId::NONE, older, false);
        }
    }

    /// Makes a free range taken.
    #[inline(always)]
    pub fn unlist(&mut self, id: NodeId) {
        let node = &mut self.nodes[id.0 as usize];
        debug_assert_eq!(node.kind, Kind::Free);
        node.kind = Kind::Taken;
        if id == self.lists.latest {
            self.lists.latest = NodeId::NONE;
        } else if id == self.lists.top {
            self.lists.top = NodeId::NONE;
        } else {
            let (size, newer, older) = (node.size, node.newer, node.older);
            self.at(older).newer = newer;
            match newer {
                NodeId::NONE => self.lists.classes.pop(class_of(size), older),
                _ => self.at(newer).older = older,
            }
        }
    }
}
