//! What the pool's lock guards, and how a request gets a place.

use std::collections::BTreeMap;
use std::ops::Range;

use super::block::Freed;
use super::index::{COMMON, Index, NodeId, Spot};
use super::lanes::Lanes;
use super::ledger::Ledger;
use super::memory::Pages;
use super::stats::Counts;
use crate::align::Alignment;
use crate::device::{Data, Device, Stream, poison};
use crate::error::{Error, ErrorKind, Result, Size, error};

pub(super) struct State {
    pub index: Index,
    pub pages: Pages,
    pub counts: Counts,
    pub lanes: Lanes,
    /// By the offset of each growable block, the part of its claim that it does not use.
    pub tails: BTreeMap<usize, Range<usize>>,
    pub captured: Vec<Freed>,
    pub ledger: Ledger,
    /// Under AddressSanitizer, no byte from this offset on is poisoned.
    pub poisoned_to: usize,
}

/// What a request needs.
pub(super) struct Need<'a> {
    /// The bytes to back with memory.
    pub len: usize,
    /// The bytes that the block may come to use: more than `len` if it is growable.
    pub reach: usize,
    /// The offsets to take: `reach`, rounded up.
    pub size: usize,
    pub alignment: Alignment,
    pub stream: Option<&'a Stream>,
}

impl State {
    /// The fast path: common memory that is held already, at the device's alignment.
    #[inline]
    pub fn take_held(&mut self, len: usize, size: usize) -> Option<(NodeId, usize)> {
        let (node, offset) =
            self.index.take_common(size, |offset| self.pages.covers(offset..offset + len))?;
        self.counts.allocated(len, offset + len);
        Some((node, offset))
    }

    /// Any request.
    pub fn take(&mut self, device: &dyn Device, need: &Need<'_>) -> Result<(NodeId, usize)> {
        let spot = self.prepare(device, need)?;
        self.counts.allocated(need.len, spot.offset + need.reach);
        Ok((self.index.take(spot, need.size), spot.offset))
    }

    /// Finds a spot and backs it, by the cheapest means that works.
    fn prepare(&mut self, device: &dyn Device, need: &Need<'_>) -> Result<Spot> {
        let bytes = |spot: Spot| spot.offset..spot.offset + need.len;
        if !self.index.stock() {
            return Err(error!(
                OutOfMemory,
                "{}: the pool has four billion blocks, and can have no more",
                device.id()
            ));
        }
        if let Some(spot) = self.find(need)
            && self.pages.covers(bytes(spot))
        {
            return Ok(spot);
        }
        if need.len > self.pages.limit.saturating_sub(self.counts.live_bytes) {
            return Err(self.over_limit(device, need.len));
        }
        if need.stream.is_some_and(|stream| stream.raw().is_capturing()) {
            return Err(error!(
                Capturing,
                "{}: the pool cannot grow by {} during graph capture; allocate and free that much first",
                device.id(),
                Size(need.len)
            ));
        }

        // Take back what other streams have finished with, and grow if there is room.
        self.lanes.reclaim(&mut self.index, false)?;
        if let Some(spot) = self.find(need)
            && let pages = self.pages.under(bytes(spot))
            && self.pages.excess(&pages) == 0
        {
            let committed = if self.pages.covers(bytes(spot)) {
                Ok(())
            } else if spot.is_at_top() && need.len == need.reach {
                self.pages.commit_amply(device, pages)
            } else {
                self.pages.commit(device, pages)
            };
            match committed {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                other => return other.map(|()| spot),
            }
        }

        // Wait for the streams, and trade free pages for the new ones. Any spot keeps the limit's
        // promise: one that starts inside a page shares that page with a live block.
        self.lanes.reclaim(&mut self.index, true)?;
        let search = || self.index.search(COMMON, need.size, need.alignment);
        let spot = self.find(need).or_else(search);
        let spot = spot.filter(|&spot| self.reaches(spot, need));
        let spot = spot.ok_or_else(|| self.no_range(device, need))?;
        if !self.back(device, bytes(spot))? {
            return Err(self.over_limit(device, need.len));
        }
        Ok(spot)
    }

    /// A close fit that the request's stream may use, in constant time.
    fn find(&self, need: &Need<'_>) -> Option<Spot> {
        let (index, own) = (&self.index, self.lanes.lists(need.stream));
        let alignment = need.alignment;
        let lists = own.iter().chain([&COMMON]);
        let spots = lists.filter_map(|&list| index.find(list, need.size, alignment));
        let across = own.iter().filter_map(|&list| index.find_into_top(list, need.size, alignment));
        let top = std::iter::once_with(|| index.find_at_top(need.size, alignment)).flatten();
        spots.chain(across).chain(top).find(|&spot| self.reaches(spot, need))
    }

    /// The index rounds the ceiling up, so that a device is usable to its last byte.
    fn reaches(&self, spot: Spot, need: &Need<'_>) -> bool {
        spot.offset + need.reach <= self.pages.ceiling
    }

    /// Backs `range`, returning idle pages if the limit or the device has no room otherwise.
    /// False, with nothing changed, if the limit has no room even so.
    pub fn back(&mut self, device: &dyn Device, range: Range<usize>) -> Result<bool> {
        if self.pages.covers(range.clone()) {
            return Ok(true);
        }
        let pages = self.pages.under(range);
        let excess = self.pages.excess(&pages);
        if excess > 0 && !self.release_idle(device, &pages, excess, excess)? {
            return Ok(false);
        }
        match self.pages.commit(device, pages.clone()) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.release_idle(device, &pages, 0, usize::MAX)?;
                self.pages.commit(device, pages)?;
            }
            other => other?,
        }
        Ok(true)
    }

    /// Returns pages that no block touches until at most `keep` bytes are held, or none is left.
    pub fn trim(&mut self, device: &dyn Device, keep: usize) -> Result<()> {
        self.lanes.reclaim(&mut self.index, true)?;
        let keep = self.pages.under(0..keep.min(self.pages.bytes())).end;
        self.release_idle(device, &(0..0), 0, self.pages.bytes().saturating_sub(keep)).map(drop)
    }

    /// Returns up to `most` bytes of pages that no block touches, outside `except`. Returns none,
    /// and gives false, unless there are at least `least`.
    fn release_idle(
        &mut self,
        device: &dyn Device,
        except: &Range<usize>,
        least: usize,
        most: usize,
    ) -> Result<bool> {
        let Some(page) = self.pages.page.map(Alignment::get) else { return Ok(least == 0) };
        let free = self.index.ranges(COMMON, page).map(|node| self.index.range(node));
        // Those least likely to be used soon come first.
        let idle = [self.index.top()].into_iter().chain(free);
        let chosen = self.pages.choose(idle.chain(self.tails.values().cloned()), except, most);
        if chosen.iter().map(Range::len).sum::<usize>() < least {
            return Ok(false);
        }
        // SAFETY: the pages lie wholly in free ranges or in the unused parts of claims.
        unsafe { self.pages.release(device, chosen) }.map(|()| true)
    }

    /// Tells AddressSanitizer that the block in a taken range has changed its length.
    #[inline]
    pub fn poison(&mut self, data: Data, node: NodeId, from: usize, to: usize) {
        /// Poison costs an eighth of the bytes that it covers, and a claim can be vast.
        const GUARD: usize = 64 << 10;
        if poison::ENABLED {
            let Range { start, end } = self.index.range(node);
            let end = end.min(self.pages.ceiling).min(start + from.max(to) + GUARD);
            self.poisoned_to = self.poisoned_to.max(end);
            poison::forbid(data, start + to..end);
            poison::allow(data, start + from.min(to)..start + to);
        }
    }

    pub fn over_limit(&self, device: &dyn Device, len: usize) -> Error {
        let mut why = format!("the limit is {}", Size(self.pages.limit));
        if let (Some(page), true) =
            (self.pages.page, len <= self.pages.limit - self.counts.live_bytes)
        {
            why += &format!(
                ", against which each page of {} that a block touches counts whole",
                Size(page.get())
            );
        }
        self.out_of_memory(device, len, &why)
    }

    fn no_range(&self, device: &dyn Device, need: &Need<'_>) -> Error {
        let limited = self.pages.ceiling < device.capacity();
        let (bound, ceiling) =
            (if limited { "limit" } else { "capacity" }, Size(self.pages.ceiling));
        let mut why = format!(
            "no free range at alignment {} is that long within the {bound} of {ceiling}",
            need.alignment
        );
        if let claimed @ 1.. = self.tails.values().map(Range::len).sum() {
            why += &format!(", of which growable blocks have set aside {}", Size(claimed));
        }
        why += if limited { "" } else { "; build the device with a larger capacity" };
        self.out_of_memory(device, need.reach, &why)
    }

    fn out_of_memory(&self, device: &dyn Device, len: usize, why: &str) -> Error {
        let (live, blocks) = (Size(self.counts.live_bytes), self.counts.live_blocks());
        let noun = if blocks == 1 { "block" } else { "blocks" };
        error!(
            OutOfMemory,
            "{}: cannot allocate {}: {live} is live in {blocks} {noun}, and {why}",
            device.id(),
            Size(len)
        )
    }
}
