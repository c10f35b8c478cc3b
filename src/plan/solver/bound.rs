//! A height that no plan can be below.

use std::collections::BinaryHeap;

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
    let size = |block: &Block| if block.alignment >= alignment { block.size } else { 0 };
    let loads = part.loads(|block| align_up(size(block), alignment));
    let peak = loads.iter().copied().max().unwrap_or(0);

    // Any other section is a whole alignment lower, which is more than padding can make up.
    let at_peak = (0..).zip(loads).filter(|&(_, load)| load == peak);
    let mut blocks = part.blocks.iter().peekable();
    let mut paddings = BinaryHeap::new();
    let mut tallest = 0;
    for (section, _) in at_peak {
        while let Some(block) = blocks.next_if(|block| block.span.start <= section) {
            let padding = align_up(size(block), alignment) - size(block);
            if padding > 0 && block.span.end > section {
                paddings.push((padding, block.span.end));
            }
        }
        while paddings.peek().is_some_and(|&(_, end)| end <= section) {
            paddings.pop();
        }
        tallest = tallest.max(peak - paddings.peek().map_or(0, |&(padding, _)| padding));
    }
    tallest
}
