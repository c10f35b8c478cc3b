//! One descent: from a given plan, step by step towards a floor, until it gets stuck.

use std::collections::BinaryHeap;

use super::super::meter::{Expired, Meter};
use super::super::part::{Block, Part};
use super::super::random::{Random, luby};
use super::chain::Layout;
use super::neighbours::Neighbours;

/// A step aims to go one in this many of the way to the floor. Shorter steps only shuffle small
/// blocks, and longer ones fail too often.
const STEPS: u64 = 8;

/// The evicting moves that the shortest chain may make.
const PATIENCE: u64 = 100;

/// After this many failed steps in a row, a new descent has a better chance than this one.
const MAX_FAILURES: u64 = 24;

/// The work of a turn for each block: enough that [`Descent::complete`] does not dominate it.
const TURN_WORK: u64 = 1000;

/// The work of one sweep over the part, for each block.
const SWEEP_WORK: usize = 8;

/// Most blocks of a real trace are too small to matter, yet moving them would take nearly all the
/// time. So a descent moves only the large ones, and the small ones are fitted in afterwards.
pub(in super::super) struct Descent<'a> {
    part: Part<'a>,
    /// The large blocks are its members. The small ones keep their offsets, in the way or not.
    layout: Layout<'a>,
    small: Vec<usize>,
    /// The height of the large blocks.
    height: u64,
    failures: u64,
}

impl<'a> Descent<'a> {
    /// Starts from a valid plan. `margin` is the most that could be gained on the best plan known.
    pub fn new(
        part: Part<'a>,
        offsets: Vec<u64>,
        margin: u64,
        meter: &mut Meter,
    ) -> Result<Self, Expired> {
        // Small blocks are those that together never take more than half the margin.
        let is_small = |block: &Block, limit: u64| block.size < limit && block.fixed.is_none();
        let mut limit = margin / 2;
        loop {
            meter.spend(SWEEP_WORK * offsets.len())?;
            let loads = part.loads(|b| if is_small(b, limit) { part.padded(b) } else { 0 });
            if loads.iter().all(|&load| load <= margin / 2) {
                break;
            }
            limit /= 2;
        }
        let (small, large): (Vec<usize>, Vec<usize>) =
            (0..offsets.len()).partition(|&index| is_small(&part.blocks[index], limit));
        let members = Neighbours::new(part, large);
        meter.spend(SWEEP_WORK * offsets.len())?;
        let layout = Layout::new(part, members, offsets);
        Ok(Self { part, height: layout.height(), layout, small, failures: 0 })
    }

    /// The least height that [`Self::complete`] can give now.
    pub fn height(&self) -> u64 {
        self.height
    }

    pub fn is_over(&self, floor: u64) -> bool {
        self.height <= floor || self.failures >= MAX_FAILURES
    }

    pub fn take_turn(
        &mut self,
        floor: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        let end = meter.work() + TURN_WORK * self.part.blocks.len() as u64;
        while !self.is_over(floor) && meter.work() < end {
            let target = self.height - (self.height - floor).div_ceil(STEPS);
            let reached = self.step(target, random, meter)?;
            self.failures = if reached { 0 } else { self.failures + 1 };
            self.height = self.layout.height();
        }
        Ok(())
    }

    /// Brings the blocks above `target` under it, highest first, up to the first that will not go.
    fn step(
        &mut self,
        target: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<bool, Expired> {
        let layout = &mut self.layout;
        meter.spend(SWEEP_WORK * layout.members.all().len())?;
        let tops = layout.members.all().map(|block| (layout.top(block), block));
        let mut too_high: BinaryHeap<_> = tops.filter(|&(top, _)| top > target).collect();
        let patience = PATIENCE * luby(self.failures);
        while let Some((_, block)) = too_high.pop() {
            // An earlier chain may have moved it already.
            if layout.top(block) > target {
                layout.evict(block);
                let reached = layout.put_back(target, patience, random, meter)?;
                layout.end_chain();
                if !reached {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// A valid plan of all blocks. Small ones that are in the way or on top go to the lowest gap.
    pub fn complete(&self, random: &mut Random, meter: &mut Meter) -> Result<Vec<u64>, Expired> {
        let (blocks, large) = (self.part.blocks, &self.layout);
        let everything = Neighbours::new(self.part, 0..blocks.len());
        meter.spend(SWEEP_WORK * blocks.len())?;
        let mut whole = Layout::new(self.part, everything, large.offsets.clone());
        let mut nearby = Vec::new();
        for &index in &self.small {
            let (block, offset) = (&blocks[index], large.offsets[index]);
            large.members.during(block.span, &mut nearby);
            meter.spend(SWEEP_WORK + 2 * nearby.len())?;
            let is_in_the_way = |&other: &usize| large.is_in_the_way(other, offset, block.size);
            if large.top(index) > self.height || nearby.iter().any(is_in_the_way) {
                whole.evict(index);
            }
        }
        // Without a ceiling there is always a gap, so this needs no patience and cannot fail.
        whole.put_back(u64::MAX, 0, random, meter)?;
        Ok(whole.offsets)
    }
}
