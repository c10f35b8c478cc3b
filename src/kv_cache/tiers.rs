//! Spilling blocks to a lower tier before they are evicted, and restoring them on a hit.
//!
//! Both are copies that give a prefix one more replica. The replica that was copied stays, so a
//! block that is restored and evicted again is not copied a second time. Neither is ever an error:
//! what cannot be copied is merely not cached.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::copy::copy_blocks;
use super::index::Locked;
use super::prefixes::NodeId;
use super::store::{Purpose, Store};
use crate::error::Result;
use crate::sync::{Backoff, ForkDelay, emit};

/// A batch of spilled blocks has at most so many bytes, unless one block has more, and so many
/// blocks.
const BATCH_BYTES: usize = 32 << 20;
const BATCH_BLOCKS: usize = 256;
/// On a GPU each batch ends in a wait for the stream. So up to one in this many idle blocks is
/// spilled ahead of its eviction, and most evictions wait for nothing.
const AHEAD: usize = 8;
/// How long a batch waits, in all, for the turn of the lower tier's pool. The thread that has that
/// turn may be waiting for this one. After that the batch only takes the place of older blocks.
const SPILL_WAIT: Duration = Duration::from_millis(100);

thread_local! {
    /// Whether this thread is spilling. Others may then be waiting for it, so it waits for no other
    /// spill, nor for its own if the lower tier's pool asks the upper tier for memory.
    static SPILLING: Cell<bool> = const { Cell::new(false) };
}

impl Store {
    /// Evicts idle blocks until `count` are spare or none is left, and spills them first.
    pub(super) fn spill_for(&self, count: usize) {
        let Some(lower) = &self.lower else { return };
        let (_fork, mut backoff) = (ForkDelay::new(), Backoff::default());
        loop {
            let mut own = self.blocks.lock();
            let next = own.evict_for(count);
            if next.is_some_and(|block| !own[block].being_copied) {
                let batch = self.next_batch(&mut own, count);
                drop(own);
                self.spill(lower, &batch);
            } else if own.spare().len() < count && own.is_copying() && !SPILLING.get() {
                drop(own);
                backoff.pause();
            } else {
                return;
            }
        }
    }

    /// Chooses the blocks to spill next, and marks them as being copied.
    fn next_batch(&self, own: &mut Locked<'_>, count: usize) -> Vec<u32> {
        let ahead = if self.streams.is_some() { own.idle.len / AHEAD } else { 0 };
        let most = (BATCH_BYTES / self.stride()).clamp(1, BATCH_BLOCKS);
        let victims = own.victims().take((count - own.spare().len()).max(ahead).min(most));
        let batch: Vec<_> =
            victims.filter(|&block| own.must_spill(block) && !own[block].being_copied).collect();
        own.begin_copy(&batch);
        batch
    }

    fn spill(&self, lower: &Store, batch: &[u32]) {
        let _end = scopeguard::guard(SPILLING.replace(true), |was_spilling| {
            SPILLING.set(was_spilling);
            let mut own = self.blocks.lock();
            batch.iter().for_each(|&block| own[block].offered = own[block].is_idle());
            own.end_copy(batch);
        });
        // A small lower tier takes the batch in parts, and evicts or spills one for the next.
        let (mut rest, deadline) = (batch, Instant::now() + SPILL_WAIT);
        while !rest.is_empty() {
            match self.spill_some(lower, rest, deadline) {
                Ok(0) => return,
                Ok(count) => rest = &rest[count..],
                Err(error) => {
                    return emit(move || tracing::warn!(%error, "cannot spill KV blocks"));
                }
            }
        }
    }

    /// Spills the first of these marked blocks, as many as `lower` has room for. Gives that number.
    fn spill_some(&self, lower: &Store, sources: &[u32], deadline: Instant) -> Result<usize> {
        let mut targets = lower.acquire_some(sources.len(), Purpose::Spill(deadline));
        let sources = &sources[..targets.len()];
        // SAFETY: tiers have one layout, the sources are marked, and the targets are nobody's yet.
        let copied = unsafe { copy_blocks((self, sources), (lower, &mut targets)) };
        lower.change(|below| {
            for (&source, &target) in sources.iter().zip(&targets).filter(|_| copied.is_ok()) {
                let own = &mut below.index.tiers[self.blocks.number as usize];
                own.counts.spills += 1;
                own[source].node.inspect(|&node| below.attach(node, target));
            }
            targets.reverse();
            below.release(&targets, false);
        });
        copied.map(|()| sources.len())
    }

    /// Copies the first few of `nodes` up from the lower tiers: all of them, if there is room.
    /// Gives each one's new block, which is live, and the tier that it came from. The nodes are in
    /// the order of one pinned path.
    pub(super) fn restore(&self, nodes: &[NodeId]) -> Vec<(u32, u32)> {
        // The sources are live meanwhile, or making room for the targets could evict them.
        let tiers = std::iter::successors(self.lower.as_deref(), |tier| tier.lower.as_deref());
        let mut missing: Vec<usize> = (0..nodes.len()).collect();
        let find = |tier: &Store| {
            let (mut places, mut sources) = (Vec::new(), Vec::new());
            tier.change(|below| {
                missing.retain(|&at| {
                    let found = below.block_of(nodes[at]).inspect(|&block| sources.push(block));
                    found.inspect(|_| places.push(at)).is_none()
                });
                below.share(&sources);
            });
            (places, sources)
        };
        let found: Vec<_> = tiers.clone().map(find).collect();

        let count = missing.first().copied().unwrap_or(nodes.len());
        let targets = self.acquire_some(count, Purpose::Restore);
        let (mut restored, mut unused) = (vec![(0, 0); targets.len()], targets.into_iter());
        let mut copied = Ok(());
        for (tier, (places, sources)) in tiers.zip(found) {
            let count = places.partition_point(|&at| at < restored.len());
            let mut targets: Vec<_> = unused.by_ref().take(count).collect();
            // SAFETY: tiers have one layout, the sources are shared, the targets are nobody's yet.
            let copy = |()| unsafe { copy_blocks((tier, &sources[..count]), (self, &mut targets)) };
            copied = copied.and_then(copy);
            for (at, target) in places.into_iter().zip(targets) {
                restored[at] = (target, tier.blocks.number);
            }
            tier.change(|below| below.release(&sources, false));
        }
        let blocks: Vec<_> = restored.iter().map(|&(block, _)| block).collect();
        if let Err(error) = copied {
            self.change(|own| own.release(&blocks, false));
            tracing::warn!(%error, "cannot restore KV blocks: the lookup finds less");
            return Vec::new();
        }
        let mut own = self.blocks.lock();
        nodes.iter().zip(blocks).for_each(|(&node, block)| own.attach(node, block));
        restored
    }
}
