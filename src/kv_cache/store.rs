//! What a cache's handles and sequences share: the blocks' state, and their memory.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::index::{Locked, Tier};
use super::layout::Layout;
use super::table::Window;
use crate::block::{Backing, Block, BlockOf, BlockView, Shared, Unique};
use crate::device::{Data, Device, Streams};
use crate::error::{Result, error};
use crate::pool::{Refusal, Slab, Tenant, Unused};
use crate::sync::{Backoff, ForkDelay, Pace};

/// How often a spill or a restore tries again while other threads are in its way.
const PATIENCE: usize = 100;

pub struct Store {
    pub layout: Layout,
    pub window: Window,
    pub zeroed: bool,
    /// Live, and all zeros, for as long as the cache is there.
    pub null_block: OnceLock<u32>,
    /// Never locked while the device is called.
    pub blocks: Tier,
    /// The streams of all blocks together: a reused block waits for every stream that the cache has
    /// been used on.
    pub streams: Option<Streams>,
    pub slab: Slab,
    pub lower: Option<Arc<Store>>,
}

impl Store {
    /// Changes the blocks' state, and keeps the pool's count of live ones in step.
    pub fn change<R>(&self, work: impl FnOnce(&mut Locked<'_>) -> R) -> R {
        let mut blocks = self.blocks.lock();
        let before = blocks.stats().live_blocks();
        let result = work(&mut blocks);
        self.slab.count_live(blocks.stats().live_blocks() as isize - before as isize);
        result
    }

    /// Gives `count` live blocks with one user each, or none. The pool's hook may drop a sequence
    /// that shared a block, which then needs no copy, so each further attempt asks `recount` for
    /// its count.
    pub fn acquire(&self, count: usize, mut recount: impl FnMut() -> usize) -> Result<Vec<u32>> {
        let mut first = Some(count);
        let attempt = || self.gather(first.take().unwrap_or_else(&mut recount));
        let taken = self.slab.persist(self, count, attempt)?;
        self.prepare(&taken).inspect_err(|_| self.change(|it| it.release(&taken, false)))?;
        Ok(taken)
    }

    /// Gives up to `count` live blocks for contents that are only cached. The pool's hook is not
    /// asked for them, and they are not zeroed.
    pub fn acquire_some(&self, count: usize) -> Vec<u32> {
        let (mut taken, mut step) = (Vec::new(), count);
        let (mut backoff, mut pauses) = (Backoff::default(), 0..PATIENCE);
        while step > 0 {
            match self.gather(step) {
                Ok(more) => taken.extend(more),
                Err(Refusal::Busy) if pauses.next().is_some() => backoff.pause(),
                Err(_) => step /= 2,
            }
            step = step.min(count - taken.len());
        }
        taken
    }

    /// One attempt to get `count` blocks. They stay spare until all are there, so a request that
    /// fails keeps none from others.
    fn gather(&self, count: usize) -> Result<Vec<u32>, Refusal> {
        let issue = || self.change(|blocks| blocks.issue(count)).ok_or(Refusal::Busy);
        if self.blocks.lock().stats().spare_blocks() >= count {
            return issue();
        }
        self.slab.check_limit(count)?;
        let (_fork, awaited) = (ForkDelay::new(), count.min(self.slab.capacity));
        self.blocks.lock().awaited += awaited;
        let _served = scopeguard::guard((), |()| self.blocks.lock().awaited -= awaited);
        self.back_for(count)?;
        self.spill_for(count);
        issue()
    }

    /// Backs new blocks until `count` are spare or idle, which must succeed. Then backs more in
    /// place of the idle ones where it can, so that those need not be evicted.
    fn back_for(&self, count: usize) -> Result<(), Refusal> {
        let stats = || self.blocks.lock().stats();
        let back =
            |more, trade| self.slab.back(more, trade, |run| self.blocks.lock().add_spare(run));
        let unused = stats().unused_blocks();
        if count > unused {
            back(count - unused, true).map_err(|refusal| match refusal {
                Refusal::Device(_) => refusal,
                _ if stats().unused_blocks() > unused => Refusal::Busy,
                _ => refusal,
            })?;
        }
        let missing = || count.saturating_sub(stats().spare_blocks());
        if missing() > 0 && self.blocks.lock().may_trade() && back(missing(), true).is_err() {
            self.blocks.lock().put_off_trading();
        }
        match missing() {
            0 => Ok(()),
            missing => back(missing, false),
        }
    }

    /// Orders new blocks after their earlier use, and clears them if that was asked for.
    fn prepare(&self, taken: &[u32]) -> Result<()> {
        self.join()?;
        if self.zeroed {
            self.refuse_capture()?;
            for &block in taken {
                // SAFETY: the block is backed, and nobody has it yet.
                unsafe { self.part_mut(block, 0..self.layout.block_bytes()) }.zero()?;
            }
        }
        Ok(())
    }

    /// Called first of all, so that it gets the lowest number.
    pub fn make_null_block(&self) -> Result<()> {
        self.refuse_capture()?;
        let block = self.acquire(1, || 1)?[0];
        self.null_block.get_or_init(|| block);
        // SAFETY: the block is backed, and nobody else gets it.
        unsafe { self.part_mut(block, 0..self.layout.block_bytes()) }.zero()
    }

    fn join(&self) -> Result<()> {
        self.streams.iter().try_for_each(|streams| streams.join().map(drop))
    }

    /// A fill or copy would go into the graph, and not run now.
    pub fn refuse_capture(&self) -> Result<()> {
        if self.streams.as_ref().is_some_and(|streams| streams.own.raw().is_capturing()) {
            let id = self.device().id();
            return Err(error!(
                Capturing,
                "{id}: cannot fill or copy a KV block during graph capture"
            ));
        }
        Ok(())
    }

    /// The bytes from one block to the next.
    #[inline]
    pub fn stride(&self) -> usize {
        self.slab.stride
    }

    /// Where block 0 starts.
    pub fn start(&self) -> Data {
        self.slab.data().offset_by(self.slab.start)
    }

    /// Every block has a lower number than this.
    pub fn block_count(&self) -> usize {
        match self.device().page_size() {
            Some(_) => self.slab.capacity,
            None => self.device().capacity() / self.stride(),
        }
    }

    /// The blocks that sequences could take now.
    pub fn available(&self) -> usize {
        let stats = self.blocks.lock().stats();
        stats.unused_blocks() + self.slab.room(self)
    }

    #[inline]
    fn position(&self, block: u32, offset: usize) -> usize {
        self.base() + self.slab.start + block as usize * self.slab.stride + offset
    }

    /// # Safety
    /// While the result lives, `block` is backed and nobody writes it. The same goes for any later
    /// block that `bytes` reaches into.
    #[inline]
    pub unsafe fn part(&self, block: u32, bytes: Range<usize>) -> BlockView<'_> {
        // SAFETY: the caller's promise.
        unsafe { BlockOf::new(self.position(block, bytes.start), bytes.len(), Shared(self)) }
    }

    /// # Safety
    /// While the result lives, `block` is backed and the caller's alone. The same goes for any later
    /// block that `bytes` reaches into.
    #[inline]
    pub unsafe fn part_mut(&self, block: u32, bytes: Range<usize>) -> Block<'_> {
        // SAFETY: the caller's promise.
        unsafe { BlockOf::new(self.position(block, bytes.start), bytes.len(), Unique(self)) }
    }

    /// Unbacks the blocks that `take` gives.
    fn unback(&self, take: impl FnOnce(&mut Locked<'_>) -> Vec<u32>) -> Result<Option<usize>> {
        let mut joined = Ok(());
        let keep = |kept: Vec<_>| self.blocks.lock().add_spare(kept.into_iter());
        let take = || {
            let taken = take(&mut self.blocks.lock());
            joined = if taken.is_empty() { Ok(()) } else { self.join() };
            if joined.is_ok() { taken } else { (keep(taken), Vec::new()).1 }
        };
        // SAFETY: the blocks were spare, and the own stream is behind all work on them.
        let freed = unsafe { self.slab.unback(take, keep) };
        joined.and(freed)
    }
}

impl Tenant for Store {
    /// Blocks may share pages, so this looks at twice as many each time, until it has seen enough.
    fn idle_bytes(&self, enough: usize) -> usize {
        let mut count = (enough / self.slab.stride).saturating_add(2);
        loop {
            let unused: Vec<_> = self.blocks.lock().unused().take(count).collect();
            let all = unused.len() < count;
            let bytes = self.slab.bytes_under(unused);
            if all || bytes >= enough {
                return bytes;
            }
            count *= 2;
        }
    }

    fn give_up(&self, kind: Unused, bytes: usize) -> Result<bool> {
        let mut blocks = self.blocks.lock();
        let mut due = if kind == Unused::Rested { blocks.tick() } else { usize::MAX };
        if due.min(bytes / self.slab.stride) > self.slab.turn() {
            blocks.sort_spare();
        }
        drop(blocks);
        let (mut left, mut any, mut pace) = (bytes, false, Pace::new());
        while left > 0 && due > 0 {
            let count = left.div_ceil(self.slab.stride).min(due).min(self.slab.turn());
            if let Unused::Cached | Unused::Any = kind {
                let awaited = self.blocks.lock().awaited;
                self.spill_for(count + if kind == Unused::Any { 0 } else { awaited });
            }
            let take = |blocks: &mut Locked<'_>| blocks.surrender(count, kind);
            let Some(freed) = self.unback(take)? else { break };
            (left, due, any) = (left.saturating_sub(freed), due - count, true);
            pace.between_turns();
        }
        Ok(any)
    }

    fn releases(&self) -> u64 {
        self.blocks.lock().releases
    }
}

impl Backing for Store {
    fn device(&self) -> &dyn Device {
        self.slab.device()
    }

    #[inline]
    fn data(&self) -> Data {
        self.slab.data()
    }

    fn streams(&self) -> Option<&Streams> {
        self.streams.as_ref()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.null_block.get().inspect(|&&null| self.change(|it| it.release(&[null], false)));
        if let Err(error) = self.join().or_else(|_| self.device().synchronize()) {
            tracing::warn!(%error, "cannot wait for a dropped KV cache's streams: it keeps its memory");
            self.slab.abandon();
        }
    }
}
