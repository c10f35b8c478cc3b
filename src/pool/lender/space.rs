//! Which addresses have no owner, which pages are committed and not lent, and where a block that
//! needs pages should go.

#![forbid(unsafe_code)]

use std::ops::Range;

use crate::align::Alignment;
use crate::pool::ranges::Grid;
use crate::range_set::RangeSet;

/// How many places of each kind are compared. The bound keeps the time logarithmic.
const TRIES: usize = 8;

/// The shape of a block that needs addresses.
#[derive(Clone, Copy)]
pub struct Need {
    /// The bytes that it may come to use.
    pub len: usize,
    /// The bytes to take: `len`, rounded up.
    pub size: usize,
    pub grid: Grid,
}

/// A place for a block. Its ends may lie in free ranges that its heap has already.
///
/// ```text
///   │ taken │ free │    pages to be lent    │ free │ taken │
///           └─────────────── block ─────────────┘
/// ```
pub struct Site {
    pub block: Range<usize>,
    pub pages: Range<usize>,
}

pub struct Space {
    /// The unit of lending. On a device without pages it is the alignment.
    pub page: Alignment,
    /// The offset by which blocks end: the capacity or, without pages, the limit if that is less.
    pub ceiling: usize,
    /// The addresses that no borrower has.
    pub vacant: RangeSet,
    /// The pages that are committed and not lent. Their addresses are vacant or set aside.
    pub free: RangeSet,
    /// Those that have stayed free since the last tick of `trim_after`, and since the one before.
    pub idle: [RangeSet; 2],
    /// The addresses that growable blocks and KV caches have, to be lent pages in later.
    pub set_aside: usize,
}

impl Space {
    pub fn new(page: Alignment, ceiling: usize) -> Self {
        let (free, idle, set_aside) = Default::default();
        let vacant = RangeSet::from_iter([page.outward(0..ceiling)]);
        Self { page, ceiling, vacant, free, idle, set_aside }
    }

    /// Takes `pages` out of the free ones.
    pub fn unfree(&mut self, pages: &Range<usize>) {
        self.free.remove(pages.clone());
        self.idle.iter_mut().for_each(|idle| idle.remove(pages.clone()));
    }

    /// Of a few likely sites, the one that needs the fewest pages committed.
    ///
    /// `widen` adds to a vacant run the heap's free ranges on either side, and `heap_end` is where
    /// the heap could simply grow.
    pub fn find(
        &self,
        need: Need,
        heap_end: usize,
        widen: impl Fn(Range<usize>) -> Range<usize>,
    ) -> Option<Site> {
        let fitting = self.free.at_least(need.size).take(TRIES);
        let longest = self.free.at_least(0).rev().take(TRIES);
        let holes = self.near_fits(need).take(TRIES);
        let sure = [need.size, need.size.saturating_add(need.grid.period)];
        let sure = sure.into_iter().filter_map(|size| self.vacant.at_least(size).next());
        let starts = fitting.chain(longest).chain(holes).chain(sure).map(|run| run.start);
        let sites =
            starts.chain([heap_end]).filter_map(|start| self.site_near(start, need, &widen));
        sites.min_by_key(|site| site.pages.len() - self.free.count(site.pages.clone()))
    }

    /// Any site, however long it takes to find.
    pub fn search(&self, need: Need, widen: impl Fn(Range<usize>) -> Range<usize>) -> Option<Site> {
        self.near_fits(need).find_map(|run| self.site_near(run.start, need, &widen))
    }

    /// A site at the start of some free pages, for a block that uses its first pages first.
    pub fn find_warm_start(&self, need: Need) -> Option<Site> {
        let longest = self.free.at_least(0).rev().take(4 * TRIES);
        let sites = longest.filter_map(|run| self.site_near(run.start, need, &|run| run));
        let is_warm = |site: &Site| self.free.around(site.pages.start).is_some();
        sites.filter(is_warm).min_by_key(|site| site.pages.start)
    }

    /// The vacant runs that would be long enough with a part of a page on either side.
    fn near_fits(&self, need: Need) -> impl Iterator<Item = Range<usize>> {
        self.vacant.at_least(need.size.saturating_sub(2 * self.page.get()))
    }

    /// The site in the vacant run around `offset` that starts as near to it as the run allows.
    fn site_near(
        &self,
        offset: usize,
        Need { len, size, grid }: Need,
        widen: &impl Fn(Range<usize>) -> Range<usize>,
    ) -> Option<Site> {
        let run = self.vacant.around(offset)?;
        let hole = widen(run.clone());
        let last = hole.end.checked_sub(size)?.min(self.ceiling.checked_sub(len)?);
        let wanted = if offset == run.start { hole.start } else { offset };
        let start = grid.next(wanted)?.min(grid.previous(last)?);
        let block = start..start + size;
        let touched = self.page.outward(block.clone());
        let pages = touched.start.max(run.start)..touched.end.min(run.end);
        (start >= hole.start && !pages.is_empty()).then_some(Site { block, pages })
    }

    /// About `bytes` of free pages, for release. Short runs go first, as they serve the fewest
    /// requests.
    pub fn choose_to_release(&self, bytes: usize) -> Vec<Range<usize>> {
        let mut left = self.page.outward(0..bytes.min(self.free.total())).end;
        let part = |run: Range<usize>| {
            let len = run.len().min(left);
            left -= len;
            (len > 0).then(|| run.end - len..run.end)
        };
        self.free.at_least(0).map_while(part).collect()
    }
}
