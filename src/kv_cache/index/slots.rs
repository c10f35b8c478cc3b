//! Which blocks have memory, and which pages the cache has borrowed for them.
//!
//! The cache has exactly the pages that its *backed* blocks touch. The other blocks are *bare*.

use std::ops::Range;

use super::geometry::Geometry;
use crate::range_set::RangeSet;

pub struct Slots {
    geometry: Geometry,
    bare: RangeSet,
    lent: RangeSet,
    /// Those of the pages that are booked and not ready yet. Their loan may still fail, so no
    /// further block is backed on them.
    pending: RangeSet,
}

impl Slots {
    pub fn new(geometry: Geometry) -> Self {
        let mut bare = RangeSet::default();
        bare.insert(0..geometry.blocks);
        Self { geometry, bare, lent: RangeSet::default(), pending: RangeSet::default() }
    }

    /// The number of blocks that have memory.
    pub fn backed(&self) -> usize {
        self.geometry.blocks - self.bare.total()
    }

    pub fn lent(&self) -> &RangeSet {
        &self.lent
    }

    pub fn is_bare(&self, block: u32) -> bool {
        self.bare.around(block as usize).is_some()
    }

    /// Whether `block` touches a page that is not ready yet.
    pub fn is_pending(&self, block: u32) -> bool {
        let block = block as usize;
        self.pending.count(self.geometry.pages_of(block..block + 1)) > 0
    }

    /// The lowest bare blocks, at most `count`, whose new pages come to at most `bytes`.
    pub fn lowest_bare(&self, count: usize, mut bytes: usize) -> Vec<u32> {
        let mut chosen = Vec::new();
        for run in self.bare.iter().map(|run| self.clear_of_pending(run)) {
            let run = run.start..run.end.min(run.start.saturating_add(count - chosen.len()));
            if run.is_empty() {
                continue;
            }
            // Only the ends of a bare run can be on pages that the cache has.
            let new_pages = self.lent.missing(&self.geometry.pages_of(run.clone()));
            let pages = new_pages.into_iter().next().unwrap_or_default();
            let affordable = self.geometry.affordable(run.clone(), pages.clone(), bytes);
            chosen.extend(run.take(affordable).map(|block| block as u32));
            if pages.len() > bytes || chosen.len() == count {
                break;
            }
            bytes -= pages.len();
        }
        chosen
    }

    /// A bare run, less the blocks at its ends that touch pending pages.
    fn clear_of_pending(&self, mut run: Range<usize>) -> Range<usize> {
        let stride = self.geometry.stride;
        if let Some(pages) = self.pending.around(run.start * stride) {
            run.start = self.geometry.blocks_on(pages).end;
        }
        if let Some(pages) = self.pending.around(run.end * stride - 1) {
            run.end = self.geometry.blocks_on(pages).start;
        }
        run
    }

    /// The bare blocks from `from` on that can be backed with no new page.
    pub fn bare_on_own_pages(&self, from: u32) -> impl Iterator<Item = u32> {
        let geometry = self.geometry;
        let start = self.bare.around(from as usize).map_or(from as usize, |run| run.start);
        let ends = self.bare.present(start..geometry.blocks).flat_map(move |run| {
            let new_pages = geometry.pages_only_of(run.clone());
            if new_pages.is_empty() {
                return [run, 0..0];
            }
            let middle = geometry.blocks_on(new_pages);
            [run.start..middle.start, middle.end..run.end]
        });
        ends.flatten().map(|block| block as u32).filter(|&block| !self.is_pending(block))
    }

    /// The last page of the cache's that starts before `end`.
    pub fn page_before(&self, end: usize) -> Option<Range<usize>> {
        let end = end.min(self.lent.hole_around(end..end, end).start);
        Some(end.checked_sub(self.geometry.page.get())?..end)
    }

    /// The pages that have to be borrowed to back these bare blocks.
    pub fn new_pages_for(&self, blocks: &[u32]) -> RangeSet {
        let touched = runs(blocks).into_iter().map(|run| self.geometry.pages_of(run));
        touched.flat_map(|pages| self.lent.missing(&pages)).collect()
    }

    /// Backs bare blocks. Their `new_pages` are pending until they are [ready](Self::note_ready).
    pub fn back(&mut self, blocks: &[u32], new_pages: &RangeSet) {
        for run in runs(blocks) {
            self.bare.remove(run);
        }
        self.lent.extend(new_pages.iter());
        self.pending.extend(new_pages.iter());
    }

    pub fn note_ready(&mut self, pages: &RangeSet) {
        for pages in pages.iter() {
            self.pending.remove(pages);
        }
    }

    /// Makes blocks bare, and gives the pages that no backed block touches any more.
    pub fn unback(&mut self, blocks: &[u32]) -> RangeSet {
        let mut freed = RangeSet::default();
        for run in runs(blocks) {
            self.bare.insert(run.clone());
            let unused =
                self.geometry.pages_only_of(self.bare.around(run.start).unwrap_or_default());
            let touched = self.geometry.pages_of(run);
            let pages = touched.start.max(unused.start)..touched.end.min(unused.end);
            self.lent.remove(pages.clone());
            self.pending.remove(pages.clone());
            freed.insert(pages);
        }
        freed
    }

    /// Panics unless the cache has just the pages that its backed blocks touch.
    #[cfg(any(test, feature = "invariants"))]
    pub fn check(&self) {
        let backed = self.bare.missing(&(0..self.geometry.blocks));
        let touched: RangeSet = backed.into_iter().map(|run| self.geometry.pages_of(run)).collect();
        assert!(touched.iter().eq(self.lent.iter()));
        assert_eq!(self.pending.total(), 0);
    }
}

/// The blocks as unbroken runs, in order.
fn runs(blocks: &[u32]) -> Vec<Range<usize>> {
    let mut blocks = blocks.to_vec();
    blocks.sort_unstable();
    let runs = blocks.chunk_by(|low, high| low + 1 == *high);
    runs.map(|run| run[0] as usize..run[0] as usize + run.len()).collect()
}
