//! Repeats the greedy pass of `skyline` in changing orders.
//!
//! After a pass that is too high, the blocks that are live where it overflowed become more urgent, so
//! the next pass packs those moments first.

use super::meter::{Expired, Meter, depth};
use super::order::{self, DOUBLING, Measure};
use super::part::Part;
use super::random::Random;
use super::skyline;
use super::waiting::Waiting;

/// Feedback helps within a few passes or not at all, so a series is short.
const SERIES: usize = 8;

/// The most urgency that one overflow adds: as if the block were twice as large.
const MAX_BOOST: u64 = DOUBLING as u64;

pub(super) struct Greedy<'a> {
    part: Part<'a>,
    /// Made by the first pass.
    waiting: Option<Waiting>,
    urgencies: Vec<u32>,
    passes: usize,
}

impl<'a> Greedy<'a> {
    pub fn new(part: Part<'a>) -> Self {
        Self { part, waiting: None, urgencies: Vec::new(), passes: 0 }
    }

    pub fn has_tried_every_measure(&self) -> bool {
        self.passes >= Measure::ALL.len()
    }

    /// Makes one plan. Every measure gets a plain pass before any gets a series with feedback.
    pub fn pack(&mut self, meter: &mut Meter) -> Result<Vec<u64>, Expired> {
        let series = match self.passes.checked_sub(Measure::ALL.len()) {
            None => Some(self.passes),
            Some(pass) => (pass % SERIES == 0).then_some(pass / SERIES),
        };
        self.passes += 1;
        let blocks = self.part.blocks;
        if let Some(series) = series {
            let measure = Measure::ALL[series % Measure::ALL.len()];
            self.urgencies = blocks.iter().map(|block| measure.urgency(block)).collect();
        }
        meter.spend(blocks.len())?;
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            none => none.insert(Waiting::new(self.part, meter)?),
        };
        let ranks = order::ranks(&self.urgencies);
        meter.spend(blocks.len() * depth(blocks.len()))?;
        waiting.fill(&ranks);
        skyline::pack(self.part, waiting, meter)
    }

    /// Makes the blocks of the sections that overflow `target` more urgent, the more so the higher
    /// they lie. The crowded sections are then packed first, and the roomy ones absorb the gaps.
    pub fn learn(&mut self, offsets: &[u64], target: u64, random: &mut Random) {
        let placed = || self.part.blocks.iter().zip(offsets);
        let mut overflows_before = vec![0; self.part.sections + 1];
        // Blocks come in order of their start, so no section need be marked twice.
        let mut marked = 0;
        for (block, _) in placed().filter(|&(block, offset)| offset + block.size > target) {
            for section in marked.max(block.span.start)..block.span.end {
                overflows_before[section as usize + 1] = 1;
            }
            marked = marked.max(block.span.end);
        }
        for section in 0..self.part.sections {
            overflows_before[section + 1] += overflows_before[section];
        }

        let strength = u128::from(random.below(MAX_BOOST));
        let height = u128::from(self.part.height(offsets));
        for ((block, &offset), urgency) in placed().zip(&mut self.urgencies) {
            let sections = block.span.range();
            if overflows_before[sections.start] < overflows_before[sections.end] {
                *urgency += (strength * u128::from(offset) / height) as u32;
            }
        }
    }
}
