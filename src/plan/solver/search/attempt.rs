//! Depth-first attempts of growing length, each in a new random order.
//!
//! A wrong choice near the bottom of a plan shows only near the top, so one long attempt can backtrack
//! for ever where many short ones succeed. Each attempt therefore gives up after a number of dead
//! ends, or *conflicts*. The next one starts with the sections that had the most.

use std::cmp::Reverse;

use super::super::meter::{Expired, Meter};
use super::super::order::{self, DOUBLING, Measure};
use super::super::part::{Part, Span};
use super::super::random::{Random, luby};
use super::board::{Board, Step};
use super::valley::Valley;

/// The conflicts that the shortest attempt may run into.
const PATIENCE: u64 = 100;

/// Each attempt forgets one in this many of the conflicts that have been counted.
const FORGETFULNESS: u64 = 16;

/// At its noisiest, an order lets a block overtake one that is four times as large.
const MAX_NOISE: u64 = 2 * DOUBLING as u64;

/// The work of setting up an attempt, for each block.
const SETUP_WORK: usize = 64;

/// The work of surveying a valley, for each of its blocks and sections.
const SURVEY_WORK: usize = 4;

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
}

/// How promising it is to branch on a section: few alternatives and many conflicts are best.
#[derive(Clone, Copy)]
struct Promise {
    /// The options besides the first. With none, the step is forced and costs nothing.
    alternatives: u64,
    conflicts: u64,
}

impl Promise {
    /// Compares `(conflicts + 1) / alternatives`. Between forced steps, conflicts decide.
    fn beats(self, other: Self) -> bool {
        let weigh = |a: Self, b: Self| ((a.conflicts + 1) * b.alternatives, a.conflicts);
        weigh(self, other) > weigh(other, self)
    }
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
        }
    }

    /// Looks for a plan within `capacity`, which is at least the part's lower bound.
    pub fn attempt(
        &mut self,
        capacity: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<Outcome, Expired> {
        let mut patience = PATIENCE * luby(self.attempts);
        self.attempts += 1;
        self.shuffle(random);
        meter.spend(SETUP_WORK * self.part.blocks.len())?;
        let mut board = Board::new(self.part, capacity);
        loop {
            let conflict = match self.next(&board, meter)? {
                Next::Done => return Ok(Outcome::Found(board.offsets())),
                Next::Conflict(span) => span,
                Next::Step(step) => match board.apply(step) {
                    None => continue,
                    Some(section) => {
                        self.conflicts[section] += 1;
                        Span::new(section, section + 1)
                    }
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

    /// Draws the preferences of the next attempt.
    fn shuffle(&mut self, random: &mut Random) {
        let measure = random.pick(Measure::ALL);
        let noise = random.below(MAX_NOISE);
        let urgency = |block| measure.urgency(block) + random.below(noise) as u32;
        let urgencies: Vec<u32> = self.part.blocks.iter().map(urgency).collect();
        self.ranks = order::ranks(&urgencies);
        self.prefers_snug = random.pick([false, true]);
        for conflicts in &mut self.conflicts {
            *conflicts -= conflicts.div_ceil(FORGETFULNESS);
        }
    }

    /// Chooses among the valleys of the first stretch that waiting blocks join together. Later
    /// stretches are independent of it, and wait until it is done.
    fn next(&mut self, board: &Board, meter: &mut Meter) -> Result<Next, Expired> {
        let Some(mut start) = board.first_open() else {
            return Ok(Next::Done);
        };
        meter.spend(start + board.step_work())?;
        let mut choice = Next::Done;
        let mut best: Option<Promise> = None;
        loop {
            let is_valley = self.valley.survey(board, start);
            let span = self.valley.span;
            meter.spend(SURVEY_WORK + span.range().len())?;
            if is_valley {
                meter.spend(SURVEY_WORK * (span.range().len() + board.starting_in(span).len()))?;
                let (section, promise) = match self.best_section(board) {
                    Ok(found) => found,
                    Err(forced) => return Ok(forced),
                };
                if best.is_none_or(|best| promise.beats(best))
                    && let Some(block) = self.best_candidate(section)
                {
                    (choice, best) = (Next::Step(Step::Place { block }), Some(promise));
                }
            }
            start = span.end as usize;
            if !board.is_joined(start) {
                return Ok(choice);
            }
        }
    }

    /// The section of the surveyed valley to branch on or, if there is no choice, what must follow.
    fn best_section(&mut self, board: &Board) -> Result<(usize, Promise), Next> {
        let span = self.valley.span;
        let conflict = Next::Conflict(board.with_walls(span));
        let mut best: Option<(usize, Promise)> = None;
        for (section, covers, may_waste) in self.valley.options(board) {
            let Some(alternatives) = (covers + u64::from(may_waste)).checked_sub(1) else {
                self.conflicts[section] += 1;
                return Err(conflict);
            };
            let promise = Promise { alternatives, conflicts: self.conflicts[section] };
            if covers > 0 && best.is_none_or(|(_, best)| promise.beats(best)) {
                best = Some((section, promise));
            }
        }
        best.ok_or_else(|| match self.valley.rise() {
            Some(by) => Next::Step(Step::Raise { span, by }),
            None => conflict,
        })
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

/// Undoes steps up to the last placement that has a share in the conflict, and bans it. Steps
/// outside the conflict's sections cannot have caused it, so their alternatives are skipped.
/// Returns false if no such placement is left.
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
