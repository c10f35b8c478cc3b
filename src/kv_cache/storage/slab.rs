//! Where a cache's blocks lie among a pool's addresses.
//!
//! On a device with pages the cache has addresses set aside, and borrows the pages within them. On any
//! other device a block is a vacant range that starts at a multiple of the stride, so the cache takes
//! no share of the device until it needs one.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::Data;
use crate::error::{Error, Result, Size, error};
use crate::kv_cache::index::{Geometry, Slots};
use crate::lender::{Lender, State, Urge, User};
use crate::pool::{Changes, EntryId, PoolState};
use crate::range_set::RangeSet;

/// Kernels read a block's number as an `i32`.
const MAX_BLOCKS: usize = i32::MAX as usize;

pub struct Slab {
    pub geometry: Geometry,
    /// The offset of block 0.
    pub start: usize,
    /// The most blocks that may have memory.
    pub max_blocks: usize,
    pub data: Data,
    pub pool: Arc<PoolState>,
    /// The addresses that are set aside, if the device has enough of them.
    addresses: Option<Range<usize>>,
    /// Whether it is counted in the lender's `address_shares`.
    has_share: bool,
    /// Its name in the pools' reports.
    entry: EntryId,
    label: Arc<str>,
}

impl Slab {
    pub fn new(pool: &Arc<PoolState>, stride: usize, max_blocks: Option<usize>) -> Result<Self> {
        let lender = &pool.lender;
        let (addresses, blocks) = if lender.paging.has_spare_addresses() {
            let (addresses, blocks) = set_aside(pool, stride, max_blocks)?;
            (Some(addresses), blocks)
        } else {
            (None, lender.device().capacity() / stride)
        };
        if blocks > MAX_BLOCKS {
            return Err(error!(Overflow, "KV blocks of {} are too many to number", Size(stride)));
        }
        let has_share = addresses.is_some() && max_blocks.is_none();
        lender.address_shares.fetch_add(has_share.into(), Relaxed);
        Ok(Self {
            geometry: Geometry { stride, page: lender.page(), blocks },
            start: addresses.as_ref().map_or(0, |addresses| addresses.start),
            max_blocks: max_blocks.unwrap_or(blocks).min(blocks),
            data: lender.device().data(),
            pool: pool.clone(),
            addresses,
            has_share,
            entry: EntryId::new(),
            label: "kv cache".into(),
        })
    }

    #[inline]
    pub fn lender(&self) -> &Lender {
        &self.pool.lender
    }

    /// Counts so many more live blocks in the figures of `pool`, or fewer if `blocks` is negative.
    pub fn count_live(&self, pool: &PoolState, blocks: isize) {
        if blocks == 0 {
            return;
        }
        let live_bytes = blocks * self.geometry.stride as isize;
        let (allocations, frees) = (blocks.max(0) as u64, (-blocks).max(0) as u64);
        pool.count(Changes { live_bytes, allocations, frees, high_water: 0 });
        pool.each_log(|log| log.recount(self.entry, &self.label, blocks, live_bytes));
    }

    /// Whether neither a limit, nor `max_blocks`, nor a fixed size of the device bounds the cache.
    pub fn is_unlimited(&self) -> bool {
        self.has_share && self.pool.tightest_limit() == usize::MAX && !self.pool.sleep.is_set()
    }

    /// The device's offsets of the cache's `pages`.
    pub fn offsets(&self, pages: &RangeSet) -> Vec<Range<usize>> {
        pages.iter().map(|pages| self.start + pages.start..self.start + pages.end).collect()
    }

    /// The bytes that can be borrowed with nothing evicted, and no free page of another's released.
    pub fn room_at_hand(&self, state: &State) -> usize {
        let room = state.budget.room_to_lend(self.pool.id);
        match &self.addresses {
            Some(addresses) => room.min(state.room_without_trade(addresses.clone())),
            None => room,
        }
    }

    /// At most `count` bare blocks that could be backed now, for at most `bytes` of new pages.
    pub fn choose_bare(
        &self,
        slots: &Slots,
        state: &State,
        count: usize,
        bytes: usize,
    ) -> Vec<u32> {
        let count = count.min(self.max_blocks - slots.backed());
        if count == 0 {
            return Vec::new();
        } else if self.addresses.is_some() {
            return slots.lowest_bare(count, bytes);
        }
        let blocks = self.vacant_blocks(state.vacant()).flatten();
        blocks.take(count.min(bytes / self.geometry.stride)).map(|block| block as u32).collect()
    }

    /// Where addresses are the memory: the blocks in each vacant range, the shortest range first.
    fn vacant_blocks(&self, vacant: &RangeSet) -> impl Iterator<Item = Range<usize>> {
        let (stride, ceiling) = (self.geometry.stride, self.lender().ceiling());
        let blocks =
            move |run: Range<usize>| run.start.div_ceil(stride)..run.end.min(ceiling) / stride;
        vacant.at_least(stride).map(blocks)
    }

    /// How many bare blocks have addresses to be backed at.
    pub fn addressable(&self, vacant: &RangeSet) -> usize {
        match self.addresses {
            Some(_) => usize::MAX,
            None => self.vacant_blocks(vacant).map(|blocks| blocks.len()).sum(),
        }
    }

    /// Has heaps give back their empty pages, if the cache could use their addresses.
    pub fn collect_addresses(&self) {
        if self.addresses.is_none() {
            // If the driver fails, the cache only evicts sooner.
            let _ = self.lender().collect_empty_pages(Urge::Look);
        }
    }

    /// Borrowed `pages` have their memory now.
    pub fn note_ready(&self, pages: &RangeSet) {
        for pages in self.offsets(pages) {
            self.lender().poison(pages.clone(), 0, pages.len());
        }
        if self.addresses.is_none()
            && let Some(last) = pages.iter().next_back()
        {
            self.pool.count(Changes {
                live_bytes: 0,
                allocations: 0,
                frees: 0,
                high_water: last.end,
            });
        }
    }

    /// Gives the lender `pages`, which work that `users` have queued may still use.
    pub fn give_back(&self, state: &mut State, pages: &RangeSet, users: &[User]) {
        match self.addresses {
            Some(_) => state.take_back_pages(self.pool.id, &self.offsets(pages), users),
            None => state.take_back(self.pool.id, &self.offsets(pages), users),
        }
    }

    /// The refusal of a request that would pass `max_blocks`.
    pub fn too_many_blocks(&self) -> Error {
        let (id, most) = (self.lender().device().id(), self.max_blocks);
        error!(
            OutOfMemory,
            "{id}: the KV cache would have more than its {most} blocks; build it with a larger `max_blocks`"
        )
    }

    /// The addresses that the cache has with its pages, and not set aside.
    #[cfg(any(test, feature = "invariants"))]
    pub fn owned_addresses(&self, slots: &Slots) -> usize {
        if self.addresses.is_some() { 0 } else { slots.lent().total() }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if let Some(addresses) = self.addresses.take() {
            self.lender().with(|state| state.vacate(self.pool.id, addresses, 0));
        }
        self.lender().address_shares.fetch_sub(self.has_share.into(), Relaxed);
    }
}

/// Gives a cache's addresses, and the number of blocks that they are for. Without `max_blocks`, that
/// is as many as the limit could back, while enough addresses stay for heaps.
fn set_aside(
    pool: &PoolState,
    stride: usize,
    max_blocks: Option<usize>,
) -> Result<(Range<usize>, usize)> {
    let (lender, limit) = (&pool.lender, pool.tightest_limit());
    let (ceiling, earlier) = (lender.ceiling(), lender.address_shares.load(Relaxed));
    // The limit may be raised later.
    let ample = match (pool.is_root(), earlier) {
        (true, 0) => limit.saturating_mul(2).max(ceiling / 8),
        (true, _) => limit.max(ceiling / 8),
        (false, _) => limit.saturating_mul(2),
    };
    let for_heaps =
        if limit < ceiling { limit.saturating_add(limit / 2).min(ceiling / 4) } else { 0 };
    let wish = max_blocks.map_or(ample.min(ceiling / 2), |blocks| blocks.saturating_mul(stride));
    let mut blocks = 0;
    let addresses = lender.set_aside_at_end(wish, |vacant| {
        // Two halves leave a quarter. From then on the nth cache gets about an nth of what heaps can
        // do without, so that thousands of caches neither use that up nor go beyond it.
        let share = match earlier {
            0 | 1 => vacant / 2,
            _ => vacant.saturating_sub(for_heaps).max(vacant / 8) / earlier,
        };
        blocks = max_blocks.unwrap_or(share.min(ample).div_ceil(stride).max(1)).min(MAX_BLOCKS);
        let len = blocks.checked_mul(stride).and_then(|len| lender.page().round_up(len));
        len.filter(|&len| len <= vacant).ok_or_else(|| {
            error!(
                OutOfMemory,
                "{}: addresses ran out: {blocks} KV blocks of {} do not fit the {} that are vacant; build the device with a larger capacity",
                lender.device().id(),
                Size(stride),
                Size(vacant)
            )
            .temporary(len.is_some_and(|len| len <= ceiling))
        })
    })?;
    Ok((addresses, blocks))
}
