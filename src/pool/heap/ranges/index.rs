//! The ranges of one heap: finding a fit, and adding and removing addresses.

use std::collections::BTreeMap;
use std::ops::Range;

use super::chain::{Chain, END, Kind, Lists, Node};
use super::classes::{Classes, NodeId, class_of};
use super::recent::Recent;
use crate::align::Alignment;
use crate::lender::Grid;

/// How many ranges of one class are compared. The bound keeps the time constant.
const TRIES: usize = 8;
/// A block that takes under one in so many bytes of a free range goes to that range's far end. Large
/// blocks start at the near end, so a small one that outlives them does not cut their room in two.
/// Anything from 32 to 256 does about as well. Below that, a model's activations count as small, and
/// a range fills from both ends.
const SMALL: usize = 128;

pub struct Index {
    nodes: Vec<Node>,
    lists: Lists,
    recent: Recent,
    /// By their ends.
    gaps: BTreeMap<usize, NodeId>,
}

impl Index {
    /// An index without addresses.
    pub fn new() -> Self {
        let (top, latest, unused) = Default::default();
        Self {
            nodes: vec![
                Node::default(),
                Node { size: usize::MAX, kind: Kind::Gap, ..<_>::default() },
            ],
            lists: Lists { classes: Classes::new(), top, latest, unused },
            recent: Recent::default(),
            gaps: BTreeMap::from([(usize::MAX, END)]),
        }
    }

    #[inline(always)]
    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }

    #[inline(always)]
    fn chain(&mut self) -> Chain<'_> {
        Chain { nodes: &mut self.nodes, lists: &mut self.lists }
    }

    #[inline(always)]
    pub fn range(&self, id: NodeId) -> Range<usize> {
        self.node(id).start..self.node(id).start + self.node(id).size
    }

    #[inline(always)]
    pub fn size(&self, id: NodeId) -> usize {
        self.node(id).size
    }

    /// Whether the ids of nodes are about to run out.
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
        let (Lists { classes, top, latest, .. }, class) = (&self.lists, class_of(size));
        let newest = self.node(*latest);
        let listed = self.best_in(classes.head(class), size);
        let listed = listed.or_else(|| self.best_in(classes.head(classes.above(class)?), size));
        match listed {
            Some((id, node)) if newest.size < size || node.rank() < newest.rank() => Some(id),
            _ if newest.size >= size => Some(*latest),
            _ => (self.node(*top).size >= size).then_some(*top),
        }
    }

    #[inline(always)]
    fn best_in(&self, head: NodeId, size: usize) -> Option<(NodeId, &Node)> {
        let first = self.list(head).next()?;
        if first.1.older == NodeId::NONE {
            return (first.1.size >= size).then_some(first);
        }
        self.best_of_several(head, size).map(|id| (id, self.node(id)))
    }

    #[inline(never)]
    fn best_of_several(&self, head: NodeId, size: usize) -> Option<NodeId> {
        let fits = self.list(head).take(TRIES).filter(|(_, node)| node.size >= size);
        fits.min_by_key(|(_, node)| node.rank()).map(|(id, _)| id)
    }

    #[inline(always)]
    fn list(&self, mut next: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        std::iter::from_fn(move || {
            let node = (next != NodeId::NONE).then(|| self.node(next))?;
            Some((std::mem::replace(&mut next, node.older), node))
        })
    }

    /// Where in a free range a block of `size` bytes should start.
    #[inline(always)]
    fn place_in(&self, id: NodeId, size: usize) -> usize {
        let node = self.node(id);
        let is_small = size < node.size / SMALL && id != self.lists.top;
        if is_small { node.start + node.size - size } else { node.start }
    }

    /// The fast path: takes `size` bytes from the best fit, unless they would start after
    /// `last_start` or the index would have to grow.
    #[inline(always)]
    pub fn take(&mut self, size: usize, last_start: usize) -> Option<(NodeId, usize)> {
        if !self.recent.is_empty() {
            match self.recent.take(size) {
                Some(id) if self.node(id).start <= last_start => {
                    return Some((id, self.node(id).start));
                }
                Some(id) => self.free(id),
                None => {}
            }
            self.merge_recent();
        }
        let id = self.best_fit(size)?;
        let (start, mut chain) = (self.place_in(id, size), self.chain());
        if start > last_start || chain.lists.unused == NodeId::NONE {
            return None;
        }
        chain.unlist(id);
        let (taken, rest) = match start - chain.at(id).start {
            0 if chain.at(id).size == size => return Some((id, start)),
            0 => (chain.split(id, size), id),
            before => (id, chain.split(id, before)),
        };
        chain.list(rest);
        Some((taken, start))
    }

    /// As [`take`](Self::take), for a range that starts on `grid`.
    pub fn take_on(&mut self, grid: Grid, size: usize, last_start: usize) -> Option<NodeId> {
        self.merge_recent();
        let fit = |id| {
            let range = self.range(id);
            let last = range.end.checked_sub(size)?.min(last_start);
            let start = grid.next(self.place_in(id, size))?.min(grid.previous(last)?);
            (start >= range.start).then_some((id, start))
        };
        let best = |size| self.best_fit(size).and_then(fit);
        let (id, start) = best(size)
            .or_else(|| best(size.checked_add(grid.period - 1)?))
            .or_else(|| fit(self.lists.top))?;
        self.chain().unlist(id);
        Some(self.keep(id, start..start + size))
    }

    /// Takes exactly `range`, if it is free. This takes time for each free range that is as long.
    pub fn take_at(&mut self, range: Range<usize>) -> Option<NodeId> {
        self.merge_recent();
        let covers =
            |&id: &NodeId| self.node(id).start <= range.start && range.end <= self.range(id).end;
        let id = self.free_nodes(range.len(), |_| true).find(covers)?;
        self.chain().unlist(id);
        Some(self.keep(id, range))
    }

    /// Frees a taken range, merged with its free neighbours.
    pub fn free(&mut self, id: NodeId) {
        self.chain().free(id);
    }

    /// The same, except that a small range may stay as it is until the next request.
    #[inline(always)]
    pub fn free_lazily(&mut self, id: NodeId) {
        if !self.recent.push(id, self.size(id)) {
            self.chain().free(id);
        }
    }

    #[inline(never)]
    fn merge_recent(&mut self) {
        let mut chain = Chain { nodes: &mut self.nodes, lists: &mut self.lists };
        self.recent.drain().for_each(|id| chain.free(id));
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

    /// As [`Chain::split`], at an offset. It leaves an unused node for the fast path.
    fn split(&mut self, id: NodeId, at: usize) -> NodeId {
        while self.lists.unused == NodeId::NONE
            || self.node(self.lists.unused).older == NodeId::NONE
        {
            self.nodes.push(Node { older: self.lists.unused, ..Node::default() });
            self.lists.unused = NodeId(self.nodes.len() as u32 - 1);
        }
        let size = at - self.node(id).start;
        self.chain().split(id, size)
    }

    /// `outside`, which lies in a gap, together with the free ranges that it touches.
    pub fn widen(&self, outside: Range<usize>) -> Range<usize> {
        let gap = self.node(self.gap_at(outside.start));
        let free = |id| (self.node(id).kind == Kind::Free).then(|| self.range(id));
        let below = free(gap.below).filter(|free| free.end == outside.start);
        let above = free(gap.above).filter(|free| free.start == outside.end);
        below.map_or(outside.start, |free| free.start)..above.map_or(outside.end, |free| free.end)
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
            self.chain().at(before).kind = Kind::Gap;
            self.gaps.insert(new.start, before);
        }
        let mut id = if new.end < self.range(gap).end {
            self.split(gap, new.end)
        } else {
            self.gaps.remove(&new.end).unwrap_or(gap)
        };
        let mut chain = self.chain();
        chain.at(id).kind = Kind::Taken;
        if gap == END && chain.lists.top != NodeId::NONE {
            let was_top = std::mem::take(&mut chain.lists.top);
            chain.list(was_top);
        }

        let (below, above) = (chain.at(id).below, chain.at(id).above);
        if block.start < new.start {
            chain.unlist(below);
            chain.join(below, id);
        }
        if block.end > new.end {
            chain.unlist(above);
            id = chain.join(id, above);
        }
        self.keep(id, block.start.min(new.start)..block.end.max(new.end))
    }

    /// Takes the addresses of a taken range out of the heap.
    pub fn disown(&mut self, mut id: NodeId) {
        let Node { start, below, above, .. } = *self.node(id);
        if self.node(below).kind == Kind::Gap {
            self.gaps.remove(&start);
            self.chain().join(below, id);
        }
        if self.node(above).kind == Kind::Gap {
            id = self.chain().join(id, above);
        }
        self.chain().at(id).kind = Kind::Gap;
        self.gaps.insert(self.range(id).end, id);
    }

    /// The free ranges of at least `size` bytes, and perhaps a few shorter ones. Each class's list
    /// ends at its first range that is not `wanted`.
    fn free_nodes(&self, size: usize, wanted: fn(&Node) -> bool) -> impl Iterator<Item = NodeId> {
        let class = move |head| self.list(head).take_while(move |(_, node)| wanted(node));
        let listed =
            self.lists.classes.heads_from(class_of(size)).flat_map(class).map(|(id, _)| id);
        listed.chain([self.lists.latest, self.lists.top]).filter(|&id| id != NodeId::NONE)
    }

    pub fn free_ranges(&mut self, size: usize) -> impl Iterator<Item = Range<usize>> {
        self.merge_recent();
        self.free_nodes(size, |_| true).map(|id| self.range(id))
    }

    /// The free ranges that have a whole page. The caller goes on to disown those pages.
    pub fn find_free_pages(&mut self, page: Alignment) -> Vec<NodeId> {
        self.merge_recent();
        // A list has its newest first, so all that follow a searched range are searched too.
        let mut found: Vec<_> = self.free_nodes(page.get(), |node| !node.searched).collect();
        found.retain(|&id| {
            self.chain().at(id).searched = page.inward(self.range(id)).is_empty();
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
        self.chain().unlist(id);
        let id = self.keep(id, pages.clone());
        self.disown(id);
        Some(pages)
    }

    /// The heap's addresses.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> {
        let mut from = 0;
        let before = move |(&end, &gap)| std::mem::replace(&mut from, end)..self.node(gap).start;
        self.gaps.iter().map(before).filter(|range| !range.is_empty())
    }

    /// Panics unless every invariant holds.
    #[cfg(any(test, feature = "invariants"))]
    pub fn check(&self) {
        let (mut id, mut nodes, mut free, mut gaps) = (END, 1, 0, 0);
        while id != NodeId::NONE {
            let (node, below) = (self.node(id), self.node(self.node(id).below));
            assert!(node.size > 0 && below.start + below.size == node.start);
            assert!(node.below == NodeId::NONE || below.above == id);
            assert!(node.kind == Kind::Taken || node.kind != below.kind, "equals are merged");
            assert!(node.kind != Kind::Gap || self.gaps[&self.range(id).end] == id);
            free += usize::from(node.kind == Kind::Free);
            gaps += usize::from(node.kind == Kind::Gap);
            (id, nodes) = (node.below, nodes + 1);
        }
        let unused = self.list(self.lists.unused).count();
        assert_eq!((nodes + unused, gaps), (self.nodes.len(), self.gaps.len()));
        let is_free = |&id: &NodeId| self.node(id).kind == Kind::Free;
        assert_eq!(self.free_nodes(0, |_| true).inspect(|id| assert!(is_free(id))).count(), free);
        for head in self.lists.classes.heads_from(0) {
            let mut newer = NodeId::NONE;
            for (id, node) in self.list(head) {
                assert!(
                    node.newer == newer && self.lists.classes.head(class_of(node.size)) == head
                );
                newer = id;
            }
        }
    }
}
