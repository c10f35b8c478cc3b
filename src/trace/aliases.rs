//! Blocks that share their memory, folded into one allocation.

use foldhash::HashMap;

use super::excerpt::excerpt;
use super::sequence::Allocations;
use super::{Lifetime, Trace};
use crate::error::{Result, error};

impl Trace {
    /// What an allocator is asked for. That is the trace itself, unless it has
    /// [aliases](Lifetime::with_alias).
    ///
    /// A block and its aliases are one allocation, under the id of that block. It has the greatest
    /// of their sizes and alignments, and lives from the first of them until the last is freed.
    ///
    /// ```
    /// use device_arena::{Lifetime, Trace};
    ///
    /// let relu = Lifetime::new("relu", 1..4, 1024).with_alias("conv");
    /// let trace = Trace::new([Lifetime::new("conv", 0..2, 1024), relu])?;
    /// assert_eq!(trace.allocations().blocks(), [Lifetime::new("conv", 0..4, 1024)]);
    /// assert_eq!((trace.allocation_of(1), trace.live_peak()), (0, 1024));
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    pub fn allocations(&self) -> &Self {
        self.allocations.as_ref().map_or(self, |allocations| &allocations.trace)
    }

    /// The index among the [`allocations`](Self::allocations) for the block with index `at`.
    pub fn allocation_of(&self, at: usize) -> usize {
        let of_block = self.allocations.as_ref().and_then(|all| all.of_block.get(at));
        of_block.map_or(at, |&allocation| allocation as usize)
    }
}

impl Allocations {
    pub fn of(trace: &Trace) -> Result<Option<Box<Self>>> {
        if trace.blocks.iter().all(|block| block.alias().is_none()) {
            return Ok(None);
        }
        let owners = owners(trace)?;
        let (mut blocks, mut lines) = (Vec::new(), Vec::new());
        let mut of_block = vec![0; owners.len()];
        for at in (0..owners.len()).filter(|&at| owners[at] == at) {
            of_block[at] = blocks.len() as u32;
            blocks.push(trace.blocks[at].clone());
            lines.extend(trace.lines.get(at));
        }
        for (at, &owner) in owners.iter().enumerate().filter(|&(at, &owner)| at != owner) {
            of_block[at] = of_block[owner];
            absorb(&mut blocks[of_block[at] as usize], &trace.blocks[at]).map_err(|fault| {
                let (alias, owner) = (trace.name(at), trace.name(owner));
                error!(InvalidInput, "{alias} has the memory of {owner}, but {fault}")
            })?;
        }
        let mut folded = Trace::derived(blocks, lines);
        folded.live_peak = trace.live_peak;
        folded.check_offsets(crate::align::Alignment::ONE)?;
        Ok(Some(Box::new(Self { trace: folded, of_block })))
    }
}

/// For each block, the one at the end of its chain of aliases.
fn owners(trace: &Trace) -> Result<Vec<usize>> {
    let by_id: HashMap<&str, usize> = trace.blocks.iter().map(Lifetime::id).zip(0..).collect();
    let target = |(at, block): (usize, &Lifetime)| match block.alias() {
        None => Ok(at),
        Some(id) => by_id.get(id).copied().ok_or_else(|| {
            error!(
                InvalidInput,
                "{}: its alias {} is the id of no block",
                trace.name(at),
                excerpt(id)
            )
        }),
    };
    let mut owners: Vec<usize> =
        trace.blocks.iter().enumerate().map(target).collect::<Result<_>>()?;
    // Each round at least halves every chain, so only a circle outlasts them.
    for _ in 0..=owners.len().ilog2() {
        for at in 0..owners.len() {
            owners[at] = owners[owners[at]];
        }
    }
    // Tools that give every tensor the name of its storage make the first an alias of itself.
    let is_owner = |block: &Lifetime| block.alias().is_none_or(|id| id == block.id());
    match owners.iter().find(|&&owner| !is_owner(&trace.blocks[owner])) {
        Some(&at) => Err(error!(InvalidInput, "{}: its aliases go in a circle", trace.name(at))),
        None => Ok(owners),
    }
}

fn absorb(whole: &mut Lifetime, alias: &Lifetime) -> Result<(), &'static str> {
    if !whole.gaps().is_empty() || !alias.gaps().is_empty() {
        return Err("blocks that share memory can have no gaps");
    }
    if whole.offset.zip(alias.offset).is_some_and(|(first, second)| first != second) {
        return Err("their fixed offsets differ");
    }
    whole.time = whole.lower().min(alias.lower())..whole.upper().max(alias.upper());
    whole.size = whole.size.max(alias.size);
    whole.alignment = whole.alignment.max(alias.alignment);
    whole.offset = whole.offset.or(alias.offset);
    Ok(())
}
