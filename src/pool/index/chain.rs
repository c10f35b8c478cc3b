//! The nodes, and the edits that split and merge them.

use std::ops::Range;

use super::classes::{Classes, class_of};

/// A range in the index. Only the index that gave it out may be given it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// No range. It has a node, at the bottom of the chain and always taken, so that links need
    /// no test before a write.
    pub const NONE: Self = Self(0);
    pub(super) const TOP: Self = Self(1);
    pub(super) const END: Self = Self(2);
}

/// A list of free ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListId(pub(super) u32);

/// The list of the ranges that anyone may use, to which the top belongs.
pub const COMMON: ListId = ListId(0);
pub(super) const TAKEN: ListId = ListId(u32::MAX);
pub(super) const GAP: ListId = ListId(u32::MAX - 1);

/// A range ends where the one above starts.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct Node {
    pub offset: usize,
    pub below: NodeId,
    pub above: NodeId,
    /// Neighbours in the class. `next` also chains the spare nodes, and in a taken node the two
    /// hold the length of its block.
    pub previous: NodeId,
    pub next: NodeId,
    pub list: ListId,
    pub class: u32,
}

static_assertions::assert_eq_size!(Node, [u8; 32]);

impl Node {
    #[inline(always)]
    pub fn block_len(&self) -> usize {
        self.previous.0 as usize | (self.next.0 as usize) << 32
    }

    #[inline(always)]
    pub fn set_block_len(&mut self, len: usize) {
        (self.previous, self.next) = (NodeId(len as u32), NodeId((len >> 32) as u32));
    }
}

/// Nodes are reached through a slice, whose address and length then stay in registers.
pub(super) trait Nodes {
    fn node(&self, id: NodeId) -> &Node;
    fn node_mut(&mut self, id: NodeId) -> &mut Node;
    fn range(&self, id: NodeId) -> Range<usize>;
}

// Checking the bounds here costs a tenth of an allocation's time. The pool's soundness already
// rests on each id going back to its own index: one from another would make it hand out live
// memory, whether or not it is in bounds.
#[allow(unsafe_code)]
impl Nodes for [Node] {
    #[inline(always)]
    fn node(&self, id: NodeId) -> &Node {
        debug_assert!((id.0 as usize) < self.len());
        // SAFETY: an id is made only together with its node, and nodes are never removed. A block's
        // length in `previous` and `next` is no id, but those two are followed only in a filed or a
        // spare node, and whatever makes a node one of those writes its links.
        unsafe { self.get_unchecked(id.0 as usize) }
    }

    #[inline(always)]
    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        debug_assert!((id.0 as usize) < self.len());
        // SAFETY: as above.
        unsafe { self.get_unchecked_mut(id.0 as usize) }
    }

    #[inline(always)]
    fn range(&self, id: NodeId) -> Range<usize> {
        let node = self.node(id);
        node.offset..self.node(node.above).offset
    }
}

pub(super) struct Chain {
    pub nodes: Vec<Node>,
    spare: NodeId,
}

const BLANK: Node = {
    let none = NodeId::NONE;
    Node { offset: 0, below: none, above: none, previous: none, next: none, list: TAKEN, class: 0 }
};

impl Chain {
    pub fn new() -> Self {
        let bottom = Node { above: NodeId::TOP, ..BLANK };
        let top = Node { above: NodeId::END, list: COMMON, ..BLANK };
        Self { nodes: vec![bottom, top, Node { list: GAP, ..BLANK }], spare: NodeId::NONE }
    }

    /// Whether one range can be split.
    #[inline]
    pub fn has_spare(&self) -> bool {
        self.spare != NodeId::NONE
    }

    /// Makes sure that two ranges can be split.
    pub fn stock(&mut self) {
        const BATCH: u32 = 256;
        if self.has_spare() && self.nodes.node(self.spare).next != NodeId::NONE {
            return;
        }
        let first = self.nodes.len() as u32;
        let end = first.checked_add(BATCH).expect("a pool refuses requests before its ids run out");
        let next = |id| if id + 1 < end { NodeId(id + 1) } else { self.spare };
        self.nodes.extend((first..end).map(|id| Node { next: next(id), ..BLANK }));
        self.spare = NodeId(first);
    }

    /// Makes a taken node of the first `size` bytes of one that is in no list.
    pub fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        self.stock();
        cut_front(&mut self.nodes, &mut self.spare, id, size)
    }

    /// Makes the range above `low` a part of it. Neither is in a list.
    pub fn fuse(&mut self, low: NodeId) {
        let high = self.nodes.node(low).above;
        let above = self.nodes.node(high).above;
        self.nodes.node_mut(low).above = above;
        self.nodes.node_mut(above).below = low;
        let next = std::mem::replace(&mut self.spare, high);
        *self.nodes.node_mut(high) = Node { next, ..BLANK };
    }

    #[inline(always)]
    pub fn edit<'a>(&'a mut self, list: ListId, classes: &'a mut Classes) -> Edit<'a> {
        Edit { nodes: &mut self.nodes, spare: &mut self.spare, list, classes }
    }
}

/// The chain and one list, borrowed for a change.
pub(super) struct Edit<'a> {
    nodes: &'a mut [Node],
    spare: &'a mut NodeId,
    list: ListId,
    classes: &'a mut Classes,
}

impl Edit<'_> {
    #[inline(always)]
    pub fn at(&mut self, id: NodeId) -> &mut Node {
        self.nodes.node_mut(id)
    }

    /// Takes the first `size` bytes of a free range. The rest stays in the list.
    #[inline(always)]
    pub fn take(&mut self, id: NodeId, size: usize) -> NodeId {
        if id == NodeId::TOP {
            return cut_front(self.nodes, self.spare, id, size);
        }
        let range = self.nodes.range(id);
        let rest = range.end - range.start - size;
        if rest == 0 {
            self.unlink(id);
            return id;
        }
        self.relink(id, rest);
        cut_front(self.nodes, self.spare, id, size)
    }

    /// Frees a taken range into the list, merged with its neighbours there.
    #[inline(always)]
    pub fn free(&mut self, id: NodeId) {
        let Node { mut offset, mut below, above, .. } = *self.at(id);
        let merges_down = self.nodes.node(below).list == self.list;
        let upper = *self.at(above);
        if upper.list != self.list {
            if !merges_down {
                return self.link(id, upper.offset - offset);
            }
            self.discard(id);
            self.at(above).below = below;
            let lower = self.at(below);
            lower.above = above;
            let size = upper.offset - lower.offset;
            return self.relink(below, size);
        }
        if merges_down {
            let gone = below;
            Node { offset, below, .. } = *self.at(gone);
            self.unlink(gone);
            self.discard(gone);
        }
        self.discard(id);
        let node = self.at(above);
        (node.offset, node.below) = (offset, below);
        self.at(below).above = above;
        if above != NodeId::TOP {
            self.relink(above, self.nodes.node(upper.above).offset - offset);
        }
    }

    /// Notes the new size of a range in the list.
    #[inline(always)]
    fn relink(&mut self, id: NodeId, size: usize) {
        if id == self.classes.newest {
            self.classes.newest_size = size;
        } else {
            self.unlink(id);
            self.link(id, size);
        }
    }

    /// Takes a range out of the list, whole.
    #[inline(always)]
    pub fn unlink(&mut self, id: NodeId) {
        let Node { previous, next, class, .. } = *self.at(id);
        self.at(id).list = TAKEN;
        if id == self.classes.newest {
            self.classes.newest = NodeId::NONE;
            self.classes.newest_size = 0;
            return;
        }
        self.at(next).previous = previous;
        if previous == NodeId::NONE {
            self.classes.pop(class as usize, next);
        } else {
            self.at(previous).next = next;
        }
    }

    #[inline(always)]
    fn link(&mut self, id: NodeId, size: usize) {
        self.at(id).list = self.list;
        let older = std::mem::replace(&mut self.classes.newest, id);
        let size = std::mem::replace(&mut self.classes.newest_size, size);
        if older != NodeId::NONE {
            self.file(older, class_of(size));
        }
    }

    #[inline(always)]
    fn file(&mut self, id: NodeId, class: usize) {
        let next = self.classes.push(class, id);
        let node = self.at(id);
        (node.previous, node.next, node.class) = (NodeId::NONE, next, class as u32);
        self.at(next).previous = id;
    }

    /// Files a range of the list under a class that is not above its own.
    pub fn refile(&mut self, id: NodeId, class: usize) {
        self.unlink(id);
        self.at(id).list = self.list;
        self.file(id, class);
    }

    /// A spare node counts as taken, ready for its next use.
    #[inline(always)]
    fn discard(&mut self, id: NodeId) {
        self.at(id).next = std::mem::replace(self.spare, id);
    }
}

/// Makes a taken node of the first `size` bytes of another.
#[inline(always)]
fn cut_front(nodes: &mut [Node], spare: &mut NodeId, id: NodeId, size: usize) -> NodeId {
    let front = *spare;
    debug_assert_ne!(front, NodeId::NONE);
    let rest = nodes.node_mut(id);
    let (offset, below) = (rest.offset, rest.below);
    (rest.offset, rest.below) = (offset + size, front);
    let node = nodes.node_mut(front);
    (node.offset, node.below, node.above) = (offset, below, id);
    *spare = node.next;
    nodes.node_mut(below).above = front;
    front
}
