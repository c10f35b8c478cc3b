//! Which addresses have no owner, which pages are free, and where a block that needs pages should go.

use std::ops::Range;

use crate::align::Alignment;
use crate::lender::grid::Grid;
use crate::lender::need::Need;
use crate::range_set::RangeSet;

/// How many places of each kind are compared. The bound keeps the time logarithmic.
const TRIES: usize = 8;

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

/// Adds to a vacant run the heap's free ranges on either side.
pub trait Widen: Fn(Range<usize>) -> Range<usize> {}
impl<F: Fn(Range<usize>) -> Range<usize>> Widen for F {}

pub struct Space {
    /// The unit of lending.
    page: Alignment,
    /// The offset by which blocks end.
    pub ceiling: usize,
    /// The addresses that no borrower has.
    pub vacant: RangeSet,
    /// The pages that are committed and not lent. Their addresses are vacant or set aside.
    pub free: RangeSet,
    /// Those that have stayed free since the last tick of `trim_after`, and since the one before.
    pub idle: [RangeSet; 2],
    /// Pages that are not lent, and that a thread is committing or releasing.
    pub busy: RangeSet,
    /// The addresses that growable blocks and KV caches have, to be lent pages in later.
    pub set_aside: usize,
}

impl Space {
    pub fn new(page: Alignment, ceiling: usize) -> Self {
        Self {
            page,
            ceiling,
            vacant: RangeSet::from_iter([page.outward(0..ceiling)]),
            free: RangeSet::default(),
            idle: Default::default(),
            busy: RangeSet::default(),
            set_aside: 0,
        }
    }

    pub fn page(&self) -> Alignment {
        self.page
    }

    /// Takes `pages` out of the free ones.
    pub fn unfree(&mut self, pages: &Range<usize>) {
        self.free.remove(pages.clone());
        for idle in &mut self.idle {
            idle.remove(pages.clone());
        }
    }

    /// Of a few likely sites, the one that needs the fewest pages committed. `heap_end` is where the
    /// heap could simply grow.
    pub fn find(&self, need: &Need<'_>, heap_end: usize, widen: impl Widen) -> Option<Site> {
        let period = need.grid?.period;
        let fitting = self.free.at_least(need.size).take(TRIES);
        let longest = self.free.at_least(0).rev().take(TRIES);
        let holes = self.near_fits(need).take(TRIES);
        let sure = [need.size, need.size.saturating_add(period)];
        let sure = sure.into_iter().filter_map(|size| self.vacant.at_least(size).next());
        let starts = fitting.chain(longest).chain(holes).chain(sure).map(|run| run.start);
        let sites =
            starts.chain([heap_end]).filter_map(|start| self.site_near(start, need, &widen));
        sites.min_by_key(|site| site.pages.len() - self.free.count(site.pages.clone()))
    }

    /// Any site, however long it takes to find.
    pub fn search(&self, need: &Need<'_>, widen: impl Widen) -> Option<Site> {
        self.near_fits(need).find_map(|run| self.site_near(run.start, need, &widen))
    }

    /// A site for a borrower that has no free ranges to add to it.
    pub fn find_alone(&self, need: &Need<'_>) -> Option<Site> {
        self.find(need, 0, |run| run).or_else(|| self.search(need, |run| run))
    }

    /// A site at the start of some free pages, for a block that uses its first pages first.
    pub fn find_warm_start(&self, need: &Need<'_>) -> Option<Site> {
        let longest = self.free.at_least(0).rev().take(4 * TRIES);
        let sites = longest.filter_map(|run| self.site_near(run.start, need, &|run| run));
        let is_warm = |site: &Site| self.free.around(site.pages.start).is_some();
        sites.filter(is_warm).min_by_key(|site| site.pages.start)
    }

    /// The vacant runs that would be long enough with a part of a page on either side.
    fn near_fits(&self, need: &Need<'_>) -> impl Iterator<Item = Range<usize>> {
        self.vacant.at_least(need.size.saturating_sub(2 * self.page.get()))
    }

    /// The site in the vacant run around `offset` that starts as near to it as the run allows.
    fn site_near(&self, offset: usize, need: &Need<'_>, widen: &impl Widen) -> Option<Site> {
        let (run, grid): (_, Grid) = (self.vacant.around(offset)?, need.grid?);
        let hole = widen(run.clone());
        let last = hole.end.checked_sub(need.size)?.min(self.ceiling.checked_sub(need.len)?);
        let wanted = if offset == run.start { hole.start } else { offset };
        let start = grid.next(wanted)?.min(grid.previous(last)?);
        let block = start..start + need.size;
        let touched = self.page.outward(block.clone());
        let pages = touched.start.max(run.start)..touched.end.min(run.end);
        (start >= hole.start && !pages.is_empty()).then_some(Site { block, pages })
    }

    /// Makes about `bytes` of free pages busy, for release, in at most so many `runs`. Short runs go
    /// first, as they serve the fewest requests.
    pub fn take_to_release(&mut self, bytes: usize, runs: usize) -> Vec<Range<usize>> {
        let mut left = self.page.outward(0..bytes.min(self.free.total())).end;
        let mut leaving = Vec::new();
        for run in self.free.at_least(0).take(runs) {
            if left == 0 {
                break;
            }
            let len = run.len().min(left);
            leaving.push(run.end - len..run.end);
            left -= len;
        }
        self.make_busy(&leaving);
        leaving
    }

    pub fn make_busy(&mut self, pages: &[Range<usize>]) {
        for pages in pages {
            self.unfree(pages);
            self.busy.insert(pages.clone());
        }
    }

    /// Ends the work on busy pages, which are committed.
    pub fn make_free(&mut self, pages: Range<usize>) {
        self.busy.remove(pages.clone());
        self.free.insert(pages);
    }
}
