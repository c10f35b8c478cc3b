//! Finding, taking and merging ranges.

use std::ops::{self, Range};

use super::classes::{Classes, class_of};
use crate::align::Alignment;

/// How many ranges of the request's own class are tried, some of which may be too small. The
/// bound keeps the time constant; [`Index::search`] has none.
const OWN_CLASS_TRIES: usize = 8;

/// A range in the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// No range. It has a node, which is always taken, so links need no test before a write.
    pub const NONE: Self = Self(0);
    const TOP: Self = Self(1);
}

/// A list of free ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListId(u32);

/// The list of the ranges that anyone may use, to which the top belongs.
pub const COMMON: ListId = ListId(0);
const TAKEN: ListId = ListId(u32::MAX);

/// A place for a request within a free range. Good until the index next changes.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    node: NodeId,
    pub offset: usize,
}

impl Spot {
    pub fn is_at_top(self) -> bool {
        self.node == NodeId::TOP
    }
}

#[derive(Clone, Copy)]
struct Node {
    offset: usize,
    size: usize,
    below: NodeId,
    above: NodeId,
    /// Neighbours in the class. `next` also chains the spare nodes.
    previous: NodeId,
    next: NodeId,
    list: ListId,
    class: u32,
}

struct Nodes(Vec<Node>);

impl ops::Index<NodeId> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.0[id.0 as usize]
    }
}

impl ops::IndexMut<NodeId> for Nodes {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.0[id.0 as usize]
    }
}

pub struct Index {
    nodes: Nodes,
    spare: NodeId,
    lists: Vec<Classes>,
    /// The position of offset 0, since alignment is absolute.
    base: usize,
}

impl Index {
    /// An index of the offsets below `size`, all free.
    pub fn new(base: usize, size: usize) -> Self {
        let none = NodeId::NONE;
        let bottom = Node {
            offset: 0,
            size: 0,
            below: none,
            above: NodeId::TOP,
            previous: none,
            next: none,
            list: TAKEN,
            class: 0,
        };
        let top = Node { size, above: none, list: COMMON, ..bottom };
        Self { nodes: Nodes(vec![bottom, top]), spare: none, lists: vec![Classes::new()], base }
    }

    pub fn add_list(&mut self) -> ListId {
        self.lists.push(Classes::new());
        ListId(self.lists.len() as u32 - 1)
    }

    #[inline]
    pub fn range(&self, node: NodeId) -> Range<usize> {
        let Node { offset, size, .. } = self.nodes[node];
        offset..offset + size
    }

    #[inline]
    pub fn top(&self) -> Range<usize> {
        self.range(NodeId::TOP)
    }

    /// The ranges in `list`, from the largest class down.
    pub fn ranges(&self, list: ListId) -> impl Iterator<Item = NodeId> {
        let classes = &self.lists[list.0 as usize];
        classes.descending().flat_map(|class| self.chain(classes.head(class)))
    }

    #[inline]
    fn chain(&self, head: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(head), |&node| Some(self.nodes[node].next))
            .take_while(|&node| node != NodeId::NONE)
    }

    /// A close fit in `list`, in constant time. `size` is not 0.
    #[inline(always)]
    pub fn find(&self, list: ListId, size: usize) -> Option<Spot> {
        let (classes, class) = (&self.lists[list.0 as usize], class_of(size));
        let mut node = classes.head(class);
        let mut tries = OWN_CLASS_TRIES;
        while self.nodes[node].size < size {
            tries -= 1;
            if node == NodeId::NONE || tries == 0 {
                node = classes.head(classes.above(class)?);
                break;
            }
            node = self.nodes[node].next;
        }
        Some(Spot { node, offset: self.nodes[node].offset })
    }

    /// As [`Index::find`], at any alignment.
    pub fn find_aligned(&self, list: ListId, size: usize, alignment: Alignment) -> Option<Spot> {
        let fit = |least| self.fit(self.find(list, least)?.node, size, alignment);
        fit(size).or_else(|| fit(size.checked_add(alignment.get() - 1)?))
    }

    /// Any fit in `list`, however long it takes to find.
    pub fn search(&self, list: ListId, size: usize, alignment: Alignment) -> Option<Spot> {
        let large_enough = |&node: &NodeId| self.nodes[node].class as usize >= class_of(size);
        self.ranges(list).take_while(large_enough).find_map(|node| self.fit(node, size, alignment))
    }

    #[inline]
    pub fn find_at_top(&self, size: usize, alignment: Alignment) -> Option<Spot> {
        self.fit(NodeId::TOP, size, alignment)
    }

    #[inline]
    fn fit(&self, node: NodeId, size: usize, alignment: Alignment) -> Option<Spot> {
        let range = self.range(node);
        let padding = alignment.padding(self.base + range.start);
        (range.len().checked_sub(size)? >= padding)
            .then(|| Spot { node, offset: range.start + padding })
    }

    /// Whether [`Index::take`] is sure to find ids for its nodes.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.nodes.0.len() < u32::MAX as usize - 1
    }

    /// Takes `size` bytes at `spot`. What is left on either side stays in its list.
    #[inline(always)]
    pub fn take(&mut self, spot: Spot, size: usize) -> NodeId {
        let Spot { node, offset } = spot;
        let Node { offset: start, list, .. } = self.nodes[node];
        if node != NodeId::TOP {
            self.unlink(node);
        }
        if offset != start {
            let padding = self.cut_front(node, offset - start);
            self.link(padding, list);
        }
        if node == NodeId::TOP {
            return self.cut_front(node, size);
        }
        if self.nodes[node].size == size {
            self.nodes[node].list = TAKEN;
            return node;
        }
        let taken = self.cut_front(node, size);
        self.link(node, list);
        taken
    }

    /// Frees a taken range into `list`, merged with its neighbours there.
    #[inline(always)]
    pub fn free(&mut self, mut node: NodeId, list: ListId) {
        let Node { below, above, .. } = self.nodes[node];
        if self.nodes[below].list == list {
            self.unlink(below);
            self.absorb_below(node);
        }
        if above == NodeId::TOP {
            if list == COMMON {
                return self.absorb_below(above);
            }
        } else if self.nodes[above].list == list {
            self.unlink(above);
            self.absorb_below(above);
            node = above;
        }
        self.link(node, list);
    }

    /// Moves every range of `from` into `to`.
    pub fn drain(&mut self, from: ListId, to: ListId) {
        while let Some(class) = self.lists[from.0 as usize].above(0) {
            let node = self.lists[from.0 as usize].head(class);
            self.unlink(node);
            self.free(node, to);
        }
    }

    /// A spot for a request that is too large for the range of `list` just below the top, which
    /// starts in that range and runs on into the top. Take it with [`Index::take_across`].
    pub fn find_across(&self, list: ListId, size: usize, alignment: Alignment) -> Option<Spot> {
        let node = self.nodes[NodeId::TOP].below;
        let Node { offset, size: have, list: owner, .. } = self.nodes[node];
        let fits = owner == list && have < size && size - have <= self.top().len();
        (fits && alignment.is_aligned(self.base + offset)).then_some(Spot { node, offset })
    }

    /// As [`Index::take`], for a spot from any of the `find` methods.
    pub fn take_across(&mut self, mut spot: Spot, size: usize) -> NodeId {
        if self.nodes[spot.node].size < size {
            self.unlink(spot.node);
            self.absorb_below(NodeId::TOP);
            spot.node = NodeId::TOP;
        }
        self.take(spot, size)
    }

    /// Makes a taken node of the first `size` bytes of `node`.
    #[inline(always)]
    fn cut_front(&mut self, node: NodeId, size: usize) -> NodeId {
        let rest = &mut self.nodes[node];
        let front = Node { size, above: node, list: TAKEN, ..*rest };
        rest.offset += size;
        rest.size -= size;
        let mut id = self.spare;
        if id == NodeId::NONE {
            id = NodeId(self.nodes.0.len() as u32);
            self.nodes.0.push(front);
        } else {
            self.spare = std::mem::replace(&mut self.nodes[id], front).next;
        }
        self.nodes[node].below = id;
        self.nodes[front.below].above = id;
        id
    }

    /// Extends `node` over the one below it. Neither is linked.
    #[inline(always)]
    fn absorb_below(&mut self, node: NodeId) {
        let gone = self.nodes[node].below;
        let Node { offset, size, below, .. } = self.nodes[gone];
        self.nodes[gone].next = std::mem::replace(&mut self.spare, gone);
        let merged = &mut self.nodes[node];
        (merged.offset, merged.size, merged.below) = (offset, merged.size + size, below);
        self.nodes[below].above = node;
    }

    #[inline(always)]
    fn link(&mut self, id: NodeId, list: ListId) {
        let node = &mut self.nodes[id];
        let class = class_of(node.size);
        let next = self.lists[list.0 as usize].push(class, id);
        (node.previous, node.next, node.list, node.class) =
            (NodeId::NONE, next, list, class as u32);
        self.nodes[next].previous = id;
    }

    #[inline(always)]
    fn unlink(&mut self, id: NodeId) {
        let Node { previous, next, list, class, .. } = self.nodes[id];
        self.nodes[next].previous = previous;
        if previous == NodeId::NONE {
            self.lists[list.0 as usize].pop(class as usize, next);
        } else {
            self.nodes[previous].next = next;
        }
    }
}
