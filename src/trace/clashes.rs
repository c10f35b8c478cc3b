//! Checks that no two blocks with offsets have the same byte at the same time.

use super::{NumberSet, Trace};
use crate::error::{Result, error};

const UNPLACED: u32 = u32::MAX;

/// Steps are taken in batches, one stage at a time, so that their cache misses overlap.
const BATCH: usize = 1024;

impl Trace {
    /// Takes every block as solid: gaps and aliases are the caller's to resolve.
    pub(crate) fn check_clashes(&self) -> Result<()> {
        let sized = self.blocks.iter().zip(0u32..).filter(|(block, _)| block.size() > 0);
        let mut placed: Vec<_> = sized
            .filter_map(|(block, at)| block.offset.map(|start| (start, start + block.size(), at)))
            .collect();
        if placed.len() < 2 {
            return Ok(());
        }
        placed.sort_unstable_by_key(|&(start, ..)| start);
        let mut ranks = vec![UNPLACED; self.blocks.len()];
        for (rank, &(.., at)) in (0..).zip(&placed) {
            ranks[at as usize] = rank;
        }

        // The live blocks are disjoint, so only a new one's neighbours can reach into it.
        let mut live = NumberSet::new(placed.len());
        let (mut steps, mut neighbours) = (Vec::new(), Vec::new());
        for batch in self.order.chunks(BATCH) {
            steps.extend(batch.iter().map(|&step| (ranks[step as usize / 2], step % 2 == 1)));
            for (rank, allocates) in steps.drain(..).filter(|&(rank, _)| rank != UNPLACED) {
                let rank = rank as usize;
                if allocates {
                    neighbours.extend(live.after(rank).map(|other| (rank, other)));
                    neighbours.extend(live.before(rank).map(|other| (rank, other)));
                    live.insert(rank);
                } else {
                    live.remove(rank);
                }
            }
            let overlap = |&(a, b): &(usize, usize)| placed[a.min(b)].1 > placed[a.max(b)].0;
            if let Some((new, old)) = neighbours.drain(..).find(overlap) {
                let [new, old] = [new, old].map(|rank| placed[rank].2 as usize);
                return Err(error!(
                    InvalidInput,
                    "{}: its fixed offset clashes with {}: they overlap at time {}",
                    self.name(new),
                    self.name(old),
                    self.blocks[new].lower()
                ));
            }
        }
        Ok(())
    }
}
