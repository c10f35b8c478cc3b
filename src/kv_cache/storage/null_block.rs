//! The block of zeros that padding leads to. It is made when a plane or a table is first asked for.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use super::claim::Payer;
use super::store::Store;
use crate::error::Result;
use crate::kv_cache::index::{Footprint, Locked};
use crate::lender::{Arrival, Terms};
use crate::pool::Refused;
use crate::sync::Queue;

const NONE: u32 = u32::MAX;

/// What stays live for as long as the cache is there.
pub struct NullBlock {
    number: AtomicU32,
    /// Whether block 0 does too. The planes' bases lie in it, and Triton refuses a pointer that has
    /// no memory. That is only needed if block 0 had contents when the null block was made.
    keeps_first: AtomicBool,
    /// Of the pages that they keep, as the pools have been told.
    bytes: AtomicUsize,
    /// There may be room for only one block, so threads take turns to make it.
    makers: Queue,
}

impl Default for NullBlock {
    fn default() -> Self {
        Self {
            number: NONE.into(),
            keeps_first: false.into(),
            bytes: 0.into(),
            makers: Queue::new(),
        }
    }
}

impl NullBlock {
    pub fn get(&self) -> Option<u32> {
        Some(self.number.load(Acquire)).filter(|&block| block != NONE)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Acquire)
    }

    pub fn blocks(&self) -> impl Iterator<Item = u32> {
        self.get().into_iter().chain(self.keeps_first.load(Acquire).then_some(0))
    }
}

impl Store {
    /// How many blocks the cache keeps for itself.
    pub fn null_blocks(&self) -> usize {
        self.null_block.blocks().count()
    }

    /// The null block's number. It is made if there is none yet.
    pub fn ensure_null_block(&self) -> Result<u32> {
        self.check_awake()?;
        if let Some(block) = self.null_block.get() {
            return Ok(block);
        }
        self.refuse_capture()?;
        let payer = self.home(Arrival::RUNNING);
        self.slab.pool.serve_in_turns(|| self.make_null_block(&payer))
    }

    /// In this thread's turn, makes the null block, unless there is one by then.
    fn make_null_block(&self, payer: &Payer) -> Result<u32, Refused> {
        let _turn = self.null_block.makers.join();
        if let Some(block) = self.null_block.get() {
            return Ok(block);
        }
        self.change(|own| self.offer_first_block(own));
        let zeroed = self.acquire_null(payer).and_then(|block| {
            // A kernel on any stream may read it next.
            let filled = self.zero_blocks(&[block]).and_then(|()| self.synchronize());
            filled.inspect_err(|_| self.release(&[block], false))?;
            Ok(block)
        });
        let block = zeroed.inspect_err(|_| self.change(|own| self.keep_null_room_again(own)))?;
        self.null_block.number.swap(block, AcqRel);
        self.change(|own| {
            own.awaits_null = false;
            let is_taken = block != 0 && !own.slots.is_bare(0) && !own[0].is_unused();
            if is_taken && self.try_share(own, &[0], payer, Terms::Trade).is_ok() {
                self.null_block.keeps_first.swap(true, AcqRel);
            }
        });
        let bytes = self.null_footprint().bytes_with(0);
        // This comes first, so that the cache never takes its own pages for another's.
        self.null_block.bytes.swap(bytes, AcqRel);
        for pool in self.slab.pool.lineage() {
            pool.null_bytes.fetch_add(bytes, AcqRel);
        }
        Ok(block)
    }

    /// After a failure to make the null block, unless its room has gone to others meanwhile.
    fn keep_null_room_again(&self, own: &mut Locked<'_>) {
        if !own.awaits_null {
            own.awaits_null = true;
            own.awaits_null = own.spoken_for() <= self.slab.max_blocks
                && self.try_report(own, Arrival::RUNNING, Terms::Trade).is_ok();
        }
    }

    /// The cache's footprint when it has no sequence.
    pub(super) fn null_footprint(&self) -> Footprint {
        let mut footprint = Footprint::new(self.slab.geometry);
        self.null_block.blocks().for_each(|block| footprint.pin(block));
        footprint
    }

    /// For a cache that is leaving.
    pub(super) fn release_null_blocks(&self) {
        for pool in self.slab.pool.lineage() {
            pool.null_bytes.fetch_sub(self.null_block.bytes(), Relaxed);
        }
        self.change(|own| own.release(&Vec::from_iter(self.null_block.blocks()), false));
    }

    /// Makes block 0 the next to be taken, unless it has contents.
    fn offer_first_block(&self, own: &mut Locked<'_>) {
        if own.slots.is_bare(0) {
            self.give_back_spare(own);
        } else {
            own.prefer_spare(0);
        }
    }
}
