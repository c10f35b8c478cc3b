//! The pages that a cache cannot give back, and those that more blocks would add to them.
//!
//! A block is *pinned* while it is live, or is being given memory for a sequence. It pins every page
//! that it touches. The other blocks are *holes*, which lie wholly on pinned pages, or are in *gaps*:
//!
//! ```text
//!  pages    │   pinned    │             │   pinned    │             │
//!  blocks   │ L │hole│ L │ gap│ gap│ gap │hole│ L │ gap │ gap│ gap│
//! ```
//!
//! More blocks are priced as the holes first, and then the gaps from the lowest up.

use std::ops::Range;

use super::bits::Bits;
use super::geometry::Geometry;

pub struct Footprint {
    geometry: Geometry,
    pinned: Bits,
    count: usize,
    /// Of the pinned pages.
    bytes: usize,
    /// Only where there can be holes: for each page, the pinned blocks that touch it.
    sharers: Vec<u32>,
    /// The pages that have any.
    pinned_pages: Bits,
    /// The blocks that lie wholly on those: the pinned ones and the holes.
    covered: usize,
}

/// Neighbouring blocks, and the pages that pinning them would add.
struct Gap {
    blocks: Range<usize>,
    pages: Range<usize>,
}

impl Footprint {
    pub fn new(geometry: Geometry) -> Self {
        Self {
            geometry,
            pinned: Bits::default(),
            count: 0,
            bytes: 0,
            sharers: Vec::new(),
            pinned_pages: Bits::default(),
            covered: 0,
        }
    }

    /// The number of pinned blocks.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_pinned(&self, block: u32) -> bool {
        self.pinned.contains(block as usize)
    }

    pub fn holes(&self) -> usize {
        if self.geometry.has_holes() { self.covered - self.count } else { 0 }
    }

    pub fn is_hole(&self, block: u32) -> bool {
        self.geometry.has_holes() && !self.is_pinned(block) && self.is_covered(block as usize)
    }

    pub fn pin(&mut self, block: u32) {
        debug_assert!(!self.is_pinned(block));
        let block = block as usize;
        self.pinned.insert(block);
        self.count += 1;
        if !self.geometry.has_holes() {
            self.bytes += self.bytes_only_of(block);
            return;
        }
        for page in self.page_numbers(block) {
            if self.sharers.len() <= page {
                self.sharers.resize(page + 1, 0);
            }
            self.sharers[page] += 1;
            if self.sharers[page] == 1 {
                self.pinned_pages.insert(page);
                self.covered += self.covered_on(page);
                self.bytes += self.geometry.page.get();
            }
        }
    }

    pub fn unpin(&mut self, block: u32) {
        debug_assert!(self.is_pinned(block));
        let block = block as usize;
        self.pinned.remove(block);
        self.count -= 1;
        if !self.geometry.has_holes() {
            self.bytes -= self.bytes_only_of(block);
            return;
        }
        for page in self.page_numbers(block) {
            self.sharers[page] -= 1;
            if self.sharers[page] == 0 {
                self.bytes -= self.geometry.page.get();
                self.covered -= self.covered_on(page);
                self.pinned_pages.remove(page);
            }
        }
    }

    /// The bytes of the pinned pages, once `more` blocks are pinned too.
    pub fn bytes_with(&self, more: usize) -> usize {
        if more == 0 || self.geometry.is_uniform() {
            return self.bytes + more * self.geometry.stride;
        }
        let gaps = self.gaps(more.saturating_sub(self.holes()));
        self.bytes + gaps.map(|gap| gap.pages.len()).sum::<usize>()
    }

    /// The most blocks for which [`bytes_with`](Self::bytes_with) is at most `bytes`.
    pub fn room_within(&self, bytes: usize) -> usize {
        let mut left = bytes.saturating_sub(self.bytes);
        if self.geometry.is_uniform() {
            return (left / self.geometry.stride).min(self.geometry.blocks - self.count);
        }
        let mut room = self.holes();
        for Gap { blocks, pages } in self.gaps(usize::MAX) {
            room += self.geometry.affordable(blocks, pages.clone(), left);
            if pages.len() > left {
                break;
            }
            left -= pages.len();
        }
        room
    }

    /// No less than [`bytes_with`](Self::bytes_with), and in constant time.
    pub fn bound_with(&self, more: usize) -> usize {
        let beyond_holes = more.saturating_sub(self.holes()) * self.geometry.stride;
        self.bytes + self.geometry.page.outward(0..beyond_holes).end
    }

    /// The most blocks for which that is at most `bytes`.
    pub fn room_within_bound(&self, bytes: usize) -> usize {
        let left = self.geometry.page.round_down(bytes.saturating_sub(self.bytes));
        self.holes() + left / self.geometry.stride
    }

    /// The lowest `count` blocks that are neither pinned nor holes.
    pub fn lowest_in_gaps(&self, count: usize) -> impl Iterator<Item = u32> {
        self.gaps(count).flat_map(|gap| gap.blocks).map(|block| block as u32)
    }

    /// The gaps from the lowest up, as far as they have `count` blocks.
    fn gaps(&self, mut count: usize) -> impl Iterator<Item = Gap> {
        let mut from = 0;
        std::iter::from_fn(move || {
            if count == 0 {
                return None;
            }
            let gap = if self.geometry.has_holes() {
                self.gap_between_pages(&mut from, count)?
            } else {
                self.gap_between_blocks(&mut from, count)?
            };
            count -= gap.blocks.len();
            Some(gap)
        })
    }

    /// At most `count` blocks of the first gap from page number `from` on, which it moves past them.
    fn gap_between_pages(&self, from: &mut usize, count: usize) -> Option<Gap> {
        let (geometry, page) = (self.geometry, self.geometry.page.get());
        let first_page = self.pinned_pages.next_absent(*from);
        let first = first_page * page / geometry.stride;
        if first >= geometry.blocks {
            return None;
        }
        let wanted = first..first.saturating_add(count).min(geometry.blocks);
        let last_page = geometry.pages_of(wanted.clone()).end / page;
        *from = self.pinned_pages.next_present(first_page, last_page);
        let pages = first_page * page..*from * page;
        Some(Gap { blocks: first..geometry.blocks_on(pages.clone()).end.min(wanted.end), pages })
    }

    /// The same from block `from` on, where each block has a page to itself.
    fn gap_between_blocks(&self, from: &mut usize, count: usize) -> Option<Gap> {
        let geometry = self.geometry;
        let first = self.pinned.next_absent(*from);
        if first >= geometry.blocks {
            return None;
        }
        *from = self.pinned.next_present(first, first.saturating_add(count).min(geometry.blocks));
        let mut pages = geometry.pages_only_of(first..*from);
        if !self.pinned.contains(*from) {
            pages.end = geometry.pages_of(first..*from).end;
        }
        Some(Gap { blocks: first..*from, pages })
    }

    /// Where there are no holes: the pages of `block` that neither neighbour pins.
    fn bytes_only_of(&self, block: usize) -> usize {
        let Geometry { stride, page, .. } = self.geometry;
        if self.geometry.is_uniform() {
            return stride;
        }
        let shares_first = !page.is_aligned(block * stride) && self.pinned.contains(block - 1);
        let shares_last = !page.is_aligned((block + 1) * stride) && self.pinned.contains(block + 1);
        let shared = usize::from(shares_first) + usize::from(shares_last);
        self.geometry.pages_of(block..block + 1).len() - shared * page.get()
    }

    fn page_numbers(&self, block: usize) -> Range<usize> {
        let (pages, page) = (self.geometry.pages_of(block..block + 1), self.geometry.page.get());
        pages.start / page..pages.end / page
    }

    fn is_covered(&self, block: usize) -> bool {
        self.page_numbers(block).all(|page| self.pinned_pages.contains(page))
    }

    /// The covered blocks that touch a pinned page. Only the outer two can reach into another.
    fn covered_on(&self, page: usize) -> usize {
        let size = self.geometry.page.get();
        let blocks = self.geometry.blocks_on(page * size..(page + 1) * size);
        let lacks_first = !self.is_covered(blocks.start);
        let lacks_last = blocks.len() > 1 && !self.is_covered(blocks.end - 1);
        blocks.len() - usize::from(lacks_first) - usize::from(lacks_last)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::align::Alignment;

    const PAGE: usize = 16;
    const BLOCKS: usize = 70;

    fn pages(blocks: impl IntoIterator<Item = usize>, stride: usize) -> BTreeSet<usize> {
        let touched = |block: usize| block * stride / PAGE..((block + 1) * stride).div_ceil(PAGE);
        blocks.into_iter().flat_map(touched).collect()
    }

    #[test]
    fn it_agrees_with_counting_the_pages_of_each_block() {
        let mut random = fastrand::Rng::with_seed(1);
        for stride in 1..70 {
            let page = Alignment::new(PAGE).unwrap();
            let mut footprint = Footprint::new(Geometry { stride, page, blocks: BLOCKS });
            let mut pinned = BTreeSet::new();
            for _ in 0..100 {
                let block = random.usize(..BLOCKS);
                if pinned.insert(block) {
                    footprint.pin(block as u32);
                } else {
                    pinned.remove(&block);
                    footprint.unpin(block as u32);
                }
                let kept = pages(pinned.clone(), stride);
                let (holes, gaps): (Vec<_>, Vec<_>) = (0..BLOCKS)
                    .filter(|block| !pinned.contains(block))
                    .partition(|&block| pages([block], stride).is_subset(&kept));
                assert_eq!(footprint.holes(), holes.len());
                assert!(footprint.lowest_in_gaps(BLOCKS).map(|it| it as usize).eq(gaps.clone()));

                let more = random.usize(..=holes.len() + gaps.len());
                let all = pinned.iter().chain(holes.iter().chain(&gaps).take(more)).copied();
                let bytes = PAGE * pages(all, stride).len();
                assert_eq!(footprint.bytes_with(more), bytes, "stride {stride}");
                let bound = footprint.bound_with(more);
                assert!(bound >= bytes && footprint.room_within_bound(bound) >= more);
                let room = footprint.room_within(bytes + PAGE - 1);
                assert!(room >= more && footprint.bytes_with(room) == bytes);
                assert!(room + pinned.len() == BLOCKS || footprint.bytes_with(room + 1) > bytes);
            }
        }
    }
}
