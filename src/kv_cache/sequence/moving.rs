//! Moving a sequence to another cache, and so to another device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::handle::{Member, Sequence};
use crate::error::{Result, error};
use crate::kv_cache::cache::KvCache;
use crate::kv_cache::index::{Locked, NodeId, Stamp};
use crate::kv_cache::storage::{Owner, Store, copy_blocks};

/// What a moving sequence knows of one of its blocks.
struct Item {
    index: usize,
    source: u32,
    /// `None` if the block is the sequence's alone.
    stamp: Option<Stamp>,
    /// The prefix that it was published as, in the tree of the cache that it moves to.
    node: Option<NodeId>,
}

fn new_stamp() -> Stamp {
    static STAMPS: AtomicU64 = AtomicU64::new(0);
    Stamp::MIN.saturating_add(STAMPS.fetch_add(1, Relaxed))
}

impl Sequence {
    /// Copies the sequence into `cache`, and frees it where it was: a preempted request goes to
    /// the host like this, and comes back the same way. Blocks that `cache` has already are shared
    /// and not copied, so beams that move one by one still share what they did.
    ///
    /// ```
    /// use device_arena::{CpuDevice, KvCache, Pool};
    ///
    /// let open = || KvCache::builder(&Pool::new(CpuDevice::new()?)?, 2, 64).build();
    /// let (fast, roomy) = (open()?, open()?);
    /// let mut sequence = fast.lookup(&[]);
    /// sequence.grow(100)?;
    /// sequence.move_to(&roomy)?;
    /// assert_eq!((fast.stats().live_blocks(), roomy.stats().live_blocks()), (0, 7));
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` unless the caches have equal planes and block tokens. Otherwise
    /// as [`grow`](Self::grow) and [`BlockOf::copy_from`](crate::BlockOf::copy_from). The sequence
    /// is then as it was.
    pub fn move_to(&mut self, cache: &KvCache) -> Result<()> {
        let (from, to) = (self.store.clone(), &cache.0);
        if Arc::ptr_eq(&from, to) {
            return Ok(());
        } else if from.layout != to.layout {
            let (from, to) = (&from.layout, &to.layout);
            return Err(error!(InvalidInput, "cannot move a sequence from {from:?} to {to:?}"));
        }
        from.refuse_capture()?;
        to.refuse_capture()?;
        let mut items = self.items();
        if let Some(member) = self.members().find(|member| member.is_in(&to.blocks)) {
            name_items(&to.blocks.lock(), member, &mut items);
        }
        let found = share_equal(to, &items);
        let missing = items.iter().zip(&found).filter(|(_, found)| found.is_none());
        let sources: Vec<_> = missing.map(|(item, _)| item.source).collect();
        let mut copies = match copy(&from, &sources, to) {
            Ok(copies) => copies.into_iter(),
            Err(error) => {
                to.release(&Vec::from_iter(found.into_iter().flatten()), false);
                return Err(error);
            }
        };

        let blocks: Vec<_> = found.iter().filter_map(|it| it.or_else(|| copies.next())).collect();
        to.change(|there| {
            for (item, &block) in items.iter().zip(&blocks) {
                if let Some(stamp) = item.stamp {
                    there.stamp(block, stamp);
                }
                if let Some(node) = item.node.filter(|_| self.whole_block(item.index).is_some()) {
                    there.attach(node, block);
                }
            }
        });
        self.release(self.table.blocks());
        let kept = self.table.kept();
        self.table.entries[kept].copy_from_slice(&blocks);
        self.join(to);
        Ok(())
    }

    /// Its blocks. Those that others may have are stamped.
    fn items(&self) -> Vec<Item> {
        let (mut own, own_from) = (self.store.blocks.lock(), self.own_from.load(Relaxed));
        let item = |entry| {
            let (index, source) = (self.table.index(entry), self.table.entries[entry]);
            let stamp = (index < own_from).then(|| own.stamp(source, new_stamp()));
            Item { index, source, stamp, node: None }
        };
        self.table.kept().map(item).collect()
    }

    /// Makes `to` its cache, in the same name space.
    fn join(&mut self, to: &Arc<Owner>) {
        if !self.member.is_in(&to.blocks) {
            self.former.retain(|it| it.index.strong_count() > 0);
            let member = match self.former.iter().position(|it| it.is_in(&to.blocks)) {
                Some(at) => self.former.swap_remove(at),
                None => {
                    let name =
                        self.store.blocks.lock().index.prefixes.name(self.member.node).cloned();
                    let root = to.blocks.lock().index.prefixes.open(name.as_deref());
                    Member::new(&to.blocks, root, 0)
                }
            };
            self.former.push(std::mem::replace(&mut self.member, member));
        }
        self.store = to.clone();
    }
}

/// Gives each item its node, as far as the sequence has published it in this tree.
fn name_items(there: &Locked<'_>, member: &Member, items: &mut [Item]) {
    let prefixes = &there.index.prefixes;
    let mut path = prefixes.upward(member.node);
    for item in items.iter_mut().rev().filter(|item| item.index < member.valid) {
        item.node = path.find(|&node| prefixes[node].depth as usize == item.index + 1);
    }
}

/// For each item, a block of `to` with its contents, which gets one more user. Where there is no room
/// for the idle ones among them, only the live ones are given.
fn share_equal(to: &Store, items: &[Item]) -> Vec<Option<u32>> {
    let equal = |there: &Locked<'_>, item: &Item| {
        let by_stamp = item.stamp.and_then(|stamp| there.stamped(stamp));
        by_stamp.or_else(|| there.block_of(item.node?))
    };
    let all = to.change_if_it_fits(|there, terms| {
        let found: Vec<_> = items.iter().map(|item| equal(there, item)).collect();
        to.try_share(there, &Vec::from_iter(found.iter().flatten().copied()), terms)?;
        Ok(found)
    });
    all.unwrap_or_else(|| {
        to.change(|there| {
            let live = |item| equal(there, item).filter(|&block| there[block].users > 0);
            let found: Vec<_> = items.iter().map(live).collect();
            there.share(&Vec::from_iter(found.iter().flatten().copied()));
            found
        })
    })
}

/// New live blocks of `to`, with the contents of a sequence's `sources`.
fn copy(from: &Store, sources: &[u32], to: &Store) -> Result<Vec<u32>> {
    let mut targets = to.acquire(sources.len(), || sources.len())?;
    // SAFETY: the layouts are equal, the targets are nobody's yet, and nobody writes a block that
    // the borrowed sequence has.
    if let Err(error) = unsafe { copy_blocks((from, sources), (to, &mut targets)) } {
        to.release(&targets, false);
        return Err(error);
    }
    Ok(targets)
}
