//! The trace type, and its blocks in the order of time.

use std::borrow::Cow;
use std::sync::Arc;

use super::Lifetime;
use crate::align::Alignment;

/// The blocks of a workload. Ids are unique, sizes sum without overflow, and blocks with fixed
/// offsets do not clash.
///
/// ```
/// use device_arena::{Lifetime, Trace};
///
/// let trace = Trace::new([Lifetime::new("a", 0..2, 100), Lifetime::new("b", 1..3, 50)])?;
/// assert_eq!(trace.live_peak(), 150);
/// assert_eq!(Trace::read("id,lower,upper,size\na,0,2,100\nb,1,3,50\n".as_bytes())?, trace);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub(super) blocks: Vec<Lifetime>,
    /// Each block's line, if they came from a file.
    pub(super) lines: Vec<u32>,
    pub(super) ignored_columns: Vec<String>,
    pub(super) warnings: Vec<String>,
    /// What the planner gave every block, if this is a plan.
    pub(crate) plan_alignment: Option<Alignment>,
    /// The steps, each as twice its block's index, plus one for an allocation.
    pub(super) order: Arc<[u32]>,
    pub(super) live_peak: usize,
    /// `None` if no block is an alias.
    pub(super) allocations: Option<Box<Allocations>>,
}

/// A trace in which each block and its aliases have become one block.
#[derive(Clone, Debug)]
pub(super) struct Allocations {
    pub trace: Trace,
    /// For each block, its allocation.
    pub of_block: Vec<u32>,
}

/// One thing that happens in a [`Trace`], to the block with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// The block is freed.
    Free(usize),
    /// The block is allocated.
    Alloc(usize),
}

impl Trace {
    /// The most blocks that a trace can have.
    pub const MAX_BLOCKS: usize = 4_000_000;

    /// The most [gaps](Lifetime::with_gap) that a trace can have, in all its blocks together.
    pub const MAX_GAPS: usize = 4_000_000;

    /// The blocks, in the order given.
    pub fn blocks(&self) -> &[Lifetime] {
        &self.blocks
    }

    /// The columns of the file that were not understood. Tell the user of them.
    pub fn ignored_columns(&self) -> &[String] {
        &self.ignored_columns
    }

    /// What was read as it stands in the file, but may not be what was meant. Tell the user of it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Every allocation and free, in order. At one time frees come first, and then the blocks'
    /// order decides.
    pub fn steps(&self) -> Vec<Step> {
        self.each_step().collect()
    }

    pub(crate) fn each_step(&self) -> impl Iterator<Item = Step> {
        self.order.iter().map(|&step| match (step as usize / 2, step % 2) {
            (at, 0) => Step::Free(at),
            (at, _) => Step::Alloc(at),
        })
    }

    /// The most bytes that are live at one time. No allocator can do with less. Memory that aliases
    /// share counts once, and bytes that a gap leaves unused do not count.
    pub fn live_peak(&self) -> usize {
        self.live_peak
    }

    /// A trace of blocks that are known to be valid, each with its line if there are any.
    pub(super) fn derived(blocks: Vec<Lifetime>, lines: Vec<u32>) -> Self {
        Self { order: order(&blocks), blocks, lines, ..Self::default() }
    }

    pub(crate) fn has_gaps(&self) -> bool {
        self.blocks.iter().any(|block| !block.gaps().is_empty())
    }

    /// The trace with a block for each piece. Ids repeat in it, so it stays within this folder.
    pub(super) fn footprint(&self) -> Cow<'_, Self> {
        if !self.has_gaps() {
            return Cow::Borrowed(self);
        }
        let count = self.blocks.iter().flat_map(Lifetime::pieces).count();
        let (mut pieces, mut lines) = (Vec::with_capacity(count), Vec::new());
        for (at, block) in self.blocks.iter().enumerate() {
            for piece in block.pieces() {
                pieces.push(block.part(piece));
                lines.extend(self.lines.get(at));
            }
        }
        Cow::Owned(Self::derived(pieces, lines))
    }

    /// The greatest sum of the live blocks' whole sizes.
    pub(super) fn tallest_stack(&self) -> usize {
        let (mut live, mut peak) = (0, 0);
        for step in self.each_step() {
            match step {
                Step::Alloc(at) => live += self.blocks[at].size(),
                Step::Free(at) => live -= self.blocks[at].size(),
            }
            peak = peak.max(live);
        }
        peak
    }
}

/// Sorts allocations and frees apart and merges them, since the first are usually in order already.
pub(super) fn order(blocks: &[Lifetime]) -> Arc<[u32]> {
    let sorted = |time: fn(&Lifetime) -> u64| {
        let mut steps: Vec<(u64, u32)> = blocks.iter().map(time).zip(0..).collect();
        steps.sort_unstable_by_key(|&(time, at)| u128::from(time) << 32 | u128::from(at));
        steps.into_iter()
    };
    let mut allocs = sorted(Lifetime::lower).peekable();
    let mut order = Vec::with_capacity(2 * blocks.len());
    for (freed, at) in sorted(Lifetime::upper) {
        while let Some((_, at)) = allocs.next_if(|&(allocated, _)| allocated < freed) {
            order.push(2 * at + 1);
        }
        order.push(2 * at);
    }
    order.into()
}

/// Traces are equal if their blocks are.
impl PartialEq for Trace {
    fn eq(&self, other: &Self) -> bool {
        self.blocks == other.blocks
    }
}

impl Eq for Trace {}
