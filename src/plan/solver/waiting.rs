//! The blocks that wait for a place, indexed to answer "which is the most urgent inside this span?"

use std::cmp::Ordering;

use super::part::{Part, Span};

/// The rank of a block that is gone, and the best rank of an empty subtree.
const GONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Node {
    block: u32,
    span: Span,
    rank: u32,
    /// The lowest rank in the subtree.
    best: u32,
    /// The latest start and the earliest end in the subtree: a span that does not reach both
    /// contains none of its blocks.
    latest_start: u32,
    earliest_end: u32,
}

/// A k-d tree over the points (start, end), stored in order: a slice's root is its middle. It takes
/// linear memory, a query visits O(√n) nodes at worst, and recursion is only log n deep.
pub(super) struct Waiting {
    nodes: Vec<Node>,
}

impl Waiting {
    /// An index of the blocks that have no fixed offset. None waits until [`Self::fill`].
    pub fn new(part: Part) -> Self {
        let mut nodes: Vec<Node> = (0..)
            .zip(part.blocks)
            .filter(|(_, block)| block.fixed.is_none())
            .map(|(index, block)| Node {
                block: index,
                span: block.span,
                rank: GONE,
                best: GONE,
                latest_start: 0,
                earliest_end: u32::MAX,
            })
            .collect();
        arrange(&mut nodes, true);
        Self { nodes }
    }

    /// Makes every block wait. The lower its rank, the more urgent it is.
    pub fn fill(&mut self, ranks: &[u32]) {
        fill(&mut self.nodes, ranks);
    }

    /// Removes and returns the most urgent block that lives wholly inside `span`.
    pub fn take_inside(&mut self, span: Span) -> Option<usize> {
        let mut found = (GONE, 0);
        find(&self.nodes, 0, span, &mut found);
        let (rank, position) = found;
        (rank != GONE).then(|| {
            remove(&mut self.nodes, position);
            self.nodes[position].block as usize
        })
    }
}

fn arrange(nodes: &mut [Node], by_start: bool) {
    if nodes.len() > 1 {
        let (left, _, right) = nodes.select_nth_unstable_by_key(nodes.len() / 2, |node| {
            let Span { start, end } = node.span;
            if by_start { (start, end) } else { (end, start) }
        });
        arrange(left, !by_start);
        arrange(right, !by_start);
    }
}

fn fill(nodes: &mut [Node], ranks: &[u32]) {
    if !nodes.is_empty() {
        let middle = nodes.len() / 2;
        fill(&mut nodes[..middle], ranks);
        fill(&mut nodes[middle + 1..], ranks);
        nodes[middle].rank = ranks[nodes[middle].block as usize];
        summarise(nodes);
    }
}

/// Lowers `found`, a rank and a position, to the best in this subtree, which begins at `base`.
fn find(nodes: &[Node], base: usize, span: Span, found: &mut (u32, usize)) {
    let middle = nodes.len() / 2;
    let Some(root) = nodes.get(middle) else {
        return;
    };
    if root.best >= found.0 || root.latest_start < span.start || root.earliest_end > span.end {
        return;
    }
    if root.rank < found.0 && span.contains(root.span) {
        *found = (root.rank, base + middle);
    }
    let best = |nodes: &[Node]| nodes.get(nodes.len() / 2).map_or(GONE, |root| root.best);
    let (left, right) = (&nodes[..middle], &nodes[middle + 1..]);
    if best(left) < best(right) {
        find(left, base, span, found);
        find(right, base + middle + 1, span, found);
    } else {
        find(right, base + middle + 1, span, found);
        find(left, base, span, found);
    }
}

fn remove(nodes: &mut [Node], position: usize) {
    let middle = nodes.len() / 2;
    match position.cmp(&middle) {
        Ordering::Less => remove(&mut nodes[..middle], position),
        Ordering::Equal => nodes[middle].rank = GONE,
        Ordering::Greater => remove(&mut nodes[middle + 1..], position - middle - 1),
    }
    summarise(nodes);
}

/// Recomputes the root's summary from its own block and its children's summaries.
fn summarise(nodes: &mut [Node]) {
    let middle = nodes.len() / 2;
    let mut root = nodes[middle];
    (root.best, root.latest_start, root.earliest_end) = match root.rank {
        GONE => (GONE, 0, u32::MAX),
        rank => (rank, root.span.start, root.span.end),
    };
    for side in [&nodes[..middle], &nodes[middle + 1..]] {
        if let Some(child) = side.get(side.len() / 2) {
            root.best = root.best.min(child.best);
            root.latest_start = root.latest_start.max(child.latest_start);
            root.earliest_end = root.earliest_end.min(child.earliest_end);
        }
    }
    nodes[middle] = root;
}
