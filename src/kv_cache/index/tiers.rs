//! Which block of which tier has which prefix. A cache and its lower tiers share one index, under
//! one lock that is never held while a device is called.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::blocks::Blocks;
use super::eviction::{History, Use};
use super::payers::HOME;
use super::prefixes::{NodeId, Prefixes, Replica};
use crate::sync::{Guard, Lock, Rank};

#[derive(Default)]
pub struct Index {
    pub prefixes: Prefixes,
    pub history: History,
    /// The lowest tier comes first. Each spills to the one before it.
    pub tiers: Vec<Blocks>,
    /// Whether a tier has a window. Without one, a block is of no use once a block before it is
    /// gone, so a node with no replica has none under it either.
    pub windowed: bool,
    /// Whether a tier has come and gone. What it left below may be another model's.
    pub has_lost_a_tier: bool,
}

impl Index {
    fn blocks(&mut self, replica: Replica) -> &mut Blocks {
        &mut self.tiers[replica.tier as usize]
    }

    /// Whether a lookup could use a replica of a child of `parent`.
    pub fn leads_on(&self, parent: NodeId) -> bool {
        let parent = &self.prefixes[parent];
        self.windowed || parent.depth == 0 || !parent.replicas.is_empty()
    }

    /// Takes a block from its node. If it is live, it stays with its users. Gives whether it was
    /// idle.
    fn detach(&mut self, node: NodeId, replica: Replica) -> bool {
        self.prefixes[node].replicas.retain(|it| *it != replica);
        let blocks = self.blocks(replica);
        let was_idle = blocks[replica.block].is_idle();
        if was_idle {
            blocks.idle.remove(replica.block);
        }
        blocks[replica.block].node = None;
        blocks.free_if_unused(replica.block);
        was_idle
    }

    fn detach_and_count(&mut self, node: NodeId, replica: Replica) {
        if self.detach(node, replica) {
            self.blocks(replica).counts.evictions += 1;
        }
    }

    /// Walks on through a closed name space from `pinned`, and takes their blocks from so many
    /// nodes. Gives the node to go on from, which has the pin.
    pub fn clear_from(&mut self, mut pinned: NodeId, count: usize) -> Option<NodeId> {
        for _ in 0..count {
            while let Some(&replica) = self.prefixes[pinned].replicas.last() {
                self.detach(pinned, replica);
            }
            let Some(next) = self.prefixes.after(pinned, self.prefixes[pinned].root, true) else {
                self.prefixes.unpin(pinned);
                return None;
            };
            self.prefixes.repin(&mut pinned, next);
        }
        Some(pinned)
    }

    /// Takes a block from its node, and with it all that no lookup can reach any more.
    fn evict(&mut self, top: NodeId, replica: Replica) {
        self.detach_and_count(top, replica);
        let (mut lost, mut next) = (Vec::new(), self.prefixes.after(top, top, !self.leads_on(top)));
        while let Some(node) = next {
            let cached = !self.prefixes[node].replicas.is_empty();
            if cached {
                lost.push(node);
            }
            next = self.prefixes.after(node, top, cached);
        }
        self.prefixes.pin(top);
        for node in lost.into_iter().rev() {
            while let Some(&replica) = self.prefixes[node].replicas.last() {
                self.detach_and_count(node, replica);
            }
            self.prefixes.drop_if_unused(node);
        }
        self.prefixes.unpin(top);
    }

    /// Panics unless every invariant holds. No other thread may be using the caches.
    #[cfg(any(test, feature = "invariants"))]
    pub fn check(&self) {
        let mut replicas = 0;
        for id in self.prefixes.check() {
            let node = &self.prefixes[id];
            assert_eq!(node.restorers, 0);
            for &Replica { tier, block } in &node.replicas {
                let block = self.tiers[tier as usize][block];
                let alone = node.replicas.iter().filter(|it| it.tier == tier).count() == 1;
                assert!(block.node == Some(id) && (alone || block.users > 0));
                assert!(self.leads_on(node.parent), "nothing unreachable is cached");
                replicas += 1;
            }
        }
        let idle = |tier: &Blocks| tier.idle.victims(&self.history).collect();
        let cached = self.tiers.iter().map(|tier| tier.check(idle(tier)));
        assert_eq!(cached.sum::<usize>(), replicas);
    }
}

/// One tier's hold on the index.
pub struct Tier {
    pub index: Arc<Lock<Index>>,
    pub number: u32,
}

impl Tier {
    /// The first tier of a new index.
    pub fn lowest(blocks: Blocks) -> Self {
        let index = Index { tiers: vec![blocks], ..Index::default() };
        Self { index: Arc::new(Lock::new(Rank::CacheIndex, index)), number: 0 }
    }

    /// A tier that spills to this one. `None` if there is one already.
    pub fn add_upper(&self, blocks: Blocks) -> Option<Self> {
        let (mut index, number) = (self.index.lock(), self.number + 1);
        if index.tiers.len() > number as usize {
            return None;
        }
        index.tiers.push(blocks);
        Some(Self { index: self.index.clone(), number })
    }

    /// For reading, and for changes that make no block live, idle or spare. Others go through the
    /// store's `change`, which tells the lender.
    pub fn lock(&self) -> Locked<'_> {
        Locked { index: self.index.lock(), tier: self.number }
    }
}

impl Drop for Tier {
    /// The lower tiers go on without this one's blocks.
    fn drop(&mut self) {
        if self.number > 0 {
            let mut own = self.lock();
            for block in 0..own.high_water() as u32 {
                own.evict(block);
            }
            debug_assert_eq!(own.index.tiers.len(), self.number as usize + 1);
            own.index.tiers.pop();
            own.index.has_lost_a_tier = true;
        }
    }
}

/// The locked index, as one tier sees it. It derefs to that tier's blocks.
pub struct Locked<'a> {
    pub index: Guard<'a, Index>,
    pub tier: u32,
}

impl Deref for Locked<'_> {
    type Target = Blocks;

    fn deref(&self) -> &Blocks {
        &self.index.tiers[self.tier as usize]
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Blocks {
        &mut self.index.tiers[self.tier as usize]
    }
}

impl Locked<'_> {
    fn replica(&self, block: u32) -> Replica {
        Replica { tier: self.tier, block }
    }

    /// The node's oldest replica in this tier.
    pub fn block_of(&self, node: NodeId) -> Option<u32> {
        self.index.prefixes[node].block_in(self.tier)
    }

    /// Makes a live block a replica of `node`, if it is no replica yet and a lookup could use it.
    /// It takes the place of an idle replica in this tier.
    pub fn attach(&mut self, node: NodeId, block: u32) {
        let index = &self.index;
        let usable = index.leads_on(index.prefixes[node].parent) && self[block].node.is_none();
        if usable && index.prefixes.name(node).is_some() {
            if let Some(idle) = self.block_of(node).filter(|&other| self[other].is_idle()) {
                let idle = self.replica(idle);
                self.index.detach(node, idle);
            }
            let replica = self.replica(block);
            self.index.prefixes[node].replicas.push(replica);
            self[block].node = Some(node);
        }
    }

    /// Takes one user from each. The last goes first, so that it is evicted before its parent.
    pub fn release(&mut self, table: &[u32], returning: bool) {
        let (index, tier) = (&mut *self.index, self.tier);
        for &block in table.iter().rev() {
            let blocks = &mut index.tiers[tier as usize];
            blocks[block].users -= 1;
            let unused = blocks[block].users == 0;
            if unused {
                blocks[block].is_fresh = false;
                blocks.footprint.unpin(block);
                blocks.counts.live -= 1;
                let payer = blocks[block].payer;
                blocks.payers.update(payer, |tally| tally.blocks -= 1);
            }
            let Some(id) = blocks[block].node else {
                blocks.free_if_unused(block);
                continue;
            };
            let node = &mut index.prefixes[id];
            node.returning |= returning;
            if unused {
                blocks.idle.push(block, Use { when: index.history.now, returning: node.returning });
                // Another sequence has the same prefix in a block of its own.
                if node.replicas.iter().any(|it| it.tier == tier && it.block != block) {
                    index.detach(id, Replica { tier, block });
                }
            }
        }
    }

    /// Counts these live or idle blocks as used just now.
    pub fn touch(&mut self, blocks: &[u32]) {
        self.borrow(blocks);
        self.release(blocks, false);
    }

    /// Makes a marked block that has just been filled an idle replica of `node`, if a lookup could use
    /// it.
    pub fn adopt(&mut self, node: NodeId, block: u32) {
        self.pin(&[block]);
        self.issue(&[block], HOME);
        self.attach(node, block);
        self.release(&[block], false);
    }

    /// Puts `to`, a copy of `from`, in its place if that is still idle.
    pub(super) fn relocate(&mut self, from: u32, to: u32) {
        let Some(node) = self[from].node.filter(|_| self[from].is_idle()) else { return };
        self.replace(from, to);
        let old = self.replica(from);
        for replica in &mut self.index.prefixes[node].replicas {
            if *replica == old {
                replica.block = to;
            }
        }
    }

    /// The lower tier's replica of the same prefix.
    fn below(&self, block: u32) -> Option<Replica> {
        let tier = self.tier.checked_sub(1)?;
        Some(Replica { tier, block: self.index.prefixes[self[block].node?].block_in(tier)? })
    }

    /// Whether an idle block is to be copied to the lower tier before it is evicted.
    pub(super) fn must_spill(&self, block: u32) -> bool {
        self.tier > 0 && !self[block].offered && self.below(block).is_none()
    }

    /// No block of this tier can be found by its contents any more, live or not.
    pub fn forget_contents(&mut self) {
        for block in 0..self.high_water() as u32 {
            self.evict(block);
            self.unstamp(block);
        }
    }

    /// Whether this tier can have a prefix from `tier` just now.
    pub fn can_reach(&self, tier: u32) -> bool {
        !self.sleep.is_set() && !self.index.tiers[tier as usize].sleep.is_set()
    }

    /// Takes its prefix from a block, if it has one.
    pub fn evict(&mut self, block: u32) {
        let Some(node) = self[block].node else { return };
        // The lower tier's replica goes on ageing from this one's last use.
        if let Some(below) = self.below(block).filter(|_| self[block].is_idle()) {
            let used = self.idle.last_use(block);
            let lower = self.index.blocks(below);
            if lower[below.block].is_idle() {
                lower.idle.remove(below.block);
                lower.idle.push(below.block, used);
            }
        }
        let replica = self.replica(block);
        self.index.evict(node, replica);
    }
}
