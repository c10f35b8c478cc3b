//! The quickest plan: goes through time once as an allocator would, and gives each block the
//! smallest hole that it fits. Each block takes constant work.

use super::order::{DOUBLING, log2};
use super::part::{Part, align_up};
use crate::trace::NumberSet;

/// The size classes for each doubling of the size.
const FINENESS: u32 = 64;

const CLASSES: usize = (u64::BITS * FINENESS) as usize;

/// The end of a list, and the place in its class of a range that is taken.
const NONE: u32 = u32::MAX;

/// The endless range above all others, which closes their ring and is never a hole.
const TOP: u32 = 0;

/// The offsets of all blocks. The room under and between fixed blocks is left to other methods.
pub(super) fn pack(part: Part) -> Vec<u64> {
    let mut offsets: Vec<u64> = part.blocks.iter().map(|b| b.fixed.unwrap_or(0)).collect();
    let fixed_tops = part.blocks.iter().filter_map(|b| Some(b.fixed? + part.padded(b)));
    let mut memory = Occupancy::new(fixed_tops.max().unwrap_or(0));
    // For each section, a list of the ranges that are free from its start on.
    let mut ending = vec![NONE; part.sections + 1];
    let mut first = 0;
    for starting in part.blocks.chunk_by(|a, b| a.span.start == b.span.start) {
        let mut next = ending[starting[0].span.start as usize];
        while next != NONE {
            let range = next;
            next = memory.range(range).next_ending;
            memory.free(range);
        }
        // Those that live longest come first, and so lie lowest.
        for (at, block) in starting.iter().enumerate().rev().filter(|(_, b)| b.fixed.is_none()) {
            let taken = memory.take(part.padded(block) + (block.alignment - part.grain));
            let range = memory.range(taken);
            range.next_ending = std::mem::replace(&mut ending[block.span.end as usize], taken);
            offsets[first + at] = align_up(range.start, block.alignment);
        }
        first += starting.len();
    }
    offsets
}

#[derive(Clone, Copy)]
struct Range {
    start: u64,
    len: u64,
    below: u32,
    above: u32,
    /// Where a hole is among those of its class.
    place: u32,
    next_ending: u32,
}

struct Occupancy {
    ranges: Vec<Range>,
    /// Entries of `ranges` to use again.
    spare: Vec<u32>,
    holes: Vec<Vec<u32>>,
    classes_with_holes: NumberSet,
}

fn class(len: u64) -> usize {
    (log2(len) / (DOUBLING / FINENESS)) as usize
}

impl Occupancy {
    fn new(start: u64) -> Self {
        let top = Range { start, len: 0, below: TOP, above: TOP, place: NONE, next_ending: NONE };
        Self {
            ranges: vec![top],
            spare: Vec::new(),
            holes: vec![Vec::new(); CLASSES],
            classes_with_holes: NumberSet::new(CLASSES),
        }
    }

    fn range(&mut self, range: u32) -> &mut Range {
        &mut self.ranges[range as usize]
    }

    /// Cuts `len` bytes off the bottom of a hole, or of the top.
    fn take(&mut self, len: u64) -> u32 {
        let own = self.holes[class(len)].last().filter(|&&at| self.ranges[at as usize].len >= len);
        let larger = || self.holes[self.classes_with_holes.after(class(len))?].last();
        let source = own.or_else(larger).copied().unwrap_or(TOP);
        if source != TOP {
            self.unlist(source);
            if self.range(source).len == len {
                return source;
            }
            self.range(source).len -= len;
            self.list(source);
        }
        let new = Range { len, above: source, place: NONE, ..*self.range(source) };
        let taken = self.spare.pop().unwrap_or_else(|| {
            self.ranges.push(new);
            self.ranges.len() as u32 - 1
        });
        *self.range(taken) = new;
        self.range(new.below).above = taken;
        self.range(source).below = taken;
        self.range(source).start += len;
        taken
    }

    fn free(&mut self, mut range: u32) {
        let Range { below, above, .. } = *self.range(range);
        if self.range(below).place != NONE {
            self.unlist(below);
            self.merge_upward(below);
        }
        if above == TOP {
            return self.merge_upward(range);
        }
        if self.range(above).place != NONE {
            self.unlist(above);
            self.merge_upward(range);
            range = above;
        }
        self.list(range);
    }

    /// Makes a range part of the one above it.
    fn merge_upward(&mut self, range: u32) {
        let Range { start, len, below, above, .. } = *self.range(range);
        self.range(below).above = above;
        let merged = self.range(above);
        (merged.start, merged.below) = (start, below);
        merged.len += if above == TOP { 0 } else { len };
        self.spare.push(range);
    }

    fn list(&mut self, hole: u32) {
        let class = class(self.range(hole).len);
        self.range(hole).place = self.holes[class].len() as u32;
        self.holes[class].push(hole);
        self.classes_with_holes.insert(class);
    }

    fn unlist(&mut self, hole: u32) {
        let class = class(self.range(hole).len);
        let place = std::mem::replace(&mut self.range(hole).place, NONE);
        self.holes[class].swap_remove(place as usize);
        if let Some(&moved) = self.holes[class].get(place as usize) {
            self.range(moved).place = place;
        } else if place == 0 {
            self.classes_with_holes.remove(class);
        }
    }
}
