//! The ranges of one heap.
//!
//! ```text
//!   chain:  │ gap │ taken │ free │ taken │ gap │ taken │ free │ gap ...
//!                             │                            └─ the top, which is used last
//!   free lists, by size class ┘
//! ```
//!
//! The chain links every range to its neighbours, so a freed one merges with them at once. A gap
//! is addresses that the heap does not have.

use std::collections::BTreeMap;
use std::ops::Range;

use super::classes::{Classes, NodeId, class_of};
use super::grid::Grid;
use crate::align::Alignment;

/// How many ranges of one class are compared. The bound keeps the time constant.
const TRIES: usize = 8;
/// The gap that ends the chain.
const END: NodeId = NodeId(1);

#[derive(Clone, Copy, PartialEq, Debug)]
enum Kind {
    Taken,
    Free,
    Gap,
}

#[derive(Clone, Copy)]
struct Node {
    start: usize,
    end: usize,
    /// Its neighbours in the chain.
    below: NodeId,
    above: NodeId,
    /// Its neighbours in a free list, which has the newest first.
    newer: NodeId,
    older: NodeId,
    kind: Kind,
    /// Whether this free range is known to have no whole page.
    searched: bool,
}

pub struct Index {
    /// The first is `NONE`, which takes the writes that would go to a missing neighbour.
    nodes: Vec<Node>,
    unused: Vec<NodeId>,
    classes: Classes,
    /// The free range before `END`, or `NONE`. It is in no list.
    top: NodeId,
    /// By their ends.
    gaps: BTreeMap<usize, NodeId>,
}

impl Index {
    /// An index without addresses.
    pub fn new() -> Self {
        let [below, above, newer, older] = [NodeId::NONE; 4];
        let (kind, searched) = (Kind::Taken, false);
        let none = Node { start: 0, end: 0, below, above, newer, older, kind, searched };
        Self {
            nodes: vec![none, Node { end: usize::MAX, kind: Kind::Gap, ..none }],
            unused: Vec::new(),
            classes: Classes::new(),
            top: NodeId::NONE,
            gaps: BTreeMap::from([(usize::MAX, END)]),
        }
    }

    #[inline(always)]
    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }

    #[inline(always)]
    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }

    #[inline(always)]
    pub fn range(&self, id: NodeId) -> Range<usize> {
        self.node(id).start..self.node(id).end
    }

    /// Whether the ids of nodes are about to run out.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.nodes.len() > 4_000_000_000
    }

    /// Where the heap's addresses end. 0 if it has none.
    pub fn end(&self) -> usize {
        self.node(END).start
    }

    /// The shortest free range of at least `size` bytes, the lowest among equals, and the top only
    /// if no other fits.
    #[inline(always)]
    fn best_fit(&self, size: usize) -> Option<NodeId> {
        let class = class_of(size);
        self.best_in(class, size)
            .or_else(|| self.best_in(self.classes.above(class)?, size))
            .or_else(|| (self.range(self.top).len() >= size).then_some(self.top))
    }

    #[inline(always)]
    fn best_in(&self, class: usize, size: usize) -> Option<NodeId> {
        let ranges = self.list(self.classes.head(class)).take(TRIES);
        let fits = ranges.filter(|(_, node)| node.end - node.start >= size);
        fits.min_by_key(|(_, node)| (node.end - node.start, node.start)).map(|(id, _)| id)
    }

    #[inline(always)]
    fn list(&self, mut next: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        std::iter::from_fn(move || {
            let node = (next != NodeId::NONE).then(|| self.node(next))?;
            Some((std::mem::replace(&mut next, node.older), node))
        })
    }

    /// Takes `size` bytes from the best fit, unless they would start after `last_start`.
    #[inline(always)]
    pub fn take(&mut self, size: usize, last_start: usize) -> Option<(NodeId, usize)> {
        let id = self.best_fit(size)?;
        let Range { start, end } = self.range(id);
        if start > last_start || self.is_full() {
            return None;
        }
        self.unlist(id);
        if start + size == end {
            return Some((id, start));
        }
        let taken = self.split(id, start + size);
        self.enlist(id);
        Some((taken, start))
    }

    /// As [`take`](Self::take), for a range that starts on `grid`.
    pub fn take_on(&mut self, grid: Grid, size: usize, last_start: usize) -> Option<NodeId> {
        let fit = |id| {
            let start = grid.next(self.range(id).start).filter(|&start| start <= last_start)?;
            (start.checked_add(size)? <= self.range(id).end).then_some((id, start))
        };
        let best = |size| self.best_fit(size).and_then(fit);
        let (id, start) = best(size)
            .or_else(|| best(size.checked_add(grid.period - 1)?))
            .or_else(|| fit(self.top))?;
        self.unlist(id);
        Some(self.keep(id, start..start + size))
    }

    /// Frees a taken range, merged with its free neighbours.
    #[inline(always)]
    pub fn free(&mut self, mut id: NodeId) {
        let Node { below, above, kind, .. } = *self.node(id);
        debug_assert_eq!(kind, Kind::Taken);
        if self.node(below).kind == Kind::Free {
            self.unlist(below);
            self.join(below, id);
        }
        if self.node(above).kind == Kind::Free {
            self.unlist(above);
            id = self.join(id, above);
        }
        self.enlist(id);
    }

    /// Frees all of a taken range but `part`, and gives that.
    pub fn keep(&mut self, mut id: NodeId, part: Range<usize>) -> NodeId {
        if self.range(id).start < part.start {
            let before = self.split(id, part.start);
            self.free(before);
        }
        if part.end < self.range(id).end {
            let after = id;
            id = self.split(after, part.end);
            self.free(after);
        }
        id
    }

    /// `outside`, which lies in a gap, together with the free ranges that it touches.
    pub fn widen(&self, outside: Range<usize>) -> Range<usize> {
        let gap = self.node(self.gap_at(outside.start));
        let free = |id| Some(self.node(id)).filter(|node| node.kind == Kind::Free);
        let below = free(gap.below).filter(|node| node.end == outside.start);
        let above = free(gap.above).filter(|node| node.start == outside.end);
        below.map_or(outside.start, |node| node.start)..above.map_or(outside.end, |node| node.end)
    }

    fn gap_at(&self, offset: usize) -> NodeId {
        self.gaps.range(offset + 1..).next().map_or(END, |(_, &id)| id)
    }

    /// Adds addresses to the heap. Gives one taken range: those, and whatever `block` covers of the
    /// free ranges on either side.
    pub fn adopt(&mut self, new: Range<usize>, block: Range<usize>) -> NodeId {
        let gap = self.gap_at(new.start);
        debug_assert!(!new.is_empty() && self.range(gap).start <= new.start);
        debug_assert!(new.end <= self.range(gap).end);
        if self.range(gap).start < new.start {
            let before = self.split(gap, new.start);
            self.gaps.insert(new.start, before);
        }
        let mut id = match new.end < self.range(gap).end {
            true => self.split(gap, new.end),
            false => self.gaps.remove(&new.end).unwrap_or(gap),
        };
        self.node_mut(id).kind = Kind::Taken;
        if gap == END && self.top != NodeId::NONE {
            let was_top = std::mem::replace(&mut self.top, NodeId::NONE);
            self.enlist(was_top);
        }

        let Node { below, above, .. } = *self.node(id);
        if block.start < new.start {
            self.unlist(below);
            self.join(below, id);
        }
        if block.end > new.end {
            self.unlist(above);
            id = self.join(id, above);
        }
        self.keep(id, block.start.min(new.start)..block.end.max(new.end))
    }

    /// Takes the addresses of a taken range out of the heap.
    pub fn disown(&mut self, mut id: NodeId) {
        let Node { start, below, above, .. } = *self.node(id);
        if self.node(below).kind == Kind::Gap {
            self.gaps.remove(&start);
            self.join(below, id);
        }
        if self.node(above).kind == Kind::Gap {
            id = self.join(id, above);
        }
        self.node_mut(id).kind = Kind::Gap;
        self.gaps.insert(self.range(id).end, id);
    }

    /// The free ranges that have a whole page. The caller goes on to disown those pages.
    pub fn find_free_pages(&mut self, page: Alignment) -> Vec<NodeId> {
        // A list has its newest first, so all that follow a searched range are searched too.
        let unsearched = |head| self.list(head).take_while(|(_, node)| !node.searched);
        let listed = self.classes.heads_from(class_of(page.get())).flat_map(unsearched);
        let mut found: Vec<_> = listed.map(|(id, _)| id).chain([self.top]).collect();
        found.retain(|&id| {
            self.node_mut(id).searched = page.inward(self.range(id)).is_empty();
            !self.node(id).searched
        });
        found
    }

    /// Takes the whole pages of a range out of the heap, if it is still free, and gives them.
    pub fn disown_free_pages(&mut self, id: NodeId, page: Alignment) -> Option<Range<usize>> {
        let pages = page.inward(self.range(id));
        if self.node(id).kind != Kind::Free || pages.is_empty() {
            return None;
        }
        self.unlist(id);
        let id = self.keep(id, pages.clone());
        self.disown(id);
        Some(pages)
    }

    /// The free ranges of at least `size` bytes, and perhaps a few shorter ones.
    pub fn free_ranges(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let listed = self.classes.heads_from(class_of(size)).flat_map(|head| self.list(head));
        listed.map(|(id, _)| id).chain([self.top]).map(|id| self.range(id))
    }

    /// The heap's addresses.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> {
        let mut from = 0;
        let before = move |(&end, &gap)| std::mem::replace(&mut from, end)..self.node(gap).start;
        self.gaps.iter().map(before).filter(|range| !range.is_empty())
    }

    /// Cuts a range that is in no list at `at`. It keeps the upper part; the lower is given.
    #[inline(always)]
    fn split(&mut self, id: NodeId, at: usize) -> NodeId {
        let lower = Node { end: at, above: id, ..*self.node(id) };
        let new = self.unused.pop().unwrap_or_else(|| self.add_node());
        *self.node_mut(new) = lower;
        self.node_mut(lower.below).above = new;
        let upper = self.node_mut(id);
        (upper.start, upper.below) = (at, new);
        new
    }

    #[cold]
    fn add_node(&mut self) -> NodeId {
        self.nodes.push(self.nodes[0]);
        NodeId(self.nodes.len() as u32 - 1)
    }

    /// Undoes [`split`](Self::split): the upper range takes in the lower, and is given.
    #[inline(always)]
    fn join(&mut self, lower: NodeId, upper: NodeId) -> NodeId {
        let Node { start, below, .. } = *self.node(lower);
        self.node_mut(below).above = upper;
        let node = self.node_mut(upper);
        (node.start, node.below) = (start, below);
        self.unused.push(lower);
        upper
    }

    /// Makes a range free.
    #[inline(always)]
    fn enlist(&mut self, id: NodeId) {
        let Node { start, end, above, .. } = *self.node(id);
        let mut older = NodeId::NONE;
        if above == END {
            self.top = id;
        } else {
            older = self.classes.set_head(class_of(end - start), id);
            self.node_mut(older).newer = id;
        }
        let node = self.node_mut(id);
        (node.kind, node.searched) = (Kind::Free, false);
        (node.newer, node.older) = (NodeId::NONE, older);
    }

    /// Makes a free range taken.
    #[inline(always)]
    fn unlist(&mut self, id: NodeId) {
        let node = self.node_mut(id);
        debug_assert_eq!(node.kind, Kind::Free);
        node.kind = Kind::Taken;
        let Node { start, end, newer, older, .. } = *node;
        if id == self.top {
            self.top = NodeId::NONE;
            return;
        }
        self.node_mut(older).newer = newer;
        match newer {
            NodeId::NONE => _ = self.classes.set_head(class_of(end - start), older),
            _ => self.node_mut(newer).older = older,
        }
    }

    /// Panics unless every invariant holds.
    pub fn check(&self) {
        let (mut id, mut nodes, mut free, mut gaps) = (END, 1, 0, 0);
        while id != NodeId::NONE {
            let (node, below) = (self.node(id), self.node(self.node(id).below));
            assert!(node.start < node.end && below.end == node.start);
            assert!(node.below == NodeId::NONE || below.above == id);
            assert!(node.kind == Kind::Taken || node.kind != below.kind, "equals are merged");
            assert!(node.kind != Kind::Gap || self.gaps[&node.end] == id);
            free += usize::from(node.kind == Kind::Free && id != self.top);
            gaps += usize::from(node.kind == Kind::Gap);
            (id, nodes) = (node.below, nodes + 1);
        }
        assert_eq!((nodes + self.unused.len(), gaps), (self.nodes.len(), self.gaps.len()));
        for head in self.classes.heads_from(0) {
            let mut newer = NodeId::NONE;
            for (id, node) in self.list(head) {
                assert!(node.kind == Kind::Free && node.newer == newer);
                assert!(self.classes.head(class_of(node.end - node.start)) == head);
                (newer, free) = (id, free - 1);
            }
        }
        assert_eq!(free, 0, "every free range but the top is in a list");
    }
}
