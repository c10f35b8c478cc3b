//! What a cache's handles and sequences share: the blocks' state, and their memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::index::{Locked, Tier};
use super::layout::Layout;
use super::slab::Slab;
use super::table::Window;
use crate::block::{Backing, Block, BlockOf, BlockView, Shared, Unique};
use crate::device::{Data, Device, Streams};
use crate::error::{Result, error};
use crate::pool::{Borrower, Refusal, Turn, Urge, User};
use crate::sync::Backoff;

/// How often a spill or a restore tries again while other threads are in its way.
const PATIENCE: usize = 100;

/// Ticks at every change of any cache.
static CLOCK: AtomicU64 = AtomicU64::new(1);

/// What blocks are wanted for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Sequence,
    Restore,
    /// Others may be waiting for a spill, so it waits for the pool's turn only until then.
    Spill(Instant),
}

pub struct Store {
    /// First, so that a request that waits for a dropped cache's pages has them soon.
    pub slab: Slab,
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
    pub lower: Option<Arc<Store>>,
}

impl Store {
    /// Changes the blocks' state, and keeps the pool's count of live ones in step.
    pub fn change<R>(&self, work: impl FnOnce(&mut Locked<'_>) -> R) -> R {
        let mut blocks = self.blocks.lock();
        blocks.idle.clock = CLOCK.fetch_add(1, Relaxed);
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
        let attempt = || self.gather(first.take().unwrap_or_else(&mut recount), Purpose::Sequence);
        let taken = self.slab.account.persist(count.saturating_mul(self.stride()), attempt)?;
        self.prepare(&taken).inspect_err(|_| self.change(|it| it.release(&taken, false)))?;
        Ok(taken)
    }

    /// Gives up to `count` live blocks for contents that are only cached. The pool's hook is not
    /// asked for them, and they are not zeroed.
    pub fn acquire_some(&self, count: usize, purpose: Purpose) -> Vec<u32> {
        let (mut taken, mut step) = (Vec::new(), count);
        while step > 0 {
            match self.gather(step, purpose) {
                Ok(more) => taken.extend(more),
                Err(_) => step /= 2,
            }
            step = step.min(count - taken.len());
        }
        taken
    }

    /// One attempt to get `count` blocks. They stay spare until all are there, so a request that
    /// fails keeps none from others.
    fn gather(&self, count: usize, purpose: Purpose) -> Result<Vec<u32>, Refusal> {
        let (mut backoff, mut pauses) = (Backoff::default(), 0..PATIENCE);
        let issue = || self.change(|blocks| blocks.issue(count));
        loop {
            if self.blocks.lock().stats().spare_blocks() < count {
                self.slab.account.check_limit(count.saturating_mul(self.stride()))?;
                // While the turn lasts, no other request can ask the new blocks' pages back.
                if let Some(taken) = self.back_for(count, purpose)?.and_then(|_turn| issue()) {
                    return Ok(taken);
                }
                self.spill_for(count);
            }
            // Another thread may have been quicker, or be copying the blocks that are left.
            match issue() {
                Some(taken) => return Ok(taken),
                None if purpose != Purpose::Sequence && pauses.next().is_none() => {
                    return Err(Refusal::Addresses);
                }
                None => backoff.pause(),
            }
        }
    }

    /// Backs new blocks until `count` are spare or idle, which must succeed. Then backs more in
    /// place of the idle ones where it can, so that those need not be evicted. Gives the pool's turn,
    /// if it took that.
    fn back_for(&self, count: usize, purpose: Purpose) -> Result<Option<Turn<'_>>, Refusal> {
        let stats = || self.blocks.lock().stats();
        let may_trade = self.blocks.lock().may_trade();
        if count <= stats().unused_blocks() && !may_trade && !self.slab.has_room() {
            return Ok(None);
        }
        let deadline = if let Purpose::Spill(deadline) = purpose { Some(deadline) } else { None };
        let turn = match self.slab.account.lender.turn_until(deadline) {
            Err(_) if count <= stats().unused_blocks() => return Ok(None),
            turn => turn?,
        };
        let backed = |run| self.blocks.lock().add_spare(run);
        let lacking = || count.saturating_sub(stats().unused_blocks());
        while let more @ 1.. = lacking() {
            match self.slab.back((&turn, self), more, backed) {
                Err(refusal) if lacking() >= more => return Err(refusal),
                _ => {}
            }
        }
        let missing = || count.saturating_sub(stats().spare_blocks());
        if missing() > 0 {
            let older_than = self.oldest().filter(|_| may_trade);
            self.slab.back_some((&turn, self), missing(), older_than, backed);
        }
        if missing() > 0 && may_trade {
            self.blocks.lock().put_off_trading();
        }
        Ok(Some(turn))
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
        self.slab.data.offset_by(self.slab.start)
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

    /// Gives the pool the memory of blocks that were spare, and says how many bytes that was.
    pub fn unback(&self, spare: Vec<u32>) -> Result<usize> {
        if let Err(error) = if spare.is_empty() { Ok(()) } else { self.join() } {
            self.blocks.lock().add_spare(spare.into_iter());
            return Err(error);
        }
        Ok(self.slab.unback(spare))
    }
}

impl Borrower for Store {
    fn give_back(&self, urge: Urge) -> Result<()> {
        // Pages in addresses that are set aside are of use to others only once they are released.
        if urge == Urge::Share && self.slab.account.lender.paged {
            return Ok(());
        }
        let spare = self.blocks.lock().take_spare(usize::MAX);
        self.unback(spare).map(drop)
    }

    fn oldest(&self) -> Option<u64> {
        self.blocks.lock().idle.oldest()
    }

    fn evict(&self, bytes: usize) -> Result<bool> {
        self.free_pages(bytes.min(self.spare_bytes()))
    }

    fn spare_bytes(&self) -> usize {
        self.slab.lent_bytes().saturating_sub(self.blocks.lock().footprint.bytes)
    }

    fn releases(&self) -> u64 {
        self.blocks.lock().releases
    }

    fn check(&self) -> usize {
        if self.slab.account.lender.paged { 0 } else { self.slab.lent_bytes() }
    }
}

impl Backing for Store {
    fn device(&self) -> &dyn Device {
        self.slab.device()
    }

    #[inline]
    fn data(&self) -> Data {
        self.slab.data
    }

    fn streams(&self) -> Option<&Streams> {
        self.streams.as_ref()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.null_block.get().inspect(|&&null| self.change(|it| it.release(&[null], false)));
        if self.streams.is_some() && (self.slab.account.for_graphs || self.join().is_err()) {
            self.slab.user = Some(User::AnyStream);
        }
    }
}
