//! The slow path: getting a request its range by the cheapest means that works.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::heap::Settle;
use super::index::{COMMON, NodeId};
use super::place::{Need, Site};
use super::refusal::Refusal;
use super::shared::{Core, Locked};
use super::transit::{TURN, Transit, Victims};
use crate::device::pages::round_growth;
use crate::error::{ErrorKind, Result, Size, error};
use crate::sync::let_others_in;

/// What an attempt may do, in order of cost.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Means {
    /// Use memory that is held.
    Held,
    /// Commit pages, if the limit has room for them.
    Room,
    /// Release free pages to make that room.
    Trade,
    /// Pass the limit if there is no other way.
    Exceed,
}

/// A range that has been taken, with the pool still locked.
pub(super) type Served<'a> = (Locked<'a>, NodeId);

impl Core {
    /// One attempt to get a range, by the cheapest means up to `means`.
    pub(super) fn serve(&self, need: &Need<'_>, means: Means) -> Result<Served<'_>, Refusal> {
        macro_rules! try_with {
            ($means:expr) => {
                if let Some(served) = self.step(need, $means, false)? {
                    return Ok(served);
                }
            };
        }
        let mut all = self.lock();
        if all.heaps[need.home].index.is_full() {
            let id = self.device().id();
            return Err(error!(OutOfMemory, "{id}: the pool has four billion blocks").into());
        }
        if (means == Means::Exceed || !all.is_over_limit())
            && let Some(node) = all.take_held(need)
        {
            return Ok((all, node));
        }
        if means < Means::Exceed {
            all.check_limit(need.len)?;
        }
        self.wake(all);

        if let Some(stream) = need.stream {
            self.first.settle(Settle::Poll)?;
            if stream.raw().is_capturing() {
                try_with!(Means::Held);
                self.first.settle(Settle::Wait)?;
                try_with!(Means::Held);
                let (id, len) = (self.device().id(), Size(need.len));
                return Err(Refusal::Device(error!(
                    Capturing,
                    "{id}: the pool cannot grow by {len} during graph capture; allocate and free that much first"
                )));
            }
            try_with!(Means::Room);
            if means > Means::Room {
                self.first.settle(Settle::Behind(stream))?;
                try_with!(Means::Held);
                self.first.settle(Settle::Wait)?;
            }
        }
        try_with!(means);
        if means < Means::Trade {
            return Err(Refusal::Limit { short: need.size });
        }
        self.merge_addresses(need)?;
        let served = self.step(need, means, true)?;
        served.ok_or_else(|| self.lock().no_addresses())
    }

    /// Releases every free page, so that the vacant ranges between them become one.
    pub(super) fn merge_addresses(&self, need: &Need<'_>) -> Result<(), Refusal> {
        let books = self.books.lock();
        let pages = &books.pages;
        let (held, free) = (pages.held, pages.ceiling.saturating_sub(pages.set_aside));
        drop(books);
        if need.len > free {
            return Err(Refusal::Addresses);
        }
        if self.paged {
            Transit::new(self).trim(Victims::Any, held)?;
        }
        Ok(())
    }

    /// Unlocks, and makes the ranges that rest common again, so that they merge.
    pub(super) fn wake<'a>(&'a self, mut all: Locked<'a>) {
        while !all.heaps.iter_mut().all(|heap| {
            heap.resting.into_iter().flatten().all(|list| heap.index.drain(list, COMMON, TURN))
        }) {
            drop(all);
            let_others_in();
            all = self.lock();
        }
    }

    /// `None` if the means do not suffice, or no site is found. Only `thorough` looks everywhere.
    fn step(
        &self,
        need: &Need<'_>,
        means: Means,
        thorough: bool,
    ) -> Result<Option<Served<'_>>, Refusal> {
        let mut transit = Transit::new(self);
        let mut all = self.lock();
        if all.is_over_limit() && means != Means::Exceed {
            drop(all);
            transit.gather(0)?;
            all = self.lock();
        }
        let held =
            all.take_held(need).or_else(|| all.borrow(need).and_then(|()| all.take_held(need)));
        if let Some(node) = held.or_else(|| thorough.then(|| all.search_held(need))?) {
            return Ok(Some((all, node)));
        }
        let site = if thorough { all.search_site(need, true) } else { all.find_site(need) };
        let room = if self.paged { all.books.pages.room() } else { usize::MAX };
        let affordable = |site: &Site| means > Means::Room || site.pages.len() <= room;
        let Some(site) = site.filter(|site| means > Means::Held && affordable(site)) else {
            return Ok(None);
        };

        let [lead, trail] = all.take_site(&site, need.home);
        let slack = all.take_slack(&site.pages, room);
        let sides =
            [lead, trail].map(|node| node.map(|node| all.heaps[need.home].index.range(node)));
        let pinned = sides.into_iter().flatten().map(|side| self.page.inward(side).len()).sum();
        transit.begin(&mut all.books.pages, pinned);
        let short = transit.take_room(&mut all.books.pages, site.pages.len() + slack.len());
        drop(all);

        let backed = back(&mut transit, &site.pages, &slack, short, means);

        let mut all = self.lock();
        transit.end(&mut all.books.pages);
        let end = *backed.as_ref().unwrap_or(&site.pages.start);
        all.books.pages.vacant.insert(end..slack.end);
        let heap = &mut *all.heaps[need.home];
        if let Err(refusal) = backed {
            for node in [lead, trail].into_iter().flatten() {
                let list = heap.lanes.list_for(&mut heap.index, need.stream);
                heap.index.free(node, list);
            }
            return match refusal {
                Refusal::Device(error)
                    if means == Means::Room && error.kind() == ErrorKind::OutOfMemory =>
                {
                    Ok(None)
                }
                refusal => Err(refusal),
            };
        }
        // The new pages join the heap: the block's part of them taken, and the rest free.
        let clamp = |offset: usize| offset.clamp(site.pages.start, end);
        let (from, to) = (clamp(site.block.start), clamp(site.block.end));
        let [before, middle, after] = [site.pages.start..from, from..to, to..end]
            .map(|part| (!part.is_empty()).then(|| heap.index.adopt(part)));
        [before, after].into_iter().flatten().for_each(|node| heap.index.free(node, COMMON));
        let node = heap.index.fuse([lead, middle, trail].into_iter().flatten());
        Ok(node.map(|node| (all, node)))
    }
}

/// Commits `pages`, and the `slack` after them if it can be had. Gives where the held ones end.
fn back(
    transit: &mut Transit<'_>,
    pages: &Range<usize>,
    slack: &Range<usize>,
    short: usize,
    means: Means,
) -> Result<usize, Refusal> {
    if short > 0 {
        match transit.gather(pages.len()) {
            Err(Refusal::Limit { .. } | Refusal::Busy) if means == Means::Exceed => {}
            other => other?,
        }
    }
    if !slack.is_empty() && transit.commit(pages.start..slack.end, false).is_ok() {
        return Ok(slack.end);
    }
    if !pages.is_empty() {
        transit.commit(pages.clone(), means > Means::Room)?;
    }
    Ok(pages.end)
}

impl Locked<'_> {
    /// Takes the vacant pages after `pages` that would complete a huge page, if `room` allows.
    fn take_slack(&mut self, pages: &Range<usize>, room: usize) -> Range<usize> {
        let vacant = &mut self.books.pages.vacant;
        let after = vacant.around(pages.end).filter(|_| !pages.is_empty());
        let ample = self.core.page.outward(0..round_growth(pages.end)).end;
        let end = after.map(|after| after.end.min(ample)).filter(|end| end - pages.start <= room);
        let slack = pages.end..end.unwrap_or(pages.end);
        vacant.remove(slack.clone());
        slack
    }

    pub fn no_addresses(&self) -> Refusal {
        if self.books.pages.transits > 0 { Refusal::Busy } else { Refusal::Addresses }
    }
}
