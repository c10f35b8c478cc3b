//! One greedy pass: fills each valley of the skyline with the most urgent block that fits in it.

use super::meter::{Expired, Meter, depth};
use super::part::{Part, Span, align_up};
use super::waiting::Waiting;

/// The work of one query for each level of the index, which backtracks and misses the cache.
const QUERY_WORK: usize = 8;

/// A level stretch of the skyline.
#[derive(Clone, Copy)]
struct Ledge {
    span: Span,
    level: u64,
}

/// Places every waiting block and returns all offsets. A step either places a block, which adds
/// at most two ledges, or gives up a valley, which removes one, so there are O(n) steps.
pub(super) fn pack(
    part: Part,
    waiting: &mut Waiting,
    meter: &mut Meter,
) -> Result<Vec<u64>, Expired> {
    let mut offsets: Vec<u64> = part.blocks.iter().map(|b| b.fixed.unwrap_or(0)).collect();
    // The skyline is two stacks that meet at the ledge in hand. `left` descends towards it.
    let mut left: Vec<Ledge> = Vec::new();
    let mut right = over_fixed_blocks(part);
    while let Some(mut ledge) = right.pop() {
        while let Some(same) = left.pop_if(|other| other.level == ledge.level) {
            ledge.span.start = same.span.start;
        }
        while let Some(same) = right.pop_if(|other| other.level == ledge.level) {
            ledge.span.end = same.span.end;
        }
        if let Some(lower) = left.pop_if(|other| other.level < ledge.level) {
            right.extend([ledge, lower]);
            continue;
        }
        if right.last().is_some_and(|other| other.level < ledge.level) {
            left.push(ledge);
            continue;
        }

        meter.spend(QUERY_WORK * depth(offsets.len()))?;
        let walls = left.last().into_iter().chain(right.last());
        if let Some(index) = waiting.take_inside(ledge.span) {
            let block = &part.blocks[index];
            offsets[index] = align_up(ledge.level, block.alignment);
            right.extend(ledge.with_block(block.span, offsets[index] + part.padded(block)));
        } else if let Some(level) = walls.map(|wall| wall.level).min() {
            right.push(Ledge { level, ..ledge });
        }
    }
    Ok(offsets)
}

impl Ledge {
    /// The ledges that this one becomes when a block is put on it, from right to left.
    fn with_block(self, block: Span, top: u64) -> impl Iterator<Item = Self> {
        let pieces = [
            (block.end, self.span.end, self.level),
            (block.start, block.end, top),
            (self.span.start, block.start, self.level),
        ];
        let pieces = pieces.into_iter().filter(|(start, end, _)| start < end);
        pieces.map(|(start, end, level)| Self { span: Span { start, end }, level })
    }
}

/// The skyline to start from, right to left. The room under fixed blocks is left to other methods.
fn over_fixed_blocks(part: Part) -> Vec<Ledge> {
    let levels = part.maxima(|block| block.fixed.map_or(0, |offset| offset + part.padded(block)));
    let mut end = part.sections;
    let ledges = levels.chunk_by(u64::eq).rev().map(|run| {
        let span = Span::new(end - run.len(), end);
        end -= run.len();
        Ledge { span, level: run[0] }
    });
    ledges.collect()
}
