//! Checks that no two blocks with offsets have the same byte at the same time.

use super::{NumberSet, Step, Trace};
use crate::error::{Result, error};

const UNPLACED: u32 = u32::MAX;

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
        for step in self.each_step() {
            match step {
                Step::Free(at) | Step::Alloc(at) if ranks[at] == UNPLACED => {}
                Step::Free(at) => live.remove(ranks[at] as usize),
                Step::Alloc(at) => {
                    let rank = ranks[at] as usize;
                    let (start, end, _) = placed[rank];
                    let below = live.before(rank).filter(|&other| placed[other].1 > start);
                    let above = live.after(rank).filter(|&other| placed[other].0 < end);
                    if let Some(other) = above.or(below) {
                        let (name, other) = (self.name(at), self.name(placed[other].2 as usize));
                        return Err(error!(
                            InvalidInput,
                            "{name}: its fixed offset clashes with {other}: they overlap at time {}",
                            self.blocks[at].lower()
                        ));
                    }
                    live.insert(rank);
                }
            }
        }
        Ok(())
    }
}
