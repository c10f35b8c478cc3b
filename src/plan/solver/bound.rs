//! A height that no plan can be below.

use super::part::{Block, Part, align_up};

/// The highest of the fixed blocks' tops and, for each alignment in use, of the stacks that the
/// blocks with at least that alignment must form.
pub(super) fn lower_bound(part: Part) -> u64 {
    let fixed_tops = part.blocks.iter().filter_map(|b| Some(b.fixed? + b.size));
    let in_use = part.blocks.iter().fold(0, |set, b| set | b.alignment);
    (0..u64::BITS)
        .map(|bit| 1 << bit)
        .filter(|alignment| in_use & alignment != 0)
        .map(|alignment| tallest_stack(part, alignment))
        .chain(fixed_tops)
        .max()
        .unwrap_or(0)
}

/// In a stack of aligned blocks each takes its padded size, except the one on top.
fn tallest_stack(part: Part, alignment: u64) -> u64 {
    let size = |block: &Block| {
        if block.alignment >= alignment { block.size } else { 0 }
    };
    let padded = |block: &Block| align_up(size(block), alignment);
    let loads = part.loads(padded);
    let paddings = part.maxima(|block| padded(block) - size(block));
    let stacks = loads.iter().zip(paddings).map(|(load, padding)| load - padding);
    stacks.max().unwrap_or(0)
}
