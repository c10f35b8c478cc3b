//! Finds the blocks that are live during a span, without storing all pairs.

use super::super::part::{Part, Span};

/// Keeps snapshots from costing more than the blocks between them where few are live.
const MIN_STRIDE: usize = 16;

/// A block's span and index.
type Entry = (Span, u32);

/// The entries before `position` that are still live when the one at `position` starts.
struct Snapshot {
    position: usize,
    live: Vec<Entry>,
}

/// Snapshots are as far apart as they are long, so together they take linear memory, and a query
/// visits about as many blocks as are live around it.
pub(in super::super) struct Neighbours {
    entries: Vec<Entry>,
    snapshots: Vec<Snapshot>,
}

impl Neighbours {
    /// An index of the given blocks, which are in rising order.
    pub fn new(part: Part, blocks: impl IntoIterator<Item = usize>) -> Self {
        let entry = |block: usize| (part.blocks[block].span, block as u32);
        let entries: Vec<Entry> = blocks.into_iter().map(entry).collect();
        let mut snapshots = Vec::new();
        let mut live: Vec<Entry> = Vec::new();
        let mut position = 0;
        while let Some((first, _)) = entries.get(position) {
            live.retain(|(span, _)| span.end > first.start);
            snapshots.push(Snapshot { position, live: live.clone() });
            let next = entries.len().min(position + live.len().max(MIN_STRIDE));
            live.extend(&entries[position..next]);
            position = next;
        }
        Self { entries, snapshots }
    }

    /// All the blocks in the index.
    pub fn all(&self) -> impl ExactSizeIterator<Item = usize> {
        self.entries.iter().map(|&(_, block)| block as usize)
    }

    /// Fills `found` with the blocks that share a section with `span`.
    pub fn during(&self, span: Span, found: &mut Vec<usize>) {
        let is_earlier =
            |snapshot: &Snapshot| self.entries[snapshot.position].0.start <= span.start;
        let earlier = &self.snapshots[..self.snapshots.partition_point(is_earlier)];
        let (live, position) = earlier.last().map_or((&[][..], 0), |s| (&s.live, s.position));
        let later = &self.entries[position..];
        let later = &later[..later.partition_point(|(other, _)| other.start < span.end)];
        found.clear();
        for entries in [live, later] {
            let overlapping = entries.iter().filter(|(other, _)| other.end > span.start);
            found.extend(overlapping.map(|&(_, block)| block as usize));
        }
    }
}
