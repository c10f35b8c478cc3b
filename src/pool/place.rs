//! Choosing a request's addresses. Everything here happens under the locks, in bounded time
//! unless it says otherwise.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::index::{COMMON, Grid, ListId, NodeId, Spot};
use super::shared::Locked;
use crate::device::Stream;
use crate::device::pages::HUGE_PAGE;

/// How many of the largest free ranges are tried as the start or the end of a block that grows the
/// pool.
const CANDIDATES: usize = 4;
/// Heaps that take pages from each other this many times within this long are all busy, and grow
/// instead.
const BORROWING: (u32, Duration) = (32, Duration::from_millis(10));

/// What a request needs.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    /// The bytes that the block may come to use.
    pub len: usize,
    /// The offsets to take: `len`, rounded up.
    pub size: usize,
    pub grid: Grid,
    pub stream: Option<&'a Stream>,
    /// The index of the heap that the block will belong to.
    pub home: usize,
}

/// A place for a block that needs new pages, which may have free bytes on either side.
///
/// ```text
///   │ taken │ lead │   pages (vacant)   │ trail │ taken │
///           └─────────── the block ─────────┘
/// ```
pub(super) struct Site {
    pub block: Range<usize>,
    pub pages: Range<usize>,
    /// The free ranges in which the lead and the trail start.
    lead: Option<NodeId>,
    trail: Option<NodeId>,
}

impl Locked<'_> {
    /// The lists that the request may use, its stream's first.
    fn lists(&self, need: &Need<'_>) -> SmallVec<[ListId; 3]> {
        let own = self.heaps[need.home].lanes.lists(need.stream);
        own.iter().copied().chain([COMMON]).collect()
    }

    /// Takes a close fit in held memory.
    pub fn take_held(&mut self, need: &Need<'_>) -> Option<NodeId> {
        let (lists, heap, Need { size, grid, .. }) =
            (self.lists(need), &self.heaps[need.home], *need);
        let find = |list| heap.index.find(list, size, grid);
        let top = std::iter::once_with(|| heap.index.find_at_top(&lists, size, grid)).flatten();
        let resting = heap.resting.into_iter().flatten().filter_map(find);
        let mut spots = lists.iter().copied().filter_map(find).chain(top).chain(resting);
        let spot = spots.find(|spot| spot.offset + need.len <= self.books.pages.ceiling)?;
        Some(self.heaps[need.home].index.take(spot, size))
    }

    /// Takes any fit in held memory, however long it takes to find.
    pub fn search_held(&mut self, need: &Need<'_>) -> Option<NodeId> {
        let (index, ceiling) = (&mut self.heaps[need.home].index, self.books.pages.ceiling);
        let fits = |spot: &Spot| spot.offset + need.len <= ceiling;
        let spot = index.search(COMMON, need.size, need.grid).find(fits)?;
        Some(index.take(spot, need.size))
    }

    /// Moves enough free pages from another heap to the request's, if one has them in one piece.
    pub fn borrow(&mut self, need: &Need<'_>) -> Option<()> {
        let page = self.core.page;
        let slack = if need.grid.period > page.get() { need.grid.period } else { 0 };
        let least = page.round_up(need.size.checked_add(slack)?)?;
        if self.heaps.len() == 1 || (self.books.pages.room() >= least && self.is_borrowing_often())
        {
            return None;
        }
        let grid = Grid::multiples_of(page.get());
        let others = (0..self.heaps.len()).filter(|&other| other != need.home);
        let sizes = [least.max(HUGE_PAGE.get()), least];
        let mut offers =
            sizes.into_iter().flat_map(|size| others.clone().map(move |at| (size, at)));
        let (size, other, spot) = offers.find_map(|(size, other)| {
            let index = &self.heaps[other].index;
            let spot =
                index.find(COMMON, size, grid).or_else(|| index.find_at_top(&[], size, grid));
            Some((size, other, spot?))
        })?;
        self.books.borrowing.1 += 1;
        let node = self.heaps[other].index.take(spot, size);
        let pages = self.heaps[other].index.disown(node);
        let node = self.heaps[need.home].index.adopt(pages);
        self.heaps[need.home].index.free(node, COMMON);
        Some(())
    }

    fn is_borrowing_often(&mut self) -> bool {
        let (since, count) = &mut self.books.borrowing;
        if since.is_none_or(|since| since.elapsed() > BORROWING.1) {
            (*since, *count) = (Some(Instant::now()), 0);
        }
        *count >= BORROWING.0
    }

    /// The shortest vacant range that is long enough, unless free memory beside another saves half
    /// of the new pages.
    pub fn find_site(&self, need: &Need<'_>) -> Option<Site> {
        let (vacant, index, lists) =
            (&self.books.pages.vacant, &self.heaps[need.home].index, self.lists(need));
        let shortest = |len| self.site_in(vacant.at_least(len).next()?, need, true);
        let shortest =
            shortest(need.size).or_else(|| shortest(need.size.checked_add(need.grid.period)?));

        let largest = lists.iter().flat_map(|&list| index.ranges(list, 1).take(CANDIDATES));
        let free = largest.map(|node| index.range(node)).chain([index.top()]);
        let beside = free.flat_map(|free| [vacant.around(free.end), vacant.ending_at(free.start)]);
        let beside = beside.flatten().filter_map(|range| self.site_in(range, need, true));
        let beside = beside.map(|site| (2 * site.pages.len(), site));
        let sites = shortest.map(|site| (site.pages.len(), site)).into_iter().chain(beside);
        sites.min_by_key(|(cost, _)| *cost).map(|(_, site)| site)
    }

    /// Any site, however long it takes to find, once no whole page is free.
    pub fn search_site(&self, need: &Need<'_>, with_trail: bool) -> Option<Site> {
        let least = need.size.saturating_sub(2 * self.core.page.get());
        self.books
            .pages
            .vacant
            .at_least(least)
            .find_map(|range| self.site_in(range, need, with_trail))
    }

    /// A site for a growable block, whose held pages have to come first: where one was dropped,
    /// after the top, or anywhere.
    pub fn find_site_to_grow(&mut self, need: &Need<'_>) -> Option<Site> {
        while let Some(&hint) = self.books.pages.vacated.range((need.size, 0)..).next() {
            self.books.pages.vacated.remove(&hint);
            let range = self.books.pages.vacant.around(hint.1);
            let site = range.and_then(|range| self.site_in(range, need, false));
            if site.is_some() {
                return site;
            }
        }
        let vacant = &self.books.pages.vacant;
        let shortest = |len| vacant.at_least(len).next();
        let ranges = [shortest(need.size), shortest(need.size.saturating_add(need.grid.period))];
        let top = vacant.around(self.heaps[need.home].index.top().end);
        ranges.into_iter().chain([top]).flatten().find_map(|range| self.site_in(range, need, false))
    }

    /// The lowest site that has its new pages in `vacant`.
    fn site_in(&self, vacant: Range<usize>, need: &Need<'_>, with_trail: bool) -> Option<Site> {
        let (index, lists) = (&self.heaps[need.home].index, self.lists(need));
        let lead = index.free_below(vacant.start, &lists);
        let trail = index.free_above(vacant.end, &lists).filter(|_| with_trail);
        let start = need.grid.next(lead.map_or(vacant.start, |lead| lead.offset))?;
        let block = start..start.checked_add(need.size)?;
        if block.end > trail.map_or(vacant.end, |(_, end)| end)
            || start + need.len > self.books.pages.ceiling
        {
            return None;
        }
        let touched = self.core.page.outward(block.clone());
        let clamp = |offset: usize| offset.clamp(vacant.start, vacant.end);
        Some(Site {
            pages: clamp(touched.start)..clamp(touched.end),
            lead: lead.map(|lead| lead.node).filter(|_| block.start < vacant.start),
            trail: trail.map(|(node, _)| node).filter(|_| block.end > vacant.end),
            block,
        })
    }

    /// Takes the site's vacant pages, and its lead and trail, which it gives.
    pub fn take_site(&mut self, site: &Site, home: usize) -> [Option<NodeId>; 2] {
        let (Site { block, pages, .. }, index) = (site, &mut self.heaps[home].index);
        self.books.pages.vacant.remove(pages.clone());
        let sides = [
            (site.lead, block.start..block.end.min(pages.start)),
            (site.trail, block.start.max(pages.end)..block.end),
        ];
        sides.map(|(node, part)| {
            node.map(|node| index.take(Spot { node, offset: part.start }, part.len()))
        })
    }
}
