//! Which block of which tier has which prefix. A cache and its lower tiers share one index, under
//! one lock that is never held while a device is called.

#![forbid(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::blocks::Blocks;
use super::eviction::{History, Use};
use super::prefixes::{NodeId, Prefixes, Replica};
use crate::sync::{Guard, Lock};

#[derive(Default)]
pub struct Index {
    pub prefixes: Prefixes,
    pub history: History,
    /// The lowest tier comes first. Each spills to the one before it.
    pub tiers: Vec<Blocks>,
    /// Whether a tier has a window. Without one, a block is of no use once a block before it is
    /// gone, so a node with no replica has none under it either.
    pub windowed: bool,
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
        self.blocks(replica).counts.evictions += u64::from(self.detach(top, replica));
        let (mut lost, mut next) = (Vec::new(), self.prefixes.after(top, top, !self.leads_on(top)));
        while let Some(node) = next {
            let cached = !self.prefixes[node].replicas.is_empty();
            lost.extend(cached.then_some(node));
            next = self.prefixes.after(node, top, cached);
        }
        self.prefixes.pin(top);
        for node in lost.into_iter().rev() {
            while let Some(&replica) = self.prefixes[node].replicas.last() {
                self.blocks(replica).counts.evictions += u64::from(self.detach(node, replica));
            }
            self.prefixes.drop_if_unused(node);
        }
        self.prefixes.unpin(top);
    }

    /// Panics unless every invariant holds.
    pub fn check(&self) {
        let mut replicas = 0;
        for id in self.prefixes.check() {
            let node = &self.prefixes[id];
            for &Replica { tier, block } in &node.replicas {
                let block = self.tiers[tier as usize][block];
                let alone = node.replicas.iter().filter(|it| it.tier == tier).count() == 1;
                assert!(block.node == Some(id) && (alone || block.users > 0));
                assert!(self.leads_on(node.parent), "nothing unreachable is cached");
                replicas += 1;
            }
        }
        let cached = self.tiers.iter().map(|tier| tier.check(tier.idle.victims(&self.history)));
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
    pub fn lowest() -> Self {
        let index = Index { tiers: vec![Blocks::default()], ..Index::default() };
        Self { index: Arc::new(Lock::new(index)), number: 0 }
    }

    /// A tier that spills to this one. `None` if there is one already.
    pub fn add_upper(&self) -> Option<Self> {
        let (tiers, number) = (&mut self.index.lock().tiers, self.number + 1);
        (tiers.len() == number as usize).then(|| {
            tiers.push(Blocks::default());
            Self { index: self.index.clone(), number }
        })
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { index: self.index.lock(), tier: self.number }
    }
}

impl Drop for Tier {
    /// The lower tiers go on without this one's blocks.
    fn drop(&mut self) {
        if self.number > 0 {
            let mut own = self.lock();
            (0..own.high_water() as u32).for_each(|block| own.evict(block));
            debug_assert_eq!(own.index.tiers.len(), self.number as usize + 1);
            own.index.tiers.pop();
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
        self.releases += u64::from(!table.is_empty());
        let (index, tier) = (&mut *self.index, self.tier);
        for &block in table.iter().rev() {
            let blocks = &mut index.tiers[tier as usize];
            blocks[block].users -= 1;
            let unused = blocks[block].users == 0;
            if unused {
                blocks.count_live(block, false);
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

    /// Puts `to`, a copy of `from`, in its place if that is still idle. Gives the one of the two that
    /// is left over, and is now neither live, idle nor spare.
    pub fn relocate(&mut self, from: u32, to: u32) -> u32 {
        let Some(node) = self[from].node.filter(|_| self[from].is_idle()) else { return to };
        self.replace(from, to);
        let old = self.replica(from);
        let replicas = self.index.prefixes[node].replicas.iter_mut();
        replicas.filter(|it| **it == old).for_each(|it| it.block = to);
        from
    }

    /// The idle blocks, in the order in which they would be evicted.
    pub fn victims(&self) -> impl Iterator<Item = u32> {
        self.idle.victims(&self.index.history)
    }

    /// The lower tier's replica of the same prefix.
    fn below(&self, block: u32) -> Option<Replica> {
        let tier = self.tier.checked_sub(1)?;
        Some(Replica { tier, block: self.index.prefixes[self[block].node?].block_in(tier)? })
    }

    /// Whether an idle block is to be copied to the lower tier before it is evicted.
    pub fn must_spill(&self, block: u32) -> bool {
        self.tier > 0 && !self[block].offered && self.below(block).is_none()
    }

    fn evict(&mut self, block: u32) {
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

    /// Evicts idle blocks until `count` are spare, or none is left. Stops early at a block that is
    /// being copied or has yet to be, and gives it.
    pub fn evict_for(&mut self, count: usize) -> Option<u32> {
        while self.spare().len() < count {
            let victim = self.victims().next()?;
            if self[victim].being_copied || self.must_spill(victim) {
                return Some(victim);
            }
            self.evict(victim);
            self.evictions_owed = self.evictions_owed.saturating_sub(1);
        }
        None
    }

    /// Makes `count` spare or idle blocks live, with one user each, if there are so many.
    pub fn issue(&mut self, count: usize) -> Option<Vec<u32>> {
        if self.stats().unused_blocks() >= count {
            self.evict_for(count);
        }
        self.issue_spare(count)
    }

    /// Takes up to `count` blocks whose memory is to go back: spare ones, and then idle ones.
    pub fn surrender(&mut self, count: usize) -> Vec<u32> {
        self.evict_for(count);
        self.put_off_trading();
        self.take_spare(count)
    }
}
