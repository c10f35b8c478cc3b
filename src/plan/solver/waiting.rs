//! The blocks that wait for a place, indexed to answer "which is the most urgent inside this span?"

use std::cmp::Ordering;

use super::meter::{Expired, Meter};
use super::order::log2;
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
    /// The logarithms of the block's size, and of the least size in the subtree.
    size: u32,
    smallest: u32,
}

/// A block that was taken, with what it takes to put it back.
#[derive(Clone, Copy)]
pub(super) struct Taken {
    pub block: usize,
    position: usize,
    rank: u32,
}

/// The blocks that are asked for.
struct Query {
    inside: Span,
    /// Of those that overlap this span, only the ones whose `size` is at most `room`.
    roof: Span,
    room: u32,
}

/// A k-d tree over the points (start, end), stored in order: a slice's root is its middle. It takes
/// linear memory, a query visits O(√n) nodes at worst, and recursion is only log n deep.
pub(super) struct Waiting {
    nodes: Vec<Node>,
}

impl Waiting {
    /// An index of the blocks that have no fixed offset. None waits until [`Self::fill`].
    pub fn new(part: Part, meter: &mut Meter) -> Result<Self, Expired> {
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
                size: log2(block.size),
                smallest: u32::MAX,
            })
            .collect();
        arrange(&mut nodes, true, meter)?;
        Ok(Self { nodes })
    }

    /// Makes every block wait. The lower its rank, the more urgent it is.
    pub fn fill(&mut self, ranks: &[u32]) {
        fill(&mut self.nodes, ranks);
    }

    /// Removes and returns the most urgent block that lives wholly inside `span`. A `roof` is a
    /// span and the room under it. Most blocks that it has no room for are passed over.
    pub fn take_inside(&mut self, span: Span, roof: Option<(Span, u64)>) -> Option<Taken> {
        let (roof, room) = roof.map_or((span, u32::MAX), |(roof, room)| (roof, log2(room)));
        let mut found = (GONE, 0);
        find(&self.nodes, 0, &Query { inside: span, roof, room }, &mut found);
        let (rank, position) = found;
        (rank != GONE).then(|| {
            set_rank(&mut self.nodes, position, GONE);
            Taken { block: self.nodes[position].block as usize, position, rank }
        })
    }

    pub fn put_back(&mut self, taken: Taken) {
        set_rank(&mut self.nodes, taken.position, taken.rank);
    }
}

fn arrange(nodes: &mut [Node], by_start: bool, meter: &mut Meter) -> Result<(), Expired> {
    if nodes.len() > 1 {
        meter.spend(nodes.len())?;
        let (left, _, right) = nodes.select_nth_unstable_by_key(nodes.len() / 2, |node| {
            let Span { start, end } = node.span;
            if by_start { (start, end, node.block) } else { (end, start, node.block) }
        });
        arrange(left, !by_start, meter)?;
        arrange(right, !by_start, meter)?;
    }
    Ok(())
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
fn find(nodes: &[Node], base: usize, query: &Query, found: &mut (u32, usize)) {
    let middle = nodes.len() / 2;
    let Some(root) = nodes.get(middle) else {
        return;
    };
    let Query { inside: span, roof, room } = *query;
    if root.best >= found.0 || root.latest_start < span.start || root.earliest_end > span.end {
        return;
    }
    if root.smallest > room && root.latest_start < roof.end && root.earliest_end > roof.start {
        return;
    }
    if root.rank < found.0
        && span.contains(root.span)
        && (root.size <= room || !roof.overlaps(root.span))
    {
        *found = (root.rank, base + middle);
    }
    let best = |nodes: &[Node]| nodes.get(nodes.len() / 2).map_or(GONE, |root| root.best);
    let (left, right) = (&nodes[..middle], &nodes[middle + 1..]);
    if best(left) < best(right) {
        find(left, base, query, found);
        find(right, base + middle + 1, query, found);
    } else {
        find(right, base + middle + 1, query, found);
        find(left, base, query, found);
    }
}

fn set_rank(nodes: &mut [Node], position: usize, rank: u32) {
    let middle = nodes.len() / 2;
    match position.cmp(&middle) {
        Ordering::Less => set_rank(&mut nodes[..middle], position, rank),
        Ordering::Equal => nodes[middle].rank = rank,
        Ordering::Greater => set_rank(&mut nodes[middle + 1..], position - middle - 1, rank),
    }
    summarise(nodes);
}

/// Recomputes the root's summary from its own block and its children's summaries.
fn summarise(nodes: &mut [Node]) {
    let middle = nodes.len() / 2;
    let mut root = nodes[middle];
    (root.best, root.latest_start, root.earliest_end, root.smallest) = match root.rank {
        GONE => (GONE, 0, u32::MAX, u32::MAX),
        rank => (rank, root.span.start, root.span.end, root.size),
    };
    for side in [&nodes[..middle], &nodes[middle + 1..]] {
        if let Some(child) = side.get(side.len() / 2) {
            root.best = root.best.min(child.best);
            root.latest_start = root.latest_start.max(child.latest_start);
            root.earliest_end = root.earliest_end.min(child.earliest_end);
            root.smallest = root.smallest.min(child.smallest);
        }
    }
    nodes[middle] = root;
}
