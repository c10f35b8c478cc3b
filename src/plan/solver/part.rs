//! The problem in the form that every method works on: parts, made of blocks that span sections.
//!
//! Most moments of a trace do not matter: if blocks fit when the most of them are live, they also fit
//! just before and after. So time is reduced to the peaks, which are called *sections*. A section is
//! a moment after some block has started and before the next one ends.
//!
//! ```text
//!   a   ==========
//!   b     ===
//!   c           ========
//!   d                ======
//!          ^     ^    ^        three sections: {a, b}, {a, c} and {c, d}
//! ```
//!
//! A block's *span* is the sections in which it is live: `0..2` for `a`.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::problem::Item;

/// A run of sections, `start..end`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn new(start: usize, end: usize) -> Self {
        // There are no more sections than items, and the caller limits those to 2^24.
        Self { start: start as u32, end: end as u32 }
    }

    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn len(self) -> u64 {
        u64::from(self.end - self.start)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// The shortest span that contains both.
    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// An item that takes up memory.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub span: Span,
    pub size: u64,
    pub alignment: u64,
    pub fixed: Option<u64>,
    /// Its position among the caller's items.
    pub item: usize,
}

impl Block {
    /// All that tells one block from another. Blocks of one shape can trade places.
    pub fn shape(&self) -> (Span, u64, u64, Option<u64>) {
        (self.span, self.size, self.alignment, self.fixed)
    }
}

/// Blocks that share no section with any others, and so can be planned alone.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    /// Sorted by shape, hence by start. The order of the caller's items does not affect the height.
    pub blocks: &'a [Block],
    pub sections: usize,
    /// The smallest alignment. Every offset is a multiple of it.
    pub grain: u64,
}

impl Part<'_> {
    /// The room that a block takes from those above it.
    pub fn padded(&self, block: &Block) -> u64 {
        align_up(block.size, self.grain)
    }

    /// The height of a plan, given as one offset for each block.
    pub fn height(&self, offsets: &[u64]) -> u64 {
        let tops = self.blocks.iter().zip(offsets).map(|(b, at)| at + b.size);
        tops.max().unwrap_or(0)
    }

    /// The sum of `weight` over the blocks that are live in each section.
    pub fn loads(&self, weight: impl Fn(&Block) -> u64) -> Vec<u64> {
        let mut loads = vec![0; self.sections];
        let mut ending = vec![0; self.sections + 1];
        for block in self.blocks {
            loads[block.span.start as usize] += weight(block);
            ending[block.span.end as usize] += weight(block);
        }
        let mut live = 0;
        for (load, ended) in loads.iter_mut().zip(ending) {
            live = live - ended + *load;
            *load = live;
        }
        loads
    }

    /// The largest `value` among the blocks that are live in each section.
    pub fn maxima(&self, value: impl Fn(&Block) -> u64) -> Vec<u64> {
        let mut maxima = Vec::with_capacity(self.sections);
        let mut blocks = self.blocks.iter().peekable();
        let mut started = BinaryHeap::new();
        for section in 0..self.sections as u32 {
            while let Some(block) = blocks.next_if(|block| block.span.start == section) {
                if value(block) > 0 {
                    started.push((value(block), block.span.end));
                }
            }
            while started.peek().is_some_and(|&(_, end)| end <= section) {
                started.pop();
            }
            maxima.push(started.peek().map_or(0, |&(value, _)| value));
        }
        maxima
    }
}

/// The items that take up memory, as blocks sorted by shape.
pub(super) fn blocks(items: &[Item]) -> Vec<Block> {
    let mut blocks = Vec::with_capacity(items.len());
    let sized = items.iter().enumerate().filter(|(_, item)| item.size > 0);
    blocks.extend(sized.map(|(index, item)| Block {
        span: Span::new(0, 0),
        size: item.size,
        alignment: item.alignment,
        fixed: item.fixed,
        item: index,
    }));
    set_spans(items, &mut blocks);
    blocks.sort_unstable_by_key(|block| (block.shape(), block.item));
    blocks
}

/// Cuts sorted blocks into parts, and counts each part's sections from zero.
pub(super) fn split(mut blocks: &mut [Block]) -> Vec<Part<'_>> {
    let mut parts = Vec::new();
    while let Some(first) = blocks.first() {
        let Span { start, mut end } = first.span;
        let mut grain = first.alignment;
        let mut count = 0;
        while let Some(block) = blocks.get_mut(count).filter(|b| b.span.start < end) {
            end = end.max(block.span.end);
            grain = grain.min(block.alignment);
            block.span.start -= start;
            block.span.end -= start;
            count += 1;
        }
        let (part, rest) = blocks.split_at_mut(count);
        parts.push(Part { blocks: part, sections: (end - start) as usize, grain });
        blocks = rest;
    }
    parts
}

fn set_spans(items: &[Item], blocks: &mut [Block]) {
    let sorted = |time: fn(&Item) -> u64| {
        let times = blocks.iter().map(|block| time(&items[block.item]));
        let mut events: Vec<(u64, u32)> = times.zip(0..).collect();
        events.sort_unstable_by_key(|&(time, _)| time);
        events.into_iter()
    };
    let (mut starts, ends) = (sorted(|item| item.lower).peekable(), sorted(|item| item.upper));
    let mut sections = 0;
    for (end, index) in ends {
        // Lifetimes are half-open, so at equal times an end comes before a start.
        let mut has_grown = false;
        while let Some((_, index)) = starts.next_if(|&(start, _)| start < end) {
            blocks[index as usize].span.start = sections;
            has_grown = true;
        }
        sections += u32::from(has_grown);
        blocks[index as usize].span.end = sections;
    }
}

/// Rounds up to a multiple of a power of two.
pub(super) fn align_up(value: u64, alignment: u64) -> u64 {
    align_down(value + (alignment - 1), alignment)
}

/// Rounds down to a multiple of a power of two.
pub(super) fn align_down(value: u64, alignment: u64) -> u64 {
    value & !(alignment - 1)
}
