//! Depth-first attempts of growing length, each in a new random order.
//!
//! A wrong choice near the bottom of a plan shows only near the top, so one long attempt can be
//! lost for ever where many short ones succeed. What carries over is which sections cause conflicts.

use std::cmp::Reverse;

use super::super::meter::{Expired, Meter};
use super::super::order::{self, DOUBLING, Measure};
use super::super::part::{Part, Span};
use super::super::random::{Random, luby};
use super::board::{Board, Step};
use super::valley::Valley;

pub(in super::super) enum Outcome {
    Found(Vec<u64>),
    /// No plan fits the capacity.
    Impossible,
    GaveUp,
}

pub(in super::super) struct Search<'a> {
    part: Part<'a>,
    attempts: u64,
    /// For each section, its recent conflicts.
    conflicts: Vec<u64>,
    ranks: Vec<u32>,
    /// Whether this attempt prefers blocks that line up with the walls to more urgent ones.
    prefers_snug: bool,
    valley: Valley,
    k: [u64; 8],
    bias: u64,
}

/// What the board calls for.
enum Next {
    Done,
    Step(Step),
    /// No plan extends the board, whatever is done outside these sections.
    Conflict(Span),
}

impl<'a> Search<'a> {
    pub fn new(part: Part<'a>) -> Self {
        Self {
            part,
            attempts: 0,
            conflicts: vec![0; part.sections],
            ranks: Vec::new(),
            prefers_snug: false,
            valley: Valley::default(),
            k: [(100u64), (40u64), (10u64), (0u64), (1u64), (50u64), (1u64), (0u64)],
            bias: 0,
        }
    }

    /// Looks for a plan within `capacity`, which is at least the part's lower bound.
    pub fn attempt(
        &mut self,
        capacity: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<Outcome, Expired> {
        let mut patience = self.k[0] * luby(self.attempts);
        self.attempts += 1;
        self.shuffle(random);
        meter.spend(64 * self.part.blocks.len())?;
        let mut board = Board::new(self.part, capacity);
        loop {
            let conflict = match self.next(&board, meter)? {
                Next::Done => return Ok(Outcome::Found(board.offsets())),
                Next::Conflict(span) => span,
                Next::Step(step) => match board.apply(step) {
                    None => continue,
                    Some(section) => self.blame(section, Span::new(section, section + 1)),
                },
            };
            if !backjump(&mut board, conflict) {
                return Ok(Outcome::Impossible);
            }
            patience -= 1;
            if patience == 0 {
                return Ok(Outcome::GaveUp);
            }
        }
    }

    fn shuffle(&mut self, random: &mut Random) {
        let measure = match self.k[7] {
            0 => random.pick(Measure::ALL),
            k => Measure::ALL[k as usize - 1],
        };
        let noise = u64::from(DOUBLING) * self.k[1] / 100;
        let urgencies: Vec<u32> = (self.part.blocks.iter())
            .map(|block| measure.urgency(block) + random.below(noise) as u32)
            .collect();
        self.ranks = order::ranks(&urgencies);
        self.prefers_snug = random.below(100) < self.k[5];
        self.bias = match self.k[4] {
            0 => 0,
            1 => 63,
            _ => random.pick([0, 63]),
        };
        for conflicts in &mut self.conflicts {
            *conflicts -= conflicts.div_ceil(self.k[2]);
        }
    }

    fn blame(&mut self, section: usize, conflict: Span) -> Span {
        self.conflicts[section] += self.k[6];
        conflict
    }

    /// Looks at the valleys of the first stretch that waiting blocks join together. Later
    /// stretches are independent of it. Branches where options are few and conflicts many.
    fn next(&mut self, board: &Board, meter: &mut Meter) -> Result<Next, Expired> {
        let Some(mut start) = board.first_open() else { return Ok(Next::Done) };
        meter.spend(start)?;
        let mut choice = Next::Done;
        let mut least = (1, 0);
        loop {
            let is_valley = self.valley.survey(board, start, &self.ranks, self.k[3] > 0);
            let span = self.valley.span;
            meter.spend(8 + span.range().len())?;
            if is_valley {
                meter.spend(4 * (span.range().len() + board.starting_in(span).len()))?;
                if self.valley.candidates.is_empty() {
                    return Ok(match self.valley.rise() {
                        Some(by) => Next::Step(Step::Raise { span, by }),
                        None => Next::Conflict(board.with_walls(span)),
                    });
                }
                let mut best = None;
                for (section, covers, may_waste) in self.valley.options(board) {
                    if covers == 0 {
                        if may_waste {
                            continue;
                        }
                        self.conflicts[section] += self.k[6];
                        return Ok(Next::Conflict(board.with_walls(span)));
                    }
                    let score = (
                        (covers + u64::from(may_waste)) * 64 - self.bias,
                        self.conflicts[section] + 1,
                    );
                    if score.0 * least.1 < least.0 * score.1 {
                        (least, best) = (score, Some(section));
                    }
                }
                if let Some(block) = best.and_then(|section| self.best_candidate(section)) {
                    choice = Next::Step(Step::Place { block });
                }
            }
            start = span.end as usize;
            if !board.is_joined(start) {
                return Ok(choice);
            }
        }
    }

    /// The candidate to try first among those that cover a section of the surveyed valley.
    fn best_candidate(&self, section: usize) -> Option<usize> {
        let Valley { span, floor, walls, .. } = self.valley;
        let snugness = |index: usize| {
            let block = &self.part.blocks[index];
            let top = floor + self.part.padded(block);
            let side =
                |touches: bool, wall: u64| u8::from(touches) + u8::from(touches && top == wall);
            side(block.span.start == span.start, walls[0])
                + side(block.span.end == span.end, walls[1])
        };
        (self.valley.candidates.iter().copied())
            .filter(|&index| self.part.blocks[index].span.range().contains(&section))
            .min_by_key(|&index| {
                (Reverse(self.prefers_snug.then(|| snugness(index))), self.ranks[index])
            })
    }
}

/// Undoes steps up to the last placement that has a part in the conflict, and bans it. Steps outside
/// the conflict's sections cannot have caused it, so their alternatives are skipped. Returns false
/// if no such placement is left.
fn backjump(board: &mut Board, mut conflict: Span) -> bool {
    let blocks = board.part.blocks;
    while let Some(step) = board.undo() {
        match step {
            Step::Place { block } if blocks[block].span.overlaps(conflict) => {
                let reason = conflict.hull(blocks[block].span);
                board.apply(Step::Ban { block, reason });
                return true;
            }
            Step::Ban { block, reason } if blocks[block].span.overlaps(conflict) => {
                conflict = conflict.hull(reason);
            }
            Step::Raise { span, .. } if span.overlaps(conflict) => {
                conflict = conflict.hull(board.with_walls(span));
            }
            _ => {}
        }
    }
    false
}
