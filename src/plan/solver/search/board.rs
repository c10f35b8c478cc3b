//! A partial plan, built in steps that can be undone.

use std::ops::Range;

use super::super::part::{Block, Part, Span, align_down};

#[derive(Clone, Copy, Default)]
struct Section {
    /// No block that still waits may go lower.
    floor: u64,
    /// The padded sizes of the waiting blocks.
    load: u64,
    /// How many waiting blocks also live in the section before.
    joined: u32,
    /// How many waiting blocks may overhang: see [`Board::may_overhang`].
    overhangs: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Waiting,
    /// Waiting, and known not to lie at this offset.
    BannedAt(u64),
    PlacedAt(u64),
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Puts a block on the floor, which is level under it.
    Place { block: usize },
    /// Rules that out, because of a conflict within `reason`.
    Ban { block: usize, reason: Span },
    /// Gives up the bottom of a valley.
    Raise { span: Span, by: u64 },
}

pub(super) struct Board<'a> {
    pub part: Part<'a>,
    capacity: u64,
    /// With an empty one at the end, so that every section has a successor.
    sections: Vec<Section>,
    states: Vec<State>,
    /// For each section, the first block that starts in it or later.
    first_block: Vec<usize>,
    fixed_blocks: Vec<usize>,
    /// The steps taken, each with the state that its block had before.
    trail: Vec<(Step, State)>,
}

impl<'a> Board<'a> {
    /// An empty plan. The capacity is at least the part's lower bound.
    pub fn new(part: Part<'a>, capacity: u64) -> Self {
        let mut board = Self {
            part,
            capacity,
            sections: vec![Section::default(); part.sections + 1],
            states: vec![State::Waiting; part.blocks.len()],
            first_block: vec![0; part.sections + 1],
            fixed_blocks: Vec::new(),
            trail: Vec::new(),
        };
        for (index, block) in part.blocks.iter().enumerate() {
            // Every section has a block that starts in it.
            board.first_block[block.span.start as usize + 1] = index + 1;
            board.fixed_blocks.extend(block.fixed.map(|_| index));
        }
        let loads = part.loads(|block| part.padded(block));
        let counts = part.loads(|_| 1);
        let overhangs = part.loads(|block| board.may_overhang(block).into());
        for s in 0..part.sections {
            board.sections[s] = Section {
                floor: 0,
                load: loads[s],
                joined: counts[s] as u32 - board.starting_in(Span::new(s, s + 1)).len() as u32,
                overhangs: overhangs[s] as u32,
            };
        }
        board
    }

    pub fn state(&self, block: usize) -> State {
        self.states[block]
    }

    pub fn floor(&self, section: usize) -> u64 {
        self.sections[section].floor
    }

    /// The blocks that start in `span`, placed or not.
    pub fn starting_in(&self, span: Span) -> Range<usize> {
        self.first_block[span.start as usize]..self.first_block[span.end as usize]
    }

    /// The work that a step may take apart from visiting its own sections.
    pub fn step_work(&self) -> usize {
        self.fixed_blocks.len()
    }

    /// The first section in which a block still waits.
    pub fn first_open(&self) -> Option<usize> {
        self.sections.iter().position(|section| section.load > 0)
    }

    /// Whether a waiting block lives both in `section` and in the one before.
    pub fn is_joined(&self, section: usize) -> bool {
        self.sections[section].joined > 0
    }

    /// `span` with the section on either side that it is joined to.
    pub fn with_walls(&self, span: Span) -> Span {
        Span {
            start: span.start - u32::from(self.is_joined(span.start as usize)),
            end: span.end + u32::from(self.is_joined(span.end as usize)),
        }
    }

    /// How much of a section may still be wasted, or nothing if its blocks no longer fit.
    pub fn slack(&self, section: usize) -> Option<u64> {
        let Section { floor, load, overhangs, .. } = self.sections[section];
        let overhang = if overhangs > 0 { self.part.grain } else { 0 };
        (align_down(self.capacity, self.part.grain) + overhang).checked_sub(floor + load)
    }

    /// Whether the block can end in the last, partial grain of the capacity, with only its padding
    /// sticking out.
    fn may_overhang(&self, block: &Block) -> bool {
        let in_last_grain = |size: u64| size & (self.part.grain - 1);
        (1..=in_last_grain(self.capacity)).contains(&in_last_grain(block.size))
    }

    /// Takes a step. Returns a section that can no longer be completed, if that is plain to see.
    pub fn apply(&mut self, step: Step) -> Option<usize> {
        let (span, before) = match step {
            Step::Place { block } | Step::Ban { block, .. } => {
                (self.part.blocks[block].span, self.states[block])
            }
            Step::Raise { span, .. } => (span, State::Waiting),
        };
        self.trail.push((step, before));
        let floor = self.floor(span.start as usize);
        match step {
            Step::Place { block } => {
                self.states[block] = State::PlacedAt(floor);
                self.shift(block, 1);
            }
            Step::Ban { block, .. } => {
                self.states[block] = State::BannedAt(floor);
                return None;
            }
            Step::Raise { by, .. } => {
                self.sections[span.range()].iter_mut().for_each(|s| s.floor += by)
            }
        }
        let overfull = span.range().find(|&s| self.sections[s].load > 0 && self.slack(s).is_none());
        overfull.or_else(|| self.buried_fixed_block(span))
    }

    /// Takes back the last step and returns it.
    pub fn undo(&mut self) -> Option<Step> {
        let (step, before) = self.trail.pop()?;
        match step {
            Step::Place { block } => {
                self.states[block] = before;
                self.shift(block, -1);
            }
            Step::Ban { block, .. } => self.states[block] = before,
            Step::Raise { span, by } => {
                self.sections[span.range()].iter_mut().for_each(|s| s.floor -= by)
            }
        }
        Some(step)
    }

    /// The offsets of the blocks that are placed.
    pub fn offsets(&self) -> Vec<u64> {
        let offsets = self.states.iter().filter_map(|state| match state {
            State::PlacedAt(offset) => Some(*offset),
            _ => None,
        });
        offsets.collect()
    }

    /// Moves a block from its sections' loads to their floors (`sign` 1), or back (`sign` -1).
    fn shift(&mut self, block: usize, sign: i32) {
        let block = &self.part.blocks[block];
        let size = self.part.padded(block) as i64 * i64::from(sign);
        let overhangs = i32::from(self.may_overhang(block)) * sign;
        let sections = &mut self.sections[block.span.range()];
        for section in sections.iter_mut() {
            section.floor = section.floor.wrapping_add_signed(size);
            section.load = section.load.wrapping_add_signed(-size);
            section.overhangs = section.overhangs.wrapping_add_signed(-overhangs);
        }
        for section in &mut sections[1..] {
            section.joined = section.joined.wrapping_add_signed(-sign);
        }
    }

    /// A section of `span`, which is level, whose floor has passed a fixed block that still waits.
    fn buried_fixed_block(&self, span: Span) -> Option<usize> {
        let floor = self.floor(span.start as usize);
        self.fixed_blocks.iter().find_map(|&index| {
            let block = &self.part.blocks[index];
            let is_waiting = !matches!(self.states[index], State::PlacedAt(_));
            (is_waiting && block.span.overlaps(span) && block.fixed < Some(floor))
                .then_some(block.span.start.max(span.start) as usize)
        })
    }
}
