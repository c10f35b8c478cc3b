//! The state of every block of one tier: live, idle, spare or bare. Numbers in, numbers out.

use std::num::NonZeroU64;

use foldhash::{HashMap, HashSet};

use super::eviction::Idle;
use super::footprint::Footprint;
use super::geometry::Geometry;
use super::payers::{Bill, HOME, PayerId, Payers};
use super::prefixes::NodeId;
use super::slots::Slots;
use crate::device::SleepFlag;
use crate::kv_cache::stats::KvStats;

/// Names the contents of a block that a sequence has taken to another cache, or has forgotten. Blocks
/// with one stamp are equal in whichever cache they are, so the sequence can find them again. A spare
/// block keeps its stamp until it is reused.
pub type Stamp = NonZeroU64;

#[derive(Clone, Copy, Default)]
pub struct Block {
    /// The tables that have it.
    pub users: u64,
    /// Whom it counts against while it is live.
    pub payer: PayerId,
    /// The prefix that it is a replica of.
    pub node: Option<NodeId>,
    /// The threads that are copying it, filling it or committing its pages, with no lock. Nobody else
    /// may write or reuse it meanwhile.
    marks: u32,
    /// Whether the lower tier has been offered it since its last use.
    pub offered: bool,
    /// Whether nobody has finished with it since it was backed, so that its pages may be untouched.
    pub is_fresh: bool,
    stamp: Option<Stamp>,
}

impl Block {
    pub fn is_idle(&self) -> bool {
        self.users == 0 && self.node.is_some()
    }

    /// Whether it is neither live nor a replica.
    pub fn is_unused(&self) -> bool {
        self.users == 0 && self.node.is_none()
    }

    /// Whether only its being a replica keeps its one user from writing it.
    pub fn is_sole_users_replica(&self) -> bool {
        self.users == 1 && self.node.is_some() && !self.is_marked()
    }

    pub fn is_marked(&self) -> bool {
        self.marks > 0
    }
}

/// What a cache tells the lender.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Report {
    /// The bytes that it cannot do without.
    pub claim: usize,
    /// When the contents that it would give up first were last used. `None` if it claims all that it
    /// has.
    pub oldest: Option<u64>,
    /// The part of the claim, and of the room for admitted blocks, that no other pool pays for.
    pub home: Bill,
    /// The blocks that count against `max_blocks`.
    pub blocks: usize,
}

/// What it has taken to count some blocks as a payer's, before they get their new user.
#[derive(Default)]
pub struct Charge {
    /// Those that were idle.
    pub pinned: Vec<u32>,
    /// Those whose payer has changed: the former one, and whether its admission fell by the block.
    moved: Vec<(u32, PayerId, bool)>,
}

pub struct Blocks {
    pub geometry: Geometry,
    /// That of the tier's pool. No lookup counts on a tier that sleeps.
    pub sleep: SleepFlag,
    /// Has every backed block, and perhaps others.
    blocks: Vec<Block>,
    /// The most recently freed come last, and are used first.
    spare: Vec<u32>,
    pub idle: Idle,
    pub slots: Slots,
    pub footprint: Footprint,
    /// The blocks that sequences have room for, and have yet to take.
    pub promised: usize,
    pub payers: Payers,
    /// Whether the null block has yet to take the room that admissions keep for it.
    pub awaits_null: bool,
    /// Whether that room was among the guests' rounding, as within a reservation, and may still be.
    pub guests_pay_null: bool,
    /// What the lender was last told.
    pub reported: Report,
    /// The idle bytes that the lender counts as cached under no limit.
    pub unlimited: usize,
    /// The marks of all blocks together.
    marks: usize,
    /// Whether to spill blocks before their eviction is due, since each batch ends in a wait.
    pub spills_ahead: bool,
    /// How many blocks are to be evicted before the pool's free pages are traded for new ones.
    pub evictions_owed: usize,
    by_stamp: HashMap<Stamp, u32>,
    pub counts: KvStats,
}

impl std::ops::Index<u32> for Blocks {
    type Output = Block;

    fn index(&self, block: u32) -> &Block {
        &self.blocks[block as usize]
    }
}

impl std::ops::IndexMut<u32> for Blocks {
    fn index_mut(&mut self, block: u32) -> &mut Block {
        &mut self.blocks[block as usize]
    }
}

impl Blocks {
    pub fn new(geometry: Geometry, spills_ahead: bool, sleep: SleepFlag) -> Self {
        Self {
            geometry,
            sleep,
            blocks: Vec::new(),
            spare: Vec::new(),
            idle: Idle::default(),
            slots: Slots::new(geometry),
            footprint: Footprint::new(geometry),
            promised: 0,
            payers: Payers::new(),
            awaits_null: true,
            guests_pay_null: false,
            reported: Report::default(),
            unlimited: 0,
            marks: 0,
            spills_ahead,
            evictions_owed: 0,
            by_stamp: HashMap::default(),
            counts: KvStats::default(),
        }
    }

    pub fn stats(&self) -> KvStats {
        KvStats { idle: self.idle.len, spare: self.spare.len(), ..self.counts }
    }

    /// Every block that has had memory has a lower number than this.
    pub fn high_water(&self) -> usize {
        self.blocks.len()
    }

    /// Makes room in the books for blocks that have just been backed.
    pub fn enter(&mut self, blocks: &[u32]) {
        let end = blocks.iter().max().map_or(0, |&last| last as usize + 1);
        if self.blocks.len() < end {
            self.blocks.resize(end, Block::default());
        }
        blocks.iter().for_each(|&block| self[block].is_fresh = true);
    }

    /// The spare blocks. The last is used first.
    pub fn spare(&self) -> &[u32] {
        &self.spare
    }

    /// Takes up to `count` of them, in the order of their use.
    pub fn take_spare(&mut self, count: usize) -> Vec<u32> {
        let left = self.spare.len().saturating_sub(count);
        let taken: Vec<_> = self.spare.drain(left..).rev().collect();
        taken.iter().for_each(|&block| self.unstamp(block));
        taken
    }

    /// Takes just these.
    pub fn remove_spare(&mut self, blocks: &[u32]) {
        blocks.iter().for_each(|&block| self.unstamp(block));
        let blocks: HashSet<_> = blocks.iter().collect();
        self.spare.retain(|block| !blocks.contains(block));
    }

    /// Adds blocks, of which the first is to be used first.
    pub fn add_spare(&mut self, blocks: &[u32]) {
        self.spare.extend(blocks.iter().rev());
    }

    /// Whether to trade the pool's free pages for new blocks before evicting idle ones. Those pages
    /// may be left from one large request, or be wanted again at the next step, and only taking
    /// them shows which.
    pub fn may_trade(&self) -> bool {
        self.evictions_owed == 0
    }

    /// The pool has no pages to spare, so the cache evicts as many blocks as it has before it tries
    /// to trade again.
    pub fn put_off_trading(&mut self) {
        self.evictions_owed = self.counts.live + self.idle.len;
    }

    /// Makes a block spare if nothing needs it any more.
    pub fn free_if_unused(&mut self, block: u32) {
        if self[block].is_unused() && !self[block].is_marked() {
            self.spare.push(block);
        }
    }

    /// Keeps blocks that are not spare as they are, whatever else happens. Others may wait for the
    /// marks to go, so until then the thread must wait for nothing but the device.
    pub fn mark(&mut self, blocks: &[u32]) {
        for &block in blocks {
            self[block].marks += 1;
        }
        self.marks += blocks.len();
    }

    /// Those that nothing else needs become spare.
    pub fn unmark(&mut self, blocks: &[u32]) {
        for &block in blocks.iter().rev() {
            self[block].marks -= 1;
            self.free_if_unused(block);
        }
        self.marks -= blocks.len();
    }

    pub fn has_marks(&self) -> bool {
        self.marks > 0
    }

    /// Has `new`, a copy of the idle block `old`, take its place. Each keeps its own marks.
    pub fn replace(&mut self, old: u32, new: u32) {
        let contents = self[old];
        self[new] = Block { marks: self[new].marks, ..contents };
        self[old] = Block { marks: contents.marks, ..Block::default() };
        self.idle.replace(old, new);
        if let Some(stamp) = contents.stamp {
            self.by_stamp.insert(stamp, new);
        }
    }

    pub fn pin(&mut self, blocks: &[u32]) {
        for &block in blocks {
            self.footprint.pin(block);
        }
    }

    pub fn unpin(&mut self, blocks: &[u32]) {
        for &block in blocks {
            self.footprint.unpin(block);
        }
    }

    /// Makes pinned blocks that have no contents live, with one user each.
    pub fn issue(&mut self, blocks: &[u32], payer: PayerId) {
        for &number in blocks {
            let block = &mut self[number];
            debug_assert!(matches!(block, Block { users: 0, node: None, stamp: None, .. }));
            block.users = 1;
            block.payer = payer;
            block.offered = false;
        }
        self.counts.live += blocks.len();
        self.payers.update(payer, |tally| tally.blocks += blocks.len());
    }

    /// The blocks that sequences have, or have room for.
    pub fn spoken_for(&self) -> usize {
        self.footprint.count() + self.to_come()
    }

    /// Those of them that have yet to be taken.
    pub fn to_come(&self) -> usize {
        self.promised + self.payers.guests.credit + self.null_room()
    }

    /// The blocks of room that are kept for the null block, without which no admitted request could run.
    pub fn null_room(&self) -> usize {
        usize::from(self.awaits_null && self.payers.guests.admitted > 0)
    }

    /// The bytes that the cache's own pool pays for, whatever guests pay.
    pub fn least_home_bill(&self) -> usize {
        let stride = self.geometry.stride;
        let paid = usize::from(self.guests_pay_null && !self.awaits_null) * stride;
        self.payers[HOME].tally.bill(stride).used.saturating_sub(paid)
    }

    /// Counts these live or idle blocks as in use by `payer` too. They are then either
    /// [shared](Self::share_charged) or [uncharged](Self::uncharge).
    ///
    /// A block that moves up to a common payer takes its part of an admission with it, unless that
    /// is for a window which `slides` on to other blocks.
    pub fn charge(&mut self, blocks: &[u32], payer: PayerId, slides: bool) -> Charge {
        let mut charge = Charge::default();
        for &block in blocks {
            let former = self[block].payer;
            if self[block].users == 0 {
                self.footprint.pin(block);
                self[block].payer = payer;
                charge.pinned.push(block);
            } else if self.payers.common(former, payer) != former {
                let lowers = !slides && self.payers[former].tally.admitted > 0;
                self.payers.update(former, |tally| tally.admitted -= usize::from(lowers));
                self.move_charge(block, self.payers.common(former, payer));
                charge.moved.push((block, former, lowers));
            }
        }
        self.payers.update(payer, |tally| tally.blocks += charge.pinned.len());
        charge
    }

    pub fn uncharge(&mut self, charge: Charge, payer: PayerId) {
        self.unpin(&charge.pinned);
        self.payers.update(payer, |tally| tally.blocks -= charge.pinned.len());
        for (block, former, was_lowered) in charge.moved {
            self.move_charge(block, former);
            self.payers.update(former, |tally| tally.admitted += usize::from(was_lowered));
        }
    }

    fn move_charge(&mut self, block: u32, to: PayerId) {
        let from = std::mem::replace(&mut self[block].payer, to);
        self.payers.update(from, |tally| tally.blocks -= 1);
        self.payers.update(to, |tally| tally.blocks += 1);
    }

    /// Gives each of these blocks one more user. They are live, or have just been charged.
    pub fn share_charged(&mut self, table: &[u32]) {
        for &number in table {
            let block = &mut self[number];
            block.users += 1;
            block.offered = false;
            if block.users == 1 {
                self.idle.remove(number);
                self.counts.live += 1;
            }
        }
    }

    /// Gives each of these live or idle blocks one more user, who lets go before the lock does.
    pub fn borrow(&mut self, blocks: &[u32]) {
        let idle: Vec<_> = blocks.iter().copied().filter(|&it| self[it].is_idle()).collect();
        self.charge(&idle, HOME, false);
        self.share_charged(blocks);
    }

    /// Makes a spare block the next to be used.
    pub fn prefer_spare(&mut self, block: u32) {
        if let Some(at) = self.spare.iter().position(|&it| it == block) {
            self.spare[at..].rotate_left(1);
        }
    }

    /// How many of a block's users have to copy it, if so many `writers` are to write it.
    pub fn copies(&self, block: u32, writers: usize) -> usize {
        let Block { users, node, marks, .. } = self[block];
        let last_keeps_it = node.is_none() && marks == 0 && writers == users as usize;
        writers - usize::from(last_keeps_it)
    }

    /// The same when they go ahead. If one of them is to write it in place, no sequence that comes
    /// from another cache can find it from now on.
    pub fn prepare_write(&mut self, block: u32, writers: usize) -> usize {
        let copies = self.copies(block, writers);
        if copies < writers {
            self.unstamp(block);
        }
        copies
    }

    pub fn stamped(&self, stamp: Stamp) -> Option<u32> {
        self.by_stamp.get(&stamp).copied()
    }

    /// The stamp of a live block. If it has none, it gets `new`, unless another block has that.
    pub fn stamp(&mut self, block: u32, new: Stamp) -> Stamp {
        if let Some(spare) = self.stamped(new).filter(|&other| self[other].is_unused()) {
            self.unstamp(spare);
        }
        if self[block].stamp.is_none() && *self.by_stamp.entry(new).or_insert(block) == block {
            self[block].stamp = Some(new);
        }
        self[block].stamp.unwrap_or(new)
    }

    pub(super) fn unstamp(&mut self, block: u32) {
        if let Some(stamp) = self[block].stamp.take() {
            self.by_stamp.remove(&stamp);
        }
    }

    /// Panics unless the counts are right, and each backed block is one of live, `idle` and spare.
    /// Gives the number of blocks that are replicas.
    #[cfg(any(test, feature = "invariants"))]
    pub fn check(&self, idle: Vec<u32>) -> usize {
        let count = |wanted: fn(&&Block) -> bool| self.blocks.iter().filter(wanted).count();
        assert_eq!((self.promised, self.marks, count(|block| block.is_marked())), (0, 0, 0));
        assert_eq!(count(|block| block.is_idle()), self.idle.len);
        assert_eq!(count(|block| block.stamp.is_some()), self.by_stamp.len());

        let live = (0..self.blocks.len() as u32).filter(|&block| self[block].users > 0);
        let live: Vec<_> = live.collect();
        assert_eq!([self.counts.live, self.footprint.count()], [live.len(); 2]);
        assert!(live.iter().all(|&block| self.footprint.is_pinned(block)));
        assert!(idle.iter().all(|&block| self[block].is_idle()));
        for &block in &self.spare {
            assert!(self[block].is_unused());
        }
        self.payers.check(live.iter().map(|&block| self[block].payer), self.geometry.stride);

        let backed: HashSet<_> = live.iter().chain(&idle).chain(&self.spare).collect();
        assert_eq!(backed.len(), live.len() + self.idle.len + self.spare.len());
        assert_eq!(backed.len(), self.slots.backed());
        assert!(backed.iter().all(|&&block| !self.slots.is_bare(block)));
        self.slots.check();
        count(|block| block.node.is_some())
    }
}
