//! What makes a trace valid.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt};

use super::{Step, Trace};
use crate::align::Alignment;
use crate::error::{Result, error};

const MAX_OFFSET: usize = i64::MAX as usize;

impl Trace {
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

    /// A block as a message names it.
    pub(crate) fn name(&self, at: usize) -> String {
        let id = self.blocks[at].id();
        self.lines
            .get(at)
            .map_or_else(|| format!("block {id:?}"), |line| format!("block {id:?} on line {line}"))
    }

    pub(super) fn validated(self) -> Result<Self> {
        Self::check_count(self.blocks.len())?;
        let mut seen = HashMap::with_capacity(self.blocks.len());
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
            if let Some(first) = seen.insert(block.id(), at) {
                return Err(error!(
                    InvalidInput,
                    "{}: duplicate id, as in {}",
                    self.name(at),
                    self.name(first)
                ));
            }
        }
        drop(seen);
        self.check_total(Alignment::ONE)?;
        self.check_offsets(Alignment::ONE)?;
        self.check_clashes()?;
        Ok(self)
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

    pub(super) fn check_clashes(&self) -> Result<()> {
        let bytes = |at: usize| {
            let start = self.blocks[at].offset().unwrap_or(0);
            start..start + self.blocks[at].size()
        };
        // The live blocks by offset. They are disjoint, so only the last that starts before a new
        // one ends can reach into it.
        let mut live = BTreeMap::new();
        for step in self.steps_of(|block| block.offset().is_some() && block.size() > 0) {
            match step {
                Step::Free(at) => drop(live.remove(&bytes(at).start)),
                Step::Alloc(at) => match live.range(..bytes(at).end).next_back() {
                    Some((_, &other)) if bytes(other).end > bytes(at).start => {
                        let (name, other, time) =
                            (self.name(at), self.name(other), self.blocks[at].lower());
                        return Err(error!(
                            InvalidInput,
                            "{name}: its fixed offset clashes with {other}: they overlap at time {time}"
                        ));
                    }
                    _ => drop(live.insert(bytes(at).start, at)),
                },
            }
        }
        Ok(())
    }
}
