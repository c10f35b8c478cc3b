//! Choosing the blocks that lose their contents, to a sequence or to the pool.

use std::ops::Range;

use smallvec::SmallVec;

use super::tiers::Locked;
use crate::range_set::RangeSet;

/// A batch of spilled blocks has at most so many bytes, unless one block has more, and so many
/// blocks.
const BATCH_BYTES: usize = 32 << 20;
const BATCH_BLOCKS: usize = 256;
/// On a GPU each batch ends in a wait for the stream. So up to one in this many idle blocks is
/// spilled ahead of its eviction, and most evictions wait for nothing.
const AHEAD: usize = 8;

/// What has to happen, with no lock, before blocks can be had.
pub enum Obstacle {
    /// These have to be offered to the lower tier.
    Unspilled(Vec<u32>),
    /// Another thread has to finish with them.
    Busy,
}

/// Which idle blocks may be evicted.
#[derive(Clone, Copy, PartialEq)]
pub enum Victims {
    Any,
    /// Not those that a lookup is about to restore.
    Unwanted,
}

/// Blocks for a sequence.
#[derive(Default)]
pub struct Choice {
    /// Spare ones, and idle ones that can be evicted at once.
    pub backed: Vec<u32>,
    pub bare: Vec<u32>,
    /// How many more bare ones are needed, of which any will do.
    pub lacking: usize,
}

/// Idle blocks that are to be copied to other places in their cache. All are marked.
pub struct Move {
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
}

impl Locked<'_> {
    /// Idle blocks, in the order in which they would be evicted.
    fn victims(&self, which: Victims) -> impl Iterator<Item = u32> {
        let is_wanted = |block: u32| {
            self[block].node.is_some_and(|node| self.index.prefixes[node].restorers > 0)
        };
        let victims = self.idle.victims(&self.index.history);
        victims.filter(move |&block| which == Victims::Any || !is_wanted(block))
    }

    /// Evicts the oldest blocks until `count` are spare, or none is left.
    pub fn evict_for(&mut self, count: usize, which: Victims) -> Result<(), Obstacle> {
        while self.spare().len() < count {
            let missing = count - self.spare().len();
            let victims: SmallVec<[_; 8]> =
                self.victims(which).take(missing.min(BATCH_BLOCKS)).collect();
            if victims.is_empty() {
                break;
            }
            for victim in victims {
                // An eviction takes with it the blocks that no lookup can reach any more.
                if self.spare().len() >= count || !self[victim].is_idle() {
                    break;
                } else if self[victim].is_marked() {
                    return Err(Obstacle::Busy);
                } else if self.must_spill(victim) {
                    let ahead = if self.spills_ahead { self.idle.len / AHEAD } else { 0 };
                    let due = (count - self.spare().len()).max(ahead).min(self.batch_len());
                    return Err(Obstacle::Unspilled(self.to_spill(self.victims(which).take(due))));
                }
                self.evict(victim);
                self.evictions_owed = self.evictions_owed.saturating_sub(1);
            }
        }
        Ok(())
    }

    /// Evicts so many idle blocks, and spills none.
    pub fn drop_oldest(&mut self, count: usize) {
        for victim in Vec::from_iter(self.victims(Victims::Any).take(count)) {
            self.evict(victim);
        }
    }

    fn batch_len(&self) -> usize {
        (BATCH_BYTES / self.geometry.stride).clamp(1, BATCH_BLOCKS)
    }

    /// A batch of those among `blocks` that have to be spilled, and that nobody is spilling yet.
    pub fn to_spill(&self, blocks: impl Iterator<Item = u32>) -> Vec<u32> {
        let is_due = |&block: &u32| {
            self[block].is_idle() && !self[block].is_marked() && self.must_spill(block)
        };
        blocks.filter(is_due).take(self.batch_len()).collect()
    }

    /// `count` blocks that pin just the pages which the footprint has priced them at.
    pub fn choose_as_priced(&self, count: usize) -> Result<Choice, Obstacle> {
        let choice = if self.geometry.is_uniform() {
            let unused = self.spare().iter().rev().copied().chain(self.victims(Victims::Any));
            let backed: Vec<_> = unused.take(count).collect();
            Choice { lacking: count - backed.len(), backed, bare: Vec::new() }
        } else {
            self.holes_and_lowest(count)?
        };
        let is_busy = choice.backed.iter().any(|&block| self[block].is_marked())
            || choice.bare.iter().any(|&block| self.slots.is_pending(block));
        let batch = self.to_spill(choice.backed.iter().copied());
        if !batch.is_empty() {
            Err(Obstacle::Unspilled(batch))
        } else if is_busy {
            Err(Obstacle::Busy)
        } else {
            Ok(choice)
        }
    }

    fn holes_and_lowest(&self, count: usize) -> Result<Choice, Obstacle> {
        let holes = self.footprint.holes().min(count);
        // Those that cost no prefix come first.
        let candidates = (self.spare().iter().rev().copied())
            .chain(self.slots.bare_on_own_pages(0))
            .chain(self.victims(Victims::Any));
        let mut blocks: Vec<_> =
            candidates.filter(|&block| self.footprint.is_hole(block)).take(holes).collect();
        if blocks.len() < holes {
            return Err(Obstacle::Busy);
        }
        blocks.extend(self.footprint.lowest_in_gaps(count - holes));
        let (bare, backed) = blocks.into_iter().partition(|&block| self.slots.is_bare(block));
        Ok(Choice { backed, bare, lacking: 0 })
    }

    /// The idle blocks on `page`. Empty if another block there has to stay where it is.
    pub fn movable_on(&self, page: Range<usize>) -> Vec<u32> {
        let blocks = self.geometry.blocks_on(page);
        let blocks = blocks.start as u32..blocks.end.min(self.high_water()) as u32;
        if blocks.clone().any(|block| self.footprint.is_pinned(block) || self[block].is_marked()) {
            return Vec::new();
        }
        blocks.filter(|&block| self[block].is_idle()).collect()
    }

    /// Backs a target for each of `sources` on the cache's other pages, and marks both. It looks from
    /// block `from` on. `None` if there are too few.
    pub fn begin_move(&mut self, sources: Vec<u32>, page: Range<usize>, from: u32) -> Option<Move> {
        let on_page = self.geometry.blocks_on(page);
        let is_elsewhere = |block: &u32| !on_page.contains(&(*block as usize));
        let targets = self.slots.bare_on_own_pages(from).filter(is_elsewhere);
        let targets: Vec<_> = targets.take(sources.len()).collect();
        if targets.len() < sources.len() {
            return None;
        }
        self.slots.back(&targets, &RangeSet::default());
        self.enter(&targets);
        self.mark(&sources);
        self.mark(&targets);
        Some(Move { sources, targets })
    }

    /// Of each source and its target, one has the prefix afterwards, and the other is spare.
    pub fn end_move(&mut self, blocks: &Move, is_copied: bool) {
        if is_copied {
            for (&source, &target) in blocks.sources.iter().zip(&blocks.targets) {
                self.relocate(source, target);
            }
        }
        self.unmark(&blocks.sources);
        self.unmark(&blocks.targets);
    }
}
