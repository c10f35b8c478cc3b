//! Finds stacks that end where others of their size start.

use std::ops::Range;

use super::super::order::{DOUBLING, log2};
use super::super::part::Span;
use super::super::random::Random;

/// Up to so many blocks of one span, every choice among them is tried as a stack.
const MAX_CHOICE: usize = 6;

/// A seam may overtake one that is four times less doubtful.
const NOISE: u64 = 2 * DOUBLING as u64;

/// A block that is not part of another, and its index in the forest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Root {
    pub span: Span,
    pub size: u64,
    pub node: u32,
}

/// Some roots of one span, at the section where they start or after which they end.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    pub moment: u32,
    pub size: u64,
    starts: bool,
    /// Its roots are among these.
    among: (u32, u32),
    /// A bit for each of those that is left out.
    without: u8,
}

impl Stack {
    /// The positions of its roots.
    pub fn roots(self) -> impl Iterator<Item = usize> + Clone {
        let Range { start, end } = self.among.0 as usize..self.among.1 as usize;
        (start..end)
            .filter(move |at| at - start >= MAX_CHOICE || self.without >> (at - start) & 1 == 0)
    }
}

/// Every stack of the sorted `roots`, by moment and size.
pub(super) fn stacks(roots: &[Root]) -> Vec<Stack> {
    let (mut stacks, mut first) = (Vec::with_capacity(4 * roots.len()), 0);
    for alike in roots.chunk_by(|a, b| a.span == b.span) {
        let (span, end) = (alike[0].span, first + alike.len() as u32);
        let mut add = |among, without| {
            let mut stack = Stack { moment: span.start, size: 0, starts: true, among, without };
            stack.size = stack.roots().map(|at| roots[at].size).sum();
            stacks.extend([stack, Stack { moment: span.end, starts: false, ..stack }]);
        };
        if alike.len() <= MAX_CHOICE {
            (0..(1 << alike.len()) - 1).for_each(|without| add((first, end), without));
        } else {
            add((first, end), 0);
            (first..end).for_each(|at| add((at, at + 1), 0));
        }
        first = end;
    }
    stacks.sort_unstable_by_key(|stack| (stack.moment, stack.size, stack.starts));
    stacks
}

/// Pairs of an ending and a starting stack. Those least likely to match by chance come first.
pub(super) fn seams(stacks: &[Stack], random: &mut Random) -> Vec<[Stack; 2]> {
    let mut seams = Vec::new();
    for here in stacks.chunk_by(|a, b| a.moment == b.moment) {
        for equal in here.chunk_by(|a, b| a.size == b.size) {
            let (ending, starting) = equal.split_at(equal.partition_point(|stack| !stack.starts));
            if ending.is_empty() || starting.is_empty() {
                continue;
            }
            // The more stacks crowd around a size, the sooner two of them have it by chance.
            let size = equal[0].size;
            let crowd = here.partition_point(|stack| stack.size / 2 < size)
                - here.partition_point(|stack| stack.size <= size / 2);
            let rivals = ending.len() * starting.len();
            let doubt =
                2 * i64::from(log2(crowd as u64) + log2(rivals as u64)) - i64::from(log2(size));
            // Rivals are paired off in a random rotation.
            let [a, b] = [ending, starting].map(|side| random.below(side.len() as u64) as usize);
            for at in 0..ending.len().min(starting.len()) {
                let pair = [ending[(a + at) % ending.len()], starting[(b + at) % starting.len()]];
                seams.push((doubt + random.below(NOISE) as i64, pair));
            }
        }
    }
    seams.sort_unstable_by_key(|&(doubt, _)| doubt);
    seams.into_iter().map(|(_, pair)| pair).collect()
}
