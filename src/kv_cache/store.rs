//! What a cache's handles and sequences share: the blocks' state, and their memory.

use std::ops::Range;

use super::blocks::Blocks;
use crate::block::{Backing, Block, BlockOf, BlockView, Shared, Unique};
use crate::device::{Data, Device, Streams};
use crate::error::{Result, error};
use crate::pool::{Refusal, Slab, Tenant, Unused};
use crate::sync::Lock;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub planes: usize,
    pub token_bytes: usize,
    pub block_tokens: usize,
}

impl Layout {
    /// The bytes of one plane of a block.
    #[inline]
    pub fn plane_bytes(&self) -> usize {
        self.block_tokens * self.token_bytes
    }

    pub fn block_bytes(&self) -> usize {
        self.planes * self.plane_bytes()
    }
}

pub struct Store {
    pub layout: Layout,
    pub zeroed: bool,
    /// Never locked while the device is called.
    pub blocks: Lock<Blocks>,
    /// One set for all blocks: a reused block waits for every stream that the cache has been used on.
    pub streams: Option<Streams>,
    pub slab: Slab,
}

impl Store {
    /// Changes the blocks' state, and keeps the pool's count of live ones in step.
    pub fn change<R>(&self, work: impl FnOnce(&mut Blocks) -> R) -> R {
        let mut blocks = self.blocks.lock();
        let before = blocks.stats().live_blocks();
        let result = work(&mut blocks);
        self.slab.count_live(blocks.stats().live_blocks() as isize - before as isize);
        result
    }

    /// `count` live blocks with one user each, or none.
    pub fn acquire(&self, count: usize) -> Result<Vec<u32>> {
        self.slab.persist(self, count, || {
            let mut taken = Vec::new();
            let gathered = self.gather(count, &mut taken);
            match gathered.and_then(|()| Ok(self.prepare(&taken)?)) {
                Ok(()) => {
                    self.change(|blocks| blocks.issue(&taken));
                    Ok(taken)
                }
                Err(refusal) => {
                    self.blocks.lock().add_spare(taken);
                    Err(refusal)
                }
            }
        })
    }

    /// Takes spare blocks; then backs new ones while the limit has room; then evicts. The pool's
    /// free pages, which the next step will want again, are traded only for what is left.
    fn gather(&self, count: usize, taken: &mut Vec<u32>) -> Result<(), Refusal> {
        let mut blocks = self.blocks.lock();
        blocks.take_spare(count, taken);
        let idle = blocks.stats().idle_blocks();
        drop(blocks);
        // What may fail comes first, so that a refusal has evicted nothing.
        if let beyond @ 1.. = (count - taken.len()).saturating_sub(idle) {
            self.slab.back(beyond, true, taken)?;
        }
        if taken.len() < count {
            self.slab.back(count - taken.len(), false, taken)?;
            let (mut blocks, missing) = (self.blocks.lock(), count - taken.len());
            blocks.evict_for(missing);
            blocks.take_spare(missing, taken);
        }
        // Another thread may have taken the idle blocks.
        if taken.len() < count { Err(Refusal::Busy) } else { Ok(()) }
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

    #[inline]
    fn position(&self, block: u32, offset: usize) -> usize {
        self.base() + self.slab.start + block as usize * self.slab.stride + offset
    }

    /// # Safety
    /// `bytes` lies within a block. While the result lives, `block` is live and nobody writes it.
    #[inline]
    pub unsafe fn part(&self, block: u32, bytes: Range<usize>) -> BlockView<'_> {
        // SAFETY: the caller's promise; a live block is backed.
        unsafe { BlockOf::new(self.position(block, bytes.start), bytes.len(), Shared(self)) }
    }

    /// # Safety
    /// `bytes` lies within a block. While the result lives, `block` is backed and the caller's alone.
    #[inline]
    pub unsafe fn part_mut(&self, block: u32, bytes: Range<usize>) -> Block<'_> {
        // SAFETY: the caller's promise.
        unsafe { BlockOf::new(self.position(block, bytes.start), bytes.len(), Unique(self)) }
    }

    /// Unbacks the blocks that `take` gives.
    fn unback(&self, take: impl FnOnce(&mut Blocks) -> Vec<u32>) -> Result<Option<usize>> {
        let mut joined = Ok(());
        let keep = |kept| self.blocks.lock().add_spare(kept);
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
    fn idle_bytes(&self, enough: usize) -> usize {
        let blocks = self.blocks.lock();
        let stats = blocks.stats();
        let least = (stats.idle_blocks() + stats.spare_blocks()) * self.slab.least_bytes();
        if least >= enough {
            return least;
        }
        let unused = blocks.unused();
        drop(blocks);
        self.slab.bytes_under(unused)
    }

    fn give_up(&self, kind: Unused, bytes: usize) -> Result<bool> {
        if kind == Unused::Rested {
            return self.unback(Blocks::take_rested).map(|freed| freed.is_some());
        }
        let (mut left, mut any) = (bytes, false);
        while left > 0 {
            let count = left.div_ceil(self.slab.stride);
            let take = |blocks: &mut Blocks| {
                let mut taken = Vec::new();
                blocks.evict_for(if kind == Unused::Cached { count } else { 0 });
                blocks.take_spare(count, &mut taken);
                taken
            };
            let Some(freed) = self.unback(take)? else { break };
            (left, any) = (left.saturating_sub(freed), true);
        }
        Ok(any)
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
        if let Err(error) = self.join().or_else(|_| self.device().synchronize()) {
            tracing::warn!(%error, "cannot wait for a dropped KV cache's streams: it keeps its memory");
            self.slab.abandon();
        }
    }
}
