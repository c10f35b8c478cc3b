//! Trimming, moving the limit, and what the limit leaves.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::heap::Settle;
use super::index::{COMMON, Grid};
use super::pages::Pages;
use super::refusal::Refusal;
use super::shared::{Core, Locked, Tenant, Unused};
use super::transit::{Transit, Victims};
use crate::error::{Result, Size, error};

impl Core {
    /// Returns free pages until at most `keep` bytes are held, or none is left.
    pub(super) fn trim(&self, keep: usize) -> Result<()> {
        let excess = || {
            let held = self.books.lock().pages.held;
            held.saturating_sub(self.page.outward(0..keep.min(held)).end)
        };
        let trim = || {
            self.first.settle(Settle::Wait)?;
            for tenant in self.tenants(None) {
                tenant.give_up(Unused::Free, excess())?;
            }
            if self.paged { Transit::new(self).trim(Victims::Any, excess()) } else { Ok(()) }
        };
        let result = trim();
        self.lock().finish();
        result
    }

    pub(super) fn set_limit(&self, limit: usize) -> Result<()> {
        let attempt = || {
            if self.lock().live_bytes() > limit {
                return Err(Refusal::Hopeless);
            }
            if self.paged { self.move_limit(limit) } else { self.move_ceiling(limit) }
        };
        let result = self.with_tenants(None, usize::MAX, attempt, |refusal| {
            let why = match refusal {
                Refusal::Device(error) => return Err(error),
                Refusal::Hopeless => "",
                Refusal::Addresses => ", of which some lie beyond it on a device without pages",
                _ => ", and each page that a block touches counts whole",
            };
            let all = self.lock();
            let (id, bytes, live) = (self.device().id(), Size(limit), all.describe_live());
            let error = error!(OutOfMemory, "{id}: cannot lower the limit to {bytes}: {live}{why}");
            Err(error.with_sizes(limit, Some(all.live_bytes()), Some(limit)))
        });
        self.lock().finish();
        result
    }

    /// Lowering the limit is a request for the room above it, which is then never given back.
    fn move_limit(&self, limit: usize) -> Result<(), Refusal> {
        let mut transit = Transit::new(self);
        let above = |pages: &Pages| pages.limit.saturating_sub(limit);
        let is_within = |pages: &Pages| pages.held.saturating_add(pages.promised) <= limit;
        loop {
            let mut all = self.lock();
            let pages = &mut all.books.pages;
            if transit.take_room(pages, above(pages)) == 0 || is_within(pages) {
                transit.end(pages);
                pages.limit = limit;
                all.note_end(0);
                return Ok(());
            }
            drop(all);
            self.first.settle(Settle::Wait)?;
            // A pool that has been let past its old limit cannot reach that, but may reach the new.
            if let Err(refusal) = transit.gather_by(above)
                && !is_within(&self.books.lock().pages)
            {
                return Err(refusal);
            }
        }
    }

    /// Where pages cannot be returned, the limit is an offset.
    fn move_ceiling(&self, limit: usize) -> Result<(), Refusal> {
        self.first.settle(Settle::Wait)?;
        let ceiling = limit.min(self.device().capacity());
        let mut all = self.lock();
        let [old, new] =
            [all.books.pages.ceiling, ceiling].map(|end| self.page.outward(0..end).end);
        let top = all.heaps[0].index.top();
        let used = top.start.min(all.books.high_water).min(all.books.pages.ceiling);
        if all.books.pages.transits > 0 {
            return Err(Refusal::Busy);
        } else if used > ceiling || top.start > new {
            return Err(Refusal::Addresses);
        }
        let (pages, index) = (&mut all.books.pages, &mut all.heaps[0].index);
        if let Some(mut spot) = index.find_at_top(&[], 1, Grid::multiples_of(1))
            && top.end > new
        {
            spot.offset = new;
            let node = index.take(spot, top.end - new);
            pages.held -= index.disown(node).len();
        }
        pages.vacant.within(new..old).into_iter().for_each(|part| pages.vacant.remove(part));
        pages.vacant.insert(old..new);
        (pages.limit, pages.ceiling) = (limit, ceiling);
        all.adopt_reserved();
        all.note_end(0);
        Ok(())
    }

    /// The bytes under the limit that no live block touches. The idle bytes of tenants count among
    /// them, but not those of `except`.
    pub(super) fn untouched(&self, except: Option<&dyn Tenant>) -> usize {
        let cached: usize = self.tenants(except).iter().map(|it| it.idle_bytes(usize::MAX)).sum();
        self.lock().untouched(cached)
    }

    /// The longest block that could be served now.
    pub(super) fn available(&self) -> usize {
        let room = if self.paged { self.page.round_down(self.untouched(None)) } else { usize::MAX };
        let all = self.lock();
        let pages = &all.books.pages;
        let usable = |range: Range<usize>| match self.paged {
            true => self.page.inward(range.start..range.end.min(pages.ceiling)).len(),
            false => range.end.min(pages.ceiling).saturating_sub(range.start),
        };
        let longest = usable(pages.vacant.longest());
        if longest >= room {
            return room;
        }
        let free = all.free_runs(longest.max(1).min(self.page.get())).into_iter().map(|free| {
            let start = pages.vacant.ending_at(free.start).map_or(free.start, |below| below.start);
            start..pages.vacant.around(free.end).map_or(free.end, |above| above.end)
        });
        free.map(usable).fold(longest, usize::max).min(room)
    }

    /// Backs the vacant pages that `range` touches, and leaves them free.
    pub(super) fn warm(&self, range: Range<usize>) -> Result<()> {
        let mut transit = Transit::new(self);
        let mut all = self.lock();
        let pages = &mut all.books.pages;
        let parts = pages.vacant.within(self.page.outward(range.clone()));
        let bytes = parts.iter().map(Range::len).sum();
        if range.end > pages.ceiling || transit.take_room(pages, bytes) > 0 {
            let (id, wanted, limit) = (self.device().id(), Size(range.len()), pages.limit);
            let error = error!(
                OutOfMemory,
                "{id}: cannot commit {wanted}: the pool holds {}, and its limit is {}",
                Size(pages.held),
                Size(limit)
            );
            return Err(error.with_sizes(range.len(), Some(all.live_bytes()), Some(limit)));
        }
        parts.iter().for_each(|part| pages.vacant.remove(part.clone()));
        transit.begin(pages, 0);
        drop(all);

        let mut done = 0;
        let commit = |part: &Range<usize>| transit.commit(part.clone(), false).map(|()| done += 1);
        let result = parts.iter().try_for_each(commit);
        let mut all = self.lock();
        transit.end(&mut all.books.pages);
        for part in &parts[..done] {
            let node = all.heaps[0].index.adopt(part.clone());
            all.heaps[0].index.free(node, COMMON);
        }
        parts[done..].iter().for_each(|part| all.books.pages.vacant.insert(part.clone()));
        result
    }
}

impl Locked<'_> {
    /// The free runs of every heap that have a range of `size` bytes. This takes time for each.
    pub fn free_runs(&self, size: usize) -> Vec<Range<usize>> {
        self.heaps.iter().flat_map(|heap| heap.index.free_runs(size)).collect()
    }

    /// The bytes under the limit that no live block touches, if tenants have `cached` idle bytes.
    pub fn untouched(&self, cached: usize) -> usize {
        let (page, pages) = (self.core.page, &self.books.pages);
        let free = self.free_runs(page.get()).into_iter().map(|run| page.inward(run).len());
        let idle: usize = free.chain(pages.tails.values().map(|tail| tail.pages.len())).sum();
        pages.limit.saturating_sub(pages.held.saturating_sub(idle + cached))
    }
}
