//! Addresses that join the index, and addresses that leave it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::chain::{COMMON, GAP, ListId, NodeId, Nodes, TAKEN};
use super::classes::class_of;
use super::fit::{Index, Spot};
use crate::align::Alignment;

/// How many free ranges of different lists are followed from a gap.
const NEIGHBOURS: usize = 4;

/// The outcome of one step in search of free pages.
pub enum Idle {
    /// A free range, and the whole pages in it.
    Pages(NodeId, Range<usize>),
    /// A range had none, and later steps pass it by.
    NotYet,
    None,
}

impl Index {
    /// Takes in `range`, which lies in a gap or after the end, as a taken range.
    pub fn adopt(&mut self, range: Range<usize>) -> NodeId {
        let end = self.top().end;
        if range.start >= end {
            self.chain.nodes.node_mut(NodeId::END).offset = range.end;
            if range.start > end {
                let gap = self.take(Spot { node: NodeId::TOP, offset: end }, range.start - end);
                self.mark_gap(gap);
            }
            return self.take(Spot { node: NodeId::TOP, offset: range.start }, range.len());
        }
        let (&start, &gap) = self.gaps.range(..=range.start).next_back().expect("a gap");
        debug_assert!(range.end <= self.range(gap).end);
        self.gaps.remove(&start);
        self.chain.nodes.node_mut(gap).list = TAKEN;
        if range.start > start {
            let below = self.chain.split(gap, range.start - start);
            self.mark_gap(below);
        }
        if range.end == self.range(gap).end {
            return gap;
        }
        let node = self.chain.split(gap, range.len());
        self.mark_gap(gap);
        node
    }

    fn mark_gap(&mut self, node: NodeId) {
        self.chain.nodes.node_mut(node).list = GAP;
        self.gaps.insert(self.range(node).start, node);
    }

    /// Lets a taken range go. Its addresses become a gap.
    pub fn disown(&mut self, mut node: NodeId) -> Range<usize> {
        let (range, nodes) = (self.range(node), &self.chain.nodes);
        let (below, above) = (nodes.node(node).below, nodes.node(node).above);
        if nodes.node(above).list == GAP {
            self.gaps.remove(&range.end);
            self.chain.fuse(node);
        }
        if self.chain.nodes.node(below).list == GAP {
            node = below;
            self.chain.fuse(node);
        }
        let start = self.range(node).start;
        if above == NodeId::TOP && self.top().is_empty() {
            // The end comes down, and any free range below becomes the top.
            self.gaps.remove(&start);
            self.chain.nodes.node_mut(node).list = TAKEN;
            self.free(node, COMMON);
            self.chain.nodes.node_mut(NodeId::END).offset = start;
        } else {
            self.mark_gap(node);
        }
        range
    }

    /// The start of the free bytes, in any of `lists`, that end where a gap starts at `offset`.
    pub fn free_below(&self, offset: usize, lists: &[ListId]) -> Option<Spot> {
        let nodes = &self.chain.nodes;
        let first = match offset == self.top().end {
            true => NodeId::TOP,
            false => nodes.node(*self.gaps.get(&offset)?).below,
        };
        let run = std::iter::successors(Some(first), |&id| Some(nodes.node(id).below));
        let run = run.take(NEIGHBOURS).take_while(|&id| lists.contains(&nodes.node(id).list));
        run.last().map(|node| Spot { node, offset: self.range(node).start })
    }

    /// The first free range, in any of `lists`, that starts where a gap ends at `offset`, and the
    /// end of the free bytes from there on.
    pub fn free_above(&self, offset: usize, lists: &[ListId]) -> Option<(NodeId, usize)> {
        let nodes = &self.chain.nodes;
        let (_, &gap) = self.gaps.range(..offset).next_back()?;
        let first = Some(nodes.node(gap).above).filter(|_| self.range(gap).end == offset)?;
        let run = std::iter::successors(Some(first), |&id| Some(nodes.node(id).above));
        let run = run.take(NEIGHBOURS).take_while(|&id| lists.contains(&nodes.node(id).list));
        run.last().map(|last| (first, self.range(last).end))
    }

    /// One step, in constant time, toward whole free pages in `list`: the top's, and then the
    /// largest range's.
    pub fn idle(&mut self, list: ListId, page: Alignment) -> Idle {
        if let (COMMON, pages) = (list, page.inward(self.top()))
            && !pages.is_empty()
        {
            return Idle::Pages(NodeId::TOP, pages);
        }
        let (newest, size) = (self.classes(list).newest, self.classes(list).newest_size);
        if size >= page.get() {
            self.edit(list).refile(newest, class_of(size));
        }
        let Some(node) = self.ranges(list, page.get()).next() else { return Idle::None };
        let pages = page.inward(self.range(node));
        if !pages.is_empty() {
            return Idle::Pages(node, pages);
        }
        // It straddles two pages. Filed as shorter than one, it still serves small requests.
        self.edit(list).refile(node, class_of(page.get() - 1));
        Idle::NotYet
    }

    /// Every run of free ranges, whatever their lists, that has a range of `size` bytes or the top.
    pub fn free_runs(&self, size: usize) -> Vec<Range<usize>> {
        let nodes = &self.chain.nodes;
        let is_free = |id: &NodeId| ![TAKEN, GAP].contains(&nodes.node(*id).list);
        let lists = (0..=self.others.len() as u32).map(ListId);
        let mut seen = BTreeSet::new();
        let run = |id| {
            let above = |&id: &NodeId| Some(nodes.node(id).above).filter(is_free);
            let below = |&id: &NodeId| Some(nodes.node(id).below).filter(is_free);
            if above(&id).is_none() && below(&id).is_none() {
                return Some(self.range(id));
            }
            let first = std::iter::successors(Some(id), below).last()?;
            let last = std::iter::successors(Some(id), above).last()?;
            let run = self.range(first).start..self.range(last).end;
            seen.insert(run.start).then_some(run)
        };
        let ranges = lists.flat_map(|list| self.ranges(list, size)).chain([NodeId::TOP]);
        ranges.filter_map(run).collect()
    }
}
