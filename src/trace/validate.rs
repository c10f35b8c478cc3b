//! Making a trace, and the checks that every trace has passed.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use foldhash::{HashMap, HashMapExt};

use super::excerpt::excerpt;
use super::sequence::{Allocations, order};
use super::{Lifetime, Trace};
use crate::align::Alignment;
use crate::error::{Result, error};

const MAX_OFFSET: usize = i64::MAX as usize;

impl Trace {
    /// A trace of `blocks`, in the order given.
    ///
    /// # Errors
    /// `InvalidInput` for an empty or repeated id, an `upper` that is not above its `lower`, fixed
    /// offsets that clash or are misaligned, an alias of no block, a gap outside its block, or more
    /// than [`MAX_BLOCKS`](Self::MAX_BLOCKS) blocks or [`MAX_GAPS`](Self::MAX_GAPS) gaps.
    /// `Overflow` if the sizes sum to more than 63 bits.
    pub fn new(blocks: impl IntoIterator<Item = Lifetime>) -> Result<Self> {
        let blocks = blocks.into_iter().take(Self::MAX_BLOCKS + 1).collect();
        Self { blocks, ..Self::default() }.validated()
    }

    /// The same blocks with these offsets, one for each.
    ///
    /// # Errors
    /// As [`Trace::new`], and `InvalidInput` if the counts differ.
    pub fn with_offsets(&self, offsets: &[usize]) -> Result<Self> {
        if offsets.len() != self.blocks.len() {
            return Err(error!(
                InvalidInput,
                "{} offsets do not match {} blocks",
                offsets.len(),
                self.blocks.len()
            ));
        }
        let placed = self
            .blocks
            .iter()
            .zip(offsets)
            .map(|(block, &offset)| block.clone().with_offset(offset));
        let (order, live_peak) = (self.order.clone(), self.live_peak);
        let mut trace = Self { blocks: placed.collect(), order, live_peak, ..Self::default() };
        trace.allocations = Allocations::of(&trace)?;
        trace.check_offsets(Alignment::ONE)?;
        trace.allocations().footprint().check_clashes()?;
        Ok(trace)
    }

    pub(crate) fn check_count(blocks: usize) -> Result<()> {
        if blocks > Self::MAX_BLOCKS {
            return Err(error!(
                InvalidInput,
                "a trace can have at most {} blocks, and this one has more",
                Self::MAX_BLOCKS
            ));
        }
        Ok(())
    }

    pub(super) fn check_gap_count(gaps: usize) -> Result<()> {
        if gaps > Self::MAX_GAPS {
            return Err(error!(
                InvalidInput,
                "a trace can have at most {} gaps, and this one has more",
                Self::MAX_GAPS
            ));
        }
        Ok(())
    }

    /// A block as a message names it.
    pub(crate) fn name(&self, at: usize) -> String {
        let id = excerpt(self.blocks[at].id());
        self.lines
            .get(at)
            .map_or_else(|| format!("block {id}"), |line| format!("block {id} on line {line}"))
    }

    pub(super) fn validated(mut self) -> Result<Self> {
        Self::check_count(self.blocks.len())?;
        Self::check_gap_count(self.blocks.iter().map(|block| block.gaps().len()).sum())?;
        for (at, block) in self.blocks.iter().enumerate() {
            let (lower, upper) = (block.lower(), block.upper());
            if block.id().is_empty() {
                return Err(error!(InvalidInput, "{}: the id is empty", self.name(at)));
            }
            if upper <= lower {
                return Err(error!(
                    InvalidInput,
                    "{}: upper ({upper}) is not above lower ({lower})",
                    self.name(at)
                ));
            }
            self.check_gaps(at)?;
        }
        self.check_ids()?;
        self.check_total(Alignment::ONE)?;
        self.check_offsets(self.plan_alignment.unwrap_or(Alignment::ONE))?;
        self.order = order(&self.blocks);
        self.allocations = Allocations::of(&self)?;
        let footprint = self.allocations().footprint();
        footprint.check_clashes()?;
        self.live_peak = footprint.tallest_stack();
        if let Some(allocations) = &mut self.allocations {
            allocations.trace.live_peak = self.live_peak;
        }
        Ok(self)
    }

    fn check_ids(&self) -> Result<()> {
        // Sorting hashes takes far less time and memory than a table, which is left to find the
        // place of a fault.
        let hasher = RandomState::default();
        let mut hashes: Vec<_> = self.blocks.iter().map(|b| hasher.hash_one(b.id())).collect();
        hashes.sort_unstable();
        if hashes.windows(2).all(|pair| pair[0] != pair[1]) {
            return Ok(());
        }
        let mut seen = HashMap::new();
        for (at, block) in self.blocks.iter().enumerate() {
            if let Some(first) = seen.insert(block.id(), at) {
                let (name, first) = (self.name(at), self.name(first));
                return Err(error!(InvalidInput, "{name}: duplicate id, as in {first}"));
            }
        }
        Ok(())
    }

    fn check_gaps(&self, at: usize) -> Result<()> {
        let block = &self.blocks[at];
        let mut since = block.lower();
        for (time, used) in block.gaps() {
            let fault = if time.start > time.end || used.start > used.end {
                "ends before it starts"
            } else if time.start < block.lower() || time.end > block.upper() {
                "is not within the block's lifetime"
            } else if time.start < since {
                "overlaps another"
            } else if used.end > block.size() {
                "uses bytes past the block's size"
            } else {
                since = time.end;
                continue;
            };
            return Err(error!(InvalidInput, "{}: the gap at {time:?} {fault}", self.name(at)));
        }
        Ok(())
    }

    /// Checks that the blocks could all be stacked, at alignment `least`, above every fixed offset.
    /// No arithmetic on a placement can then overflow.
    pub(crate) fn check_total(&self, least: Alignment) -> Result<()> {
        let (mut highest, mut sum) = (0usize, 0usize);
        for (at, block) in self.blocks.iter().enumerate() {
            highest = highest.max(block.offset().unwrap_or(0));
            sum = sum
                .saturating_add(block.size())
                .saturating_add(block.alignment_at_least(least).get());
            if sum.saturating_add(highest) > MAX_OFFSET {
                return Err(error!(
                    Overflow,
                    "{}: the sizes, alignments and offsets up to here overflow 63 bits",
                    self.name(at)
                ));
            }
        }
        Ok(())
    }

    /// Checks that every fixed offset is aligned, to at least `least`, and its block has an end.
    pub(crate) fn check_offsets(&self, least: Alignment) -> Result<()> {
        for (at, block) in self.blocks.iter().enumerate() {
            let (offset, alignment) =
                (block.offset().unwrap_or(0), block.alignment_at_least(least));
            if !alignment.is_aligned(offset) {
                return Err(error!(
                    InvalidInput,
                    "{}: offset {offset} is not a multiple of the alignment, {alignment}",
                    self.name(at)
                ));
            }
            if offset.saturating_add(block.size()) > MAX_OFFSET {
                return Err(error!(
                    Overflow,
                    "{}: offset {offset} plus the size overflows 63 bits",
                    self.name(at)
                ));
            }
        }
        Ok(())
    }
}
