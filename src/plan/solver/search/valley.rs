//! What can happen on the floor of a valley: a level run of sections between higher ones.

use super::super::part::{Span, align_up};
use super::board::{Board, State};

/// The level of a wall that no waiting block crosses, and the least of no sizes.
const ENDLESS: u64 = u64::MAX;

/// A survey of one valley. It is reused from valley to valley for the sake of its buffers.
#[derive(Default)]
pub(super) struct Valley {
    pub span: Span,
    pub floor: u64,
    /// The floors to the left and to the right.
    pub walls: [u64; 2],
    /// The blocks that may lie on the floor.
    pub candidates: Vec<usize>,
    /// The lowest that any block can lie here if no candidate lies on the floor.
    next_level: u64,
    smallest_candidate: u64,
    /// The smallest block that fits on the floor but has been ruled out.
    smallest_banned: u64,
    /// For each section, how many more candidates cover it than the one before.
    cover_changes: Vec<i32>,
}

impl Valley {
    /// Surveys the level run that begins at `start`, and returns whether it is a valley.
    pub fn survey(&mut self, board: &Board, start: usize) -> bool {
        self.floor = board.floor(start);
        let mut end = start + 1;
        while board.is_joined(end) && board.floor(end) == self.floor {
            end += 1;
        }
        self.span = Span::new(start, end);
        self.walls = [
            if board.is_joined(start) { board.floor(start - 1) } else { ENDLESS },
            if board.is_joined(end) { board.floor(end) } else { ENDLESS },
        ];
        self.next_level = self.walls[0].min(self.walls[1]);
        let is_valley = self.next_level > self.floor;
        if is_valley {
            self.find_candidates(board);
        }
        is_valley
    }

    fn find_candidates(&mut self, board: &Board) {
        self.candidates.clear();
        self.cover_changes.clear();
        self.cover_changes.resize(self.span.range().len() + 1, 0);
        (self.smallest_candidate, self.smallest_banned) = (ENDLESS, ENDLESS);
        let mut previous = None;
        for index in board.starting_in(self.span) {
            let (block, state) = (&board.part.blocks[index], board.state(index));
            if block.span.end > self.span.end || matches!(state, State::PlacedAt(_)) {
                continue;
            }
            // Blocks of one shape are adjacent, and only the first that waits need be tried.
            if previous.replace(block.shape()) == Some(block.shape()) {
                continue;
            }
            let lowest = block.fixed.unwrap_or(align_up(self.floor, block.alignment));
            let size = board.part.padded(block);
            if lowest > self.floor {
                self.next_level = self.next_level.min(lowest);
            } else if state == State::BannedAt(self.floor) {
                self.smallest_banned = self.smallest_banned.min(size);
            } else {
                self.candidates.push(index);
                self.smallest_candidate = self.smallest_candidate.min(size);
                self.cover_changes[(block.span.start - self.span.start) as usize] += 1;
                self.cover_changes[(block.span.end - self.span.start) as usize] -= 1;
            }
        }
    }

    /// How far the floor rises if no block lies on it. Nothing if that leads to no plan worth
    /// trying: there is no level to rise to, or a block could move down into the gap.
    pub fn rise(&self) -> Option<u64> {
        let rise = self.next_level - self.floor;
        (self.next_level != ENDLESS && rise < self.smallest_banned).then_some(rise)
    }

    /// For each section: how many candidates cover it, and whether it can afford to get none.
    pub fn options(&self, board: &Board) -> impl Iterator<Item = (usize, u64, bool)> {
        // The next block in an uncovered section is at the next level, or on top of a candidate.
        let waste = self.smallest_candidate.min(self.next_level - self.floor);
        let mut covers = 0;
        self.span.range().zip(&self.cover_changes).map(move |(section, change)| {
            covers += change;
            (section, covers as u64, board.slack(section) >= Some(waste))
        })
    }
}
