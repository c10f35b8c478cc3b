//! The held bytes and their limit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::vacant::Vacant;

/// Unless a request has been let past the limit, `held + promised <= limit`.
#[derive(Default)]
pub struct Pages {
    pub limit: usize,
    /// No block ends after this offset. Where pages cannot be returned, that is how the limit is
    /// kept.
    pub ceiling: usize,
    /// Counts a page from before it is committed until after it is released.
    pub held: usize,
    pub peak: usize,
    /// Room under the limit that transits have gathered, and that nobody else may take.
    pub promised: usize,
    /// Held bytes that transits have: neither live nor free, and soon to be one or gone.
    pub moving: usize,
    /// The transits that have addresses.
    pub transits: usize,
    /// All the bytes ever committed, and ever released.
    pub committed: usize,
    pub released: usize,
    pub vacant: Vacant,
    /// The addresses that growable blocks and KV caches have set aside.
    pub set_aside: usize,
    /// By the offset of a growable block, the held pages after those that it uses.
    pub tails: BTreeMap<usize, Tail>,
    /// The offsets of growable blocks whose tails are being released.
    pub shedding: BTreeSet<usize>,
    /// For each growable block that was dropped, the length of its addresses and the end of its
    /// held pages: where a new one may find pages. Only a hint.
    pub vacated: BTreeSet<(usize, usize)>,
}

pub struct Tail {
    pub pages: Range<usize>,
    /// How far the block has reached since the last tick of `trim_after`, and in the tick before.
    pub reached: [usize; 2],
}

impl Pages {
    /// The bytes that could be held without passing the limit.
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.held).saturating_sub(self.promised)
    }

    /// Cuts up to `most` bytes off a tail, and gives them with its block's offset. With `rested`,
    /// only what the block has not reached for two ticks.
    pub fn shed(&mut self, rested: bool, most: usize) -> Option<(usize, Range<usize>)> {
        let others = self.tails.iter_mut().filter(|(block, _)| !self.shedding.contains(block));
        let mut offers = others.map(|(&block, Tail { pages, reached: [lately, before] })| {
            let keep = if rested { pages.start.max(*lately).max(*before) } else { pages.start };
            (block, pages.end.saturating_sub(keep), pages)
        });
        let (block, len, pages) = offers.find(|&(_, len, _)| len > 0)?;
        let cut = pages.end - most.min(len)..pages.end;
        pages.end = cut.start;
        if pages.start == pages.end {
            self.tails.remove(&block);
        }
        self.shedding.insert(block);
        Some((block, cut))
    }

    /// Ends the release that [`Pages::shed`] began. The tail gets back any pages that were `kept`.
    pub fn end_shedding(&mut self, block: usize, kept: Option<Range<usize>>) {
        self.shedding.remove(&block);
        if let Some(pages) = kept {
            let end = pages.end;
            self.tails.entry(block).or_insert(Tail { pages, reached: [0; 2] }).pages.end = end;
        }
    }
}
