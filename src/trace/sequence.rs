//! The trace type, and its blocks in the order of time.

use super::Lifetime;
use crate::align::Alignment;
use crate::error::{Result, error};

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

    /// A trace of `blocks`, in the order given.
    ///
    /// # Errors
    /// `InvalidInput` for an empty or repeated id, an `upper` that is not above its `lower`, fixed
    /// offsets that clash or are misaligned, or more than [`MAX_BLOCKS`](Self::MAX_BLOCKS) blocks.
    /// `Overflow` if the sizes sum to more than 63 bits.
    pub fn new(blocks: impl IntoIterator<Item = Lifetime>) -> Result<Self> {
        let blocks = blocks.into_iter().take(Self::MAX_BLOCKS + 1).collect();
        Self { blocks, ..Self::default() }.validated()
    }

    /// The same blocks with these offsets, one for each.
    ///
    /// # Errors
    /// As [`Trace::new`], and `InvalidInput` if the counts differ.
    pub fn with_offsets(&self, offsets: &[usize]) -> Result<Self> {
        if offsets.len() != self.blocks.len() {
            return Err(error!(
                InvalidInput,
                "{} offsets do not match {} blocks",
                offsets.len(),
                self.blocks.len()
            ));
        }
        let placed = self
            .blocks
            .iter()
            .zip(offsets)
            .map(|(block, &offset)| block.clone().with_offset(offset));
        let trace = Self { blocks: placed.collect(), ..Self::default() };
        trace.check_offsets(Alignment::ONE)?;
        trace.check_clashes()?;
        Ok(trace)
    }

    /// The blocks, in the order given.
    pub fn blocks(&self) -> &[Lifetime] {
        &self.blocks
    }

    /// The columns of the file that were not understood. Tell the user of them.
    pub fn ignored_columns(&self) -> &[String] {
        &self.ignored_columns
    }

    /// Every allocation and free, in order. At one time frees come first, and then the blocks'
    /// order decides.
    pub fn steps(&self) -> Vec<Step> {
        self.steps_of(|_| true)
    }

    pub(super) fn steps_of(&self, wanted: impl Fn(&Lifetime) -> bool) -> Vec<Step> {
        let blocks = self.blocks.iter().enumerate().filter(|(_, block)| wanted(block));
        let both = |(at, block): (usize, &Lifetime)| {
            [(block.lower(), Step::Alloc(at)), (block.upper(), Step::Free(at))]
        };
        let mut steps: Vec<_> = blocks.flat_map(both).collect();
        steps.sort_unstable();
        steps.into_iter().map(|(_, step)| step).collect()
    }

    /// The most bytes that are live at one time. No allocator can do with less.
    pub fn live_peak(&self) -> usize {
        let (mut live, mut peak) = (0, 0);
        for step in self.steps() {
            match step {
                Step::Alloc(at) => live += self.blocks[at].size(),
                Step::Free(at) => live -= self.blocks[at].size(),
            }
            peak = peak.max(live);
        }
        peak
    }
}

/// Traces are equal if their blocks are.
impl PartialEq for Trace {
    fn eq(&self, other: &Self) -> bool {
        self.blocks == other.blocks
    }
}

impl Eq for Trace {}
