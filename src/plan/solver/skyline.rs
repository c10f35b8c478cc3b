//! One greedy pass, which stacks blocks from the bottom up.
//!
//! The *skyline* is the top of what has been placed so far, in each section. A *valley* is a level
//! stretch of it that is lower than both its neighbours:
//!
//! ```text
//!   aaa            ccc
//!   aaa <-valley-> ccc
//!   bbbbbbbbbbbbbbbbbb
//! ```
//!
//! Each step puts in a valley the most urgent block (see `order`) whose span lies within it. If there
//! is none, the valley is raised to its lower neighbour, and that room is lost.
//!
//! Blocks with fixed offsets hang above the skyline as a `ceiling`. Nothing is placed that would reach
//! into one, and each becomes part of the skyline once that has risen to it.

use std::collections::BTreeMap;

use super::ceiling::Ceiling;
use super::meter::{Expired, Meter, depth};
use super::part::{Part, Span, align_up};
use super::waiting::{Taken, Waiting};

/// The work of one query for each level of the index, which backtracks and misses the cache.
const QUERY_WORK: usize = 8;

/// A level stretch of the skyline.
#[derive(Clone, Copy)]
struct Ledge {
    span: Span,
    level: u64,
}

/// Places every waiting block and returns all offsets. Without fixed blocks, a step either places
/// a block, which adds at most two ledges, or gives up a valley, which removes one: O(n) steps.
pub(super) fn pack(
    part: Part,
    waiting: &mut Waiting,
    meter: &mut Meter,
) -> Result<Vec<u64>, Expired> {
    let mut offsets: Vec<u64> = part.blocks.iter().map(|b| b.fixed.unwrap_or(0)).collect();
    // The skyline is two stacks that meet at the ledge in hand. `left` descends towards it.
    let mut left: Vec<Ledge> = Vec::new();
    let mut right = vec![Ledge { span: Span::new(0, part.sections), level: 0 }];
    let mut ceiling = Ceiling::new(part);
    // For a fixed block, those that did not fit under it. They can only go above it.
    let mut put_off: BTreeMap<usize, Vec<Taken>> = BTreeMap::new();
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
        let roof = ceiling.lowest(ledge.span);
        if let Some((_, index)) = roof.filter(|&(offset, _)| offset == ledge.level) {
            // The skyline never passes a fixed block, so this one lies wholly on the ledge.
            let block = &part.blocks[index];
            ceiling.remove_lowest(block.span);
            put_off.remove(&index).into_iter().flatten().for_each(|taken| waiting.put_back(taken));
            right.extend(ledge.with_block(block.span, ledge.level + part.padded(block)));
            continue;
        }
        let room = roof.map(|(offset, index)| (part.blocks[index].span, offset - ledge.level));
        if let Some(taken) = waiting.take_inside(ledge.span, room) {
            let block = &part.blocks[taken.block];
            let offset = align_up(ledge.level, block.alignment);
            let top = offset + part.padded(block);
            if roof.is_some_and(|(lowest, _)| lowest < top)
                && let Some((_, fixed)) = ceiling.lowest(block.span).filter(|&(at, _)| at < top)
            {
                put_off.entry(fixed).or_default().push(taken);
                right.push(ledge);
            } else {
                offsets[taken.block] = offset;
                right.extend(ledge.with_block(block.span, top));
            }
        } else {
            let walls = left.last().into_iter().chain(right.last()).map(|wall| wall.level);
            let level = walls.chain(roof.map(|(offset, _)| offset)).min();
            right.extend(level.map(|level| Ledge { level, ..ledge }));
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
