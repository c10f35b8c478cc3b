//! The state of every block of one tier: live, idle or spare. Numbers in, numbers out.

#![forbid(unsafe_code)]

use std::num::NonZeroU64;
use std::ops::Range;

use foldhash::HashMap;

use super::eviction::Idle;
use super::footprint::Footprint;
use super::prefixes::NodeId;
use super::stats::KvStats;

/// Names the contents of a block that sequences have taken to another cache. Blocks with one stamp
/// are equal in whichever cache they are, so those sequences can share them again.
pub type Stamp = NonZeroU64;

#[derive(Clone, Copy, Default)]
pub struct Block {
    /// The tables that have it.
    pub users: u64,
    /// The prefix that it is a replica of.
    pub node: Option<NodeId>,
    /// Whether a thread is copying it with no lock held. Nobody may write or reuse it meanwhile.
    pub being_copied: bool,
    /// Whether the lower tier has been offered it since its last use.
    pub offered: bool,
    stamp: Option<Stamp>,
}

impl Block {
    pub fn is_idle(&self) -> bool {
        self.users == 0 && self.node.is_some()
    }
}

#[derive(Default)]
pub struct Blocks {
    blocks: Vec<Block>,
    /// The most recently freed come last, and are used first.
    spare: Vec<u32>,
    /// How many blocks are to be evicted before the pool's free pages are traded for new ones.
    pub evictions_owed: usize,
    /// How often a table has let go of blocks.
    pub releases: u64,
    pub idle: Idle,
    /// The batches that are being copied, and their blocks that nothing else needs any more. Those
    /// count as idle until the copy is done.
    batches: usize,
    orphans: usize,
    by_stamp: HashMap<Stamp, u32>,
    pub counts: KvStats,
    pub footprint: Footprint,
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
    pub fn stats(&self) -> KvStats {
        KvStats { idle: self.idle.len + self.orphans, spare: self.spare.len(), ..self.counts }
    }

    /// Every block that has had contents has a lower number than this.
    pub fn high_water(&self) -> usize {
        self.blocks.len()
    }

    /// The spare blocks. The last is used first.
    pub fn spare(&self) -> &[u32] {
        &self.spare
    }

    pub fn take_spare(&mut self, count: usize) -> Vec<u32> {
        let left = self.spare.len().saturating_sub(count);
        self.spare.drain(left..).rev().collect()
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

    pub fn add_spare(&mut self, blocks: impl DoubleEndedIterator<Item = u32>) {
        self.spare.extend(blocks.rev());
    }

    /// Makes a block spare if nothing needs its contents any more.
    pub fn free_if_unused(&mut self, block: u32) {
        if let Block { users: 0, node: None, being_copied, .. } = self[block] {
            self.unstamp(block);
            self.orphans += usize::from(being_copied);
            self.spare.extend((!being_copied).then_some(block));
        }
    }

    /// Keeps the contents of idle blocks until [`end_copy`](Self::end_copy), whatever else happens.
    pub fn begin_copy(&mut self, batch: &[u32]) {
        batch.iter().for_each(|&block| self[block].being_copied = true);
        self.batches += 1;
    }

    pub fn end_copy(&mut self, batch: &[u32]) {
        for &number in batch {
            let block = &mut self[number];
            block.being_copied = false;
            let orphan = block.users == 0 && block.node.is_none();
            self.orphans -= usize::from(orphan);
            self.free_if_unused(number);
        }
        self.batches -= 1;
    }

    /// Begins a copy of the idle blocks among `numbers`, and gives them. `None` if there are none, or
    /// if any of the others has to stay where it is.
    pub fn begin_move(&mut self, numbers: Range<u32>) -> Option<Vec<u32>> {
        let known = numbers.start..numbers.end.min(self.blocks.len() as u32);
        if known.clone().any(|block| self[block].users > 0 || self[block].being_copied) {
            return None;
        }
        let idle: Vec<_> = known.filter(|&block| self[block].is_idle()).collect();
        (!idle.is_empty()).then(|| self.begin_copy(&idle)).map(|()| idle)
    }

    /// Has `new`, a copy of the idle block `old`, take its place.
    pub fn replace(&mut self, old: u32, new: u32) {
        let block = std::mem::take(&mut self[old]);
        self.set(new, block);
        self.idle.replace(old, new);
        block.stamp.and_then(|stamp| self.by_stamp.insert(stamp, new));
    }

    fn set(&mut self, number: u32, block: Block) {
        if self.blocks.len() <= number as usize {
            self.blocks.resize(number as usize + 1, Block::default());
        }
        debug_assert!(matches!(self[number], Block { users: 0, node: None, stamp: None, .. }));
        self[number] = block;
    }

    pub fn is_copying(&self) -> bool {
        self.batches > 0
    }

    /// Makes `count` spare blocks live, with one user each, if there are so many.
    pub fn issue_spare(&mut self, count: usize) -> Option<Vec<u32>> {
        let taken = (self.spare.len() >= count).then(|| self.take_spare(count))?;
        for &block in &taken {
            self.set(block, Block { users: 1, ..Block::default() });
            self.count_live(block, true);
        }
        Some(taken)
    }

    /// Notes that a block has got its first user, or lost its last.
    pub fn count_live(&mut self, block: u32, is_live: bool) {
        self.counts.live = if is_live { self.counts.live + 1 } else { self.counts.live - 1 };
        self.footprint.set_live(block, is_live);
    }

    /// Gives each of these live or idle blocks one more user.
    pub fn share(&mut self, table: &[u32]) {
        for &number in table {
            let block = &mut self[number];
            (block.users, block.offered) = (block.users + 1, false);
            if block.users == 1 {
                self.idle.remove(number);
                self.count_live(number, true);
            }
        }
    }

    /// How many of a block's users have to copy it, if so many `writers` are to write it.
    pub fn copies(&self, block: u32, writers: usize) -> usize {
        let Block { users, node, being_copied, .. } = self[block];
        writers - usize::from(node.is_none() && !being_copied && writers == users as usize)
    }

    /// The same when they go ahead. If one of them is to write it in place, no sequence that comes
    /// from another cache can find it from now on.
    pub fn claim(&mut self, block: u32, writers: usize) -> usize {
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
        if self[block].stamp.is_none() && *self.by_stamp.entry(new).or_insert(block) == block {
            self[block].stamp = Some(new);
        }
        self[block].stamp.unwrap_or(new)
    }

    fn unstamp(&mut self, block: u32) {
        self[block].stamp.take().and_then(|stamp| self.by_stamp.remove(&stamp));
    }

    /// Panics unless the counts are right, and the spare and `idle` blocks are just the unused
    /// ones. Gives the number of blocks that are replicas.
    pub fn check(&self, idle: impl Iterator<Item = u32>) -> usize {
        let count = |wanted: fn(&&Block) -> bool| self.blocks.iter().filter(wanted).count();
        assert_eq!(count(|block| block.users > 0), self.counts.live);
        assert_eq!(count(|block| block.is_idle()), self.idle.len);
        assert_eq!(count(|block| block.stamp.is_some()), self.by_stamp.len());
        let mut unused: Vec<_> = idle.inspect(|&block| assert!(self[block].is_idle())).collect();
        for block in self.spare.iter().filter_map(|&block| self.blocks.get(block as usize)) {
            assert!(matches!(block, Block { users: 0, node: None, stamp: None, .. }));
        }
        unused.extend(&self.spare);
        unused.sort_unstable();
        unused.dedup();
        assert_eq!(unused.len(), self.spare.len() + self.idle.len);
        count(|block| block.node.is_some())
    }
}
