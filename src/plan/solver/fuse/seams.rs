//! Finds the places where blocks could be fused, and puts the most convincing first.
//!
//! A *stack* is one or more blocks that start together and end together. A *seam* is a moment at
//! which one stack ends and another of exactly the same size starts, so that the second can take
//! over the memory of the first. Here `a` and `b` are one stack of 4,096 bytes, and `c` another:
//!
//! ```text
//!   1,024 bytes   aaaa|cccccc
//!   3,072 bytes   bbbb|cccccc   4,096 bytes
//!                     ^ a seam
//! ```
//!
//! `stacks` lists the stacks, and `seams` pairs those that match. Two stacks can also match by
//! chance, and fusing those makes the problem harder. So each seam gets a score, its *doubt*, and
//! the caller makes those with the least doubt first.

use std::ops::Range;

use super::super::order::{DOUBLING, log2};
use super::super::part::Span;
use super::super::random::Random;

/// Where up to six blocks start and end together, each of their 63 subsets is tried as a stack. Of
/// a larger group, only each block alone and the whole group are tried.
const MAX_CHOICE: usize = 6;

/// The most that is added to a doubt at random, so that two runs fuse differently. Doubt is a
/// logarithm, and this much is a factor of four.
const NOISE: u64 = 2 * DOUBLING as u64;

/// A block that can still be fused: one of the trace, or the result of earlier fusions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Root {
    pub span: Span,
    pub size: u64,
    /// Its number in the `Forest`, which knows what it was fused from.
    pub node: u32,
}

/// One end of a stack. Each stack is listed twice: where it starts, and where it ends.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    pub moment: u32,
    /// The sum of its roots' sizes.
    pub size: u64,
    /// Whether the stack starts at `moment`. If not, it ends there.
    starts: bool,
    /// The range of positions, in the sorted list of roots, that its roots are taken from.
    among: (u32, u32),
    /// Bit `n` is set if the `n`-th root of that range is not in the stack.
    without: u8,
}

impl Stack {
    /// The positions of its roots in the sorted list.
    pub fn roots(self) -> impl Iterator<Item = usize> + Clone {
        let Range { start, end } = self.among.0 as usize..self.among.1 as usize;
        (start..end)
            .filter(move |at| at - start >= MAX_CHOICE || self.without >> (at - start) & 1 == 0)
    }
}

/// Both ends of every stack that the sorted `roots` can form. They are sorted by moment and then by
/// size, so that stacks that match lie side by side, those that end before those that start.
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

/// Pairs of a stack that ends and a matching one that starts, the least doubtful first. Two pairs
/// may share a root, and then the caller can use only one.
pub(super) fn seams(stacks: &[Stack], random: &mut Random) -> Vec<[Stack; 2]> {
    let mut seams = Vec::new();
    for here in stacks.chunk_by(|a, b| a.moment == b.moment) {
        for equal in here.chunk_by(|a, b| a.size == b.size) {
            let (ending, starting) = equal.split_at(equal.partition_point(|stack| !stack.starts));
            if ending.is_empty() || starting.is_empty() {
                continue;
            }
            // A match is more likely to be chance if many stacks at this moment are within a factor
            // of two of its size (`crowd`), or if the equal ones can be paired in many ways
            // (`rivals`). It is less likely if the size is large, since large numbers rarely agree.
            // So the doubt is the logarithm of (crowd × rivals)² / size.
            let size = equal[0].size;
            let crowd = here.partition_point(|stack| stack.size / 2 < size)
                - here.partition_point(|stack| stack.size <= size / 2);
            let rivals = ending.len() * starting.len();
            let doubt =
                2 * i64::from(log2(crowd as u64) + log2(rivals as u64)) - i64::from(log2(size));
            // Nothing says which of the equal stacks belong together. So start at a random one on
            // each side, and pair them in turn.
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
