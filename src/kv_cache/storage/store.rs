//! What a cache's handles and sequences share: the blocks' state, and their memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::null_block::NullBlock;
use super::slab::Slab;
use crate::block::{Backing, Block, BlockOf, BlockView, Shared, Unique};
use crate::device::{Data, Device, SleepFlag, Streams};
use crate::kv_cache::index::{Tier, Window};
use crate::kv_cache::layout::Layout;
use crate::lender::{Need, Ticket};

pub struct Store {
    /// Before the index, which takes a while to drop, so that the addresses are soon free.
    pub slab: Slab,
    /// Its name with the lender.
    pub ticket: Ticket,
    pub layout: Layout,
    pub window: Window,
    pub zeroed: bool,
    /// Whether idle prefixes sleep with the pool.
    pub saves_prefixes: bool,
    pub discards: AtomicU64,
    pub null_block: NullBlock,
    /// Never locked while the device is called.
    pub blocks: Tier,
    /// The streams of all blocks together: a reused block waits for every stream that the cache has
    /// been used on.
    pub streams: Option<Streams>,
    pub lower: Option<Arc<Store>>,
}

impl Store {
    /// This cache and its lower tiers, from the top down.
    pub fn tiers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |tier| tier.lower.as_deref())
    }

    /// An ordinary request for so many blocks.
    pub(super) fn need(&self, blocks: usize) -> Need<'_> {
        Need {
            stream: self.streams.as_ref().map(|streams| &streams.own),
            asker: Some(self.ticket),
            ..self.slab.pool.need(blocks.saturating_mul(self.stride()))
        }
    }

    /// The bytes from one block to the next.
    #[inline]
    pub fn stride(&self) -> usize {
        self.slab.geometry.stride
    }

    /// Where block 0 starts.
    pub fn start(&self) -> Data {
        self.slab.data.offset_by(self.slab.start)
    }

    #[inline]
    pub(super) fn position(&self, block: u32, offset: usize) -> usize {
        self.base() + self.slab.start + block as usize * self.stride() + offset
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
}

impl Backing for Store {
    fn device(&self) -> &dyn Device {
        self.slab.lender().device()
    }

    #[inline]
    fn data(&self) -> Data {
        self.slab.data
    }

    fn streams(&self) -> Option<&Streams> {
        self.streams.as_ref()
    }

    #[inline]
    fn sleep_flag(&self) -> Option<&SleepFlag> {
        Some(&self.slab.pool.sleep)
    }
}
