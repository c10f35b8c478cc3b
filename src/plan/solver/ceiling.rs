//! The fixed blocks that the skyline has not reached, indexed to answer "which is the lowest over
//! this span?"

use super::part::{Part, Span};

/// A fixed block's offset and index.
type Entry = (u64, usize);

const OPEN: Entry = (u64::MAX, 0);

/// A segment tree over the sections: node 1 is the root, and the children of `n` are `2n` and
/// `2n + 1`. A block is listed at the few nodes that together make up its span.
pub(super) struct Ceiling {
    /// For each node its blocks, the lowest last. No nodes at all if no block is fixed.
    listed: Vec<Vec<Entry>>,
    /// For each node, the lowest block in its subtree.
    lowest: Vec<Entry>,
}

impl Ceiling {
    pub fn new(part: Part) -> Self {
        let blocks = part.blocks.iter().zip(0..);
        let mut fixed: Vec<Entry> = blocks.filter_map(|(b, at)| Some((b.fixed?, at))).collect();
        fixed.sort_unstable();
        let nodes = if fixed.is_empty() { 0 } else { 2 * part.sections.next_power_of_two() };
        let mut ceiling = Self { listed: vec![Vec::new(); nodes], lowest: vec![OPEN; nodes] };
        for &entry in fixed.iter().rev() {
            cover(nodes, part.blocks[entry.1].span, |node| ceiling.listed[node].push(entry));
        }
        (1..nodes).rev().for_each(|node| ceiling.summarise(node));
        ceiling
    }

    /// The lowest block that is live in any section of `span`.
    pub fn lowest(&self, span: Span) -> Option<Entry> {
        let nodes = self.lowest.len();
        if nodes == 0 {
            return None;
        }
        let mut lowest = OPEN;
        cover(nodes, span, |node| lowest = lowest.min(self.lowest[node]));
        over_ends(nodes, span, |node| lowest = lowest.min(self.lowest_listed(node)));
        (lowest != OPEN).then_some(lowest)
    }

    /// Removes the block that lives for just `span`, and is the lowest in all of it.
    pub fn remove_lowest(&mut self, span: Span) {
        let nodes = self.lowest.len();
        cover(nodes, span, |node| {
            self.listed[node].pop();
            self.summarise(node);
        });
        over_ends(nodes, span, |node| self.summarise(node));
    }

    fn lowest_listed(&self, node: usize) -> Entry {
        self.listed[node].last().copied().unwrap_or(OPEN)
    }

    fn summarise(&mut self, node: usize) {
        let children = self.lowest.get(2 * node..2 * node + 2).unwrap_or_default();
        self.lowest[node] = children.iter().copied().fold(self.lowest_listed(node), Entry::min);
    }
}

/// Visits the nodes that together make up `span`.
fn cover(nodes: usize, span: Span, mut visit: impl FnMut(usize)) {
    let (mut start, mut end) = (nodes / 2 + span.start as usize, nodes / 2 + span.end as usize);
    while start < end {
        if start % 2 == 1 {
            visit(start);
        }
        if end % 2 == 1 {
            visit(end - 1);
        }
        (start, end) = (start.div_ceil(2), end / 2);
    }
}

/// Visits the nodes above the first and the last section of `span`, from the bottom up.
fn over_ends(nodes: usize, span: Span, mut visit: impl FnMut(usize)) {
    let (mut first, mut last) =
        (nodes / 2 + span.start as usize, nodes / 2 + span.end as usize - 1);
    while first > 1 {
        (first, last) = (first / 2, last / 2);
        visit(first);
        if last != first {
            visit(last);
        }
    }
}
