//! Spilling blocks to a lower tier before they are evicted, and restoring them on a hit.
//!
//! Both are copies that give a prefix one more replica. The replica that was copied stays, so a
//! block that is restored and evicted again is not copied a second time. Neither is ever an error:
//! what cannot be copied is merely not cached.
//!
//! Both get their targets first, and only then mark what they copy. So a thread that has marks waits
//! for nothing but the device, and any other can wait for it.

use super::claim::Payer;
use super::copy::copy_blocks;
use super::store::Store;
use crate::error::Result;
use crate::kv_cache::index::{Locked, NodeId, Obstacle, Victims};
use crate::lender::Priority;
use crate::sync::{Backoff, ForkDelay, defer};

impl Store {
    /// Does what is in the way of an eviction, or waits a moment for the thread that is doing it.
    pub(super) fn overcome(&self, obstacle: Obstacle, backoff: &mut Backoff) {
        match obstacle {
            Obstacle::Unspilled(batch) => self.spill(batch),
            Obstacle::Busy => backoff.pause(),
        }
    }

    /// Offers the lower tier the first of these idle blocks, as many as it can take at once.
    pub(super) fn spill(&self, batch: Vec<u32>) {
        let Some(lower) = &self.lower else { return };
        let _no_fork = ForkDelay::new();
        let has_room = !lower.is_asleep() && lower.make_spare(batch.len());

        let mut own = self.blocks.lock();
        let mut sources = own.to_spill(batch.into_iter());
        if !has_room {
            for block in sources {
                own[block].offered = true;
            }
            return;
        }
        // Another thread may have taken some of them, and the caller then comes again.
        let below = &mut own.index.tiers[lower.blocks.number as usize];
        let targets = below.take_spare(sources.len());
        below.mark(&targets);
        sources.truncate(targets.len());
        own.mark(&sources);
        drop(own);

        let mut spill = Spill { from: self, to: lower, sources, targets, is_copied: false };
        // SAFETY: tiers have one layout, and sources and targets are marked.
        match unsafe { copy_blocks((self, &spill.sources), (lower, &mut spill.targets)) } {
            Ok(()) => spill.is_copied = true,
            Err(error) => defer(move || tracing::warn!(%error, "cannot spill KV blocks")),
        }
        drop(spill);
        if lower.slab.is_unlimited() {
            lower.keep_to_share(Priority::Spill);
        }
    }

    /// Makes up to `count` blocks spare, for a spill from above. False if there can be none.
    fn make_spare(&self, count: usize) -> bool {
        let mut backoff = Backoff::default();
        self.stay_within_memory(count, Priority::Spill);
        loop {
            self.back_some(count, Priority::Spill);
            let outcome = self.change(|own| {
                own.evict_for(count, Victims::Unwanted)?;
                if own.spare().is_empty() && own.has_marks() {
                    return Err(Obstacle::Busy);
                }
                Ok(!own.spare().is_empty())
            });
            match outcome {
                Ok(has_any) => return has_any,
                Err(obstacle) => self.overcome(obstacle, &mut backoff),
            }
        }
    }

    /// Copies the first few of `nodes` up from the lower tiers: all of them, if there is room.
    /// Gives each one's new block, which is live, and the tier that it came from. The nodes are in
    /// the order of one pinned path.
    pub fn restore(&self, nodes: &[NodeId], payer: &Payer) -> Vec<(u32, u32)> {
        let mut targets = scopeguard::guard(self.make_targets(nodes, payer), |unused| {
            self.change(|own| own.release(&unused, false));
        });
        let _no_fork = ForkDelay::new();
        let restored = match self.copy_up(nodes, &targets) {
            Ok(restored) => restored,
            Err(error) => {
                defer(
                    move || tracing::warn!(%error, "cannot restore KV blocks: the lookup finds less"),
                );
                return Vec::new();
            }
        };
        targets.drain(..restored.len());
        self.change(|own| {
            for (&node, &(block, _)) in nodes.iter().zip(&restored) {
                own.attach(node, block);
            }
        });
        restored
    }

    /// Live blocks for the first few of `nodes`. Making room for them spills others, which must not
    /// push these nodes out of the lower tiers.
    fn make_targets(&self, nodes: &[NodeId], payer: &Payer) -> Vec<u32> {
        let mut own = self.blocks.lock();
        let nodes = &nodes[..self.sources(&own, nodes).len()];
        for &node in nodes {
            own.index.prefixes[node].restorers += 1;
        }
        drop(own);
        let _done = scopeguard::guard((), |()| {
            let mut own = self.blocks.lock();
            for &node in nodes {
                own.index.prefixes[node].restorers -= 1;
            }
        });
        self.acquire_some(payer, nodes.len())
    }

    /// For the first few of `nodes`, the block in the nearest lower tier that has one, and that tier.
    fn sources(&self, own: &Locked<'_>, nodes: &[NodeId]) -> Vec<(u32, u32)> {
        let nearest = |&node: &NodeId| {
            let in_tier = |tier| Some((own.index.prefixes[node].block_in(tier)?, tier));
            (0..self.blocks.number).rev().filter(|&tier| own.can_reach(tier)).find_map(in_tier)
        };
        nodes.iter().map_while(nearest).collect()
    }

    /// Fills the first few `targets`, as far as the lower tiers still have their `nodes`.
    fn copy_up(&self, nodes: &[NodeId], targets: &[u32]) -> Result<Vec<(u32, u32)>> {
        let mut own = self.blocks.lock();
        let sources = self.sources(&own, &nodes[..targets.len()]);
        let mut parts = Vec::new();
        for tier in self.tiers().skip(1) {
            let number = tier.blocks.number;
            let places: Vec<_> = (0..sources.len()).filter(|&at| sources[at].1 == number).collect();
            let blocks: Vec<_> = places.iter().map(|&at| sources[at].0).collect();
            own.index.tiers[number as usize].mark(&blocks);
            parts.push((places, Sources { tier, blocks }));
        }
        // A sleep of this cache waits for the marks.
        own.mark(targets);
        drop(own);
        let _marks = scopeguard::guard((), |()| self.blocks.lock().unmark(targets));

        let (mut restored, mut unused) = (sources, targets.iter().copied());
        for (places, sources) in parts {
            let mut targets: Vec<_> = unused.by_ref().take(places.len()).collect();
            // SAFETY: tiers have one layout, the sources are marked, the targets are nobody's yet.
            unsafe { copy_blocks((sources.tier, &sources.blocks), (self, &mut targets))? };
            for (at, target) in places.into_iter().zip(targets) {
                restored[at].0 = target;
            }
        }
        Ok(restored)
    }
}

/// A batch that is marked in two tiers. Dropping it ends the spill.
struct Spill<'a> {
    from: &'a Store,
    to: &'a Store,
    sources: Vec<u32>,
    targets: Vec<u32>,
    is_copied: bool,
}

impl Drop for Spill<'_> {
    fn drop(&mut self) {
        let upper = self.from.blocks.number as usize;
        self.to.change(|below| {
            for (&source, &target) in self.sources.iter().zip(&self.targets) {
                let above = &mut below.index.tiers[upper];
                above[source].offered = above[source].is_idle();
                above.counts.spills += u64::from(self.is_copied);
                if let Some(node) = above[source].node.filter(|_| self.is_copied) {
                    below.adopt(node, target);
                }
            }
            below.unmark(&self.targets);
            below.index.tiers[upper].unmark(&self.sources);
        });
    }
}

/// Blocks of one tier that are marked for a restore. Dropping them counts as their use.
struct Sources<'a> {
    tier: &'a Store,
    blocks: Vec<u32>,
}

impl Drop for Sources<'_> {
    fn drop(&mut self) {
        self.tier.change(|own| {
            own.unmark(&self.blocks);
            self.blocks.retain(|&block| own[block].is_idle());
            own.touch(&self.blocks);
        });
    }
}
