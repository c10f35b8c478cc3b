//! Finds the blocks that are live with a given one, without storing all pairs.

use super::part::{Block, Part};

/// Keeps snapshots from costing more than the blocks between them where few are live.
const MIN_STRIDE: usize = 16;

/// The blocks before `position` that are still live when the block at `position` starts.
struct Snapshot {
    position: usize,
    live: Vec<u32>,
}

/// Snapshots are as far apart as they are long, so together they take linear memory, and a query
/// visits about as many blocks as are live around it.
pub(super) struct Neighbours<'a> {
    blocks: &'a [Block],
    snapshots: Vec<Snapshot>,
}

impl<'a> Neighbours<'a> {
    pub fn new(part: Part<'a>) -> Self {
        let blocks = part.blocks;
        let mut snapshots = Vec::new();
        let mut live: Vec<u32> = Vec::new();
        let mut position = 0;
        while let Some(block) = blocks.get(position) {
            live.retain(|&other| blocks[other as usize].span.end > block.span.start);
            snapshots.push(Snapshot { position, live: live.clone() });
            let next = blocks.len().min(position + live.len().max(MIN_STRIDE));
            live.extend(position as u32..next as u32);
            position = next;
        }
        Self { blocks, snapshots }
    }

    /// The blocks that share a section with block `index`, which is among them.
    pub fn of(&self, index: usize) -> impl Iterator<Item = usize> {
        let span = self.blocks[index].span;
        let snapshot = &self.snapshots[self.snapshots.partition_point(|s| s.position <= index) - 1];
        let end = self.blocks.partition_point(|b| b.span.start < span.end);
        let earlier = snapshot.live.iter().map(|&other| other as usize);
        earlier
            .chain(snapshot.position..end)
            .filter(move |&other| self.blocks[other].span.end > span.start)
    }
}
