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
    /// The length and the end of the held part of each growable block that was dropped: where a new
    /// one may find pages. Only a hint.
    pub vacated: BTreeSet<(usize, usize)>,
}

pub struct Tail {
    pub pages: Range<usize>,
    /// The ticks of `trim_after` since the block was resized.
    pub age: u8,
}

impl Pages {
    /// The bytes that could be held without passing the limit.
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.held).saturating_sub(self.promised)
    }

    /// Cuts up to `most` bytes off a tail of at least `age`, and gives them with its block's offset.
    pub fn shed(&mut self, age: u8, most: usize) -> Option<(usize, Range<usize>)> {
        let wanted =
            |(block, tail): &(&usize, &mut Tail)| tail.age >= age && !self.shedding.contains(block);
        let (&block, Tail { pages, .. }) = self.tails.iter_mut().find(wanted)?;
        let cut = pages.end - most.min(pages.len())..pages.end;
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
            self.tails.entry(block).or_insert(Tail { pages, age: 0 }).pages.end = end;
        }
    }
}
