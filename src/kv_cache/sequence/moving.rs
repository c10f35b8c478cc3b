//! Moving a sequence to another cache, and so to another device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::handle::{Member, Sequence};
use crate::error::{Result, error};
use crate::kv_cache::cache::KvCache;
use crate::kv_cache::index::{Locked, NodeId, Stamp};
use crate::kv_cache::storage::{Owner, Payer, Store, copy_blocks};

/// What a moving sequence knows of one of its blocks.
struct Item {
    index: usize,
    source: u32,
    /// `None` if the block is the sequence's alone.
    stamp: Option<Stamp>,
    /// The prefix that it was published as, in the tree of the cache that it moves to.
    node: Option<NodeId>,
}

pub(super) fn new_stamp() -> Stamp {
    static STAMPS: AtomicU64 = AtomicU64::new(0);
    Stamp::MIN.saturating_add(STAMPS.fetch_add(1, Relaxed))
}

impl Sequence {
    /// Copies the sequence into `cache`, and frees it where it was: a preempted request goes to
    /// the host like this, and comes back the same way. Blocks that `cache` has already are shared
    /// and not copied, so beams that move one by one still share what they did.
    ///
    /// It gives up the room that it was admitted with. It still counts against its request in any
    /// cache whose pool has that request within it.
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
    /// `InvalidInput` unless the caches have equal planes and block tokens, or if the sequence has
    /// forgotten tokens that `cache` keeps for good. Otherwise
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
        let first = self.table.first.max(to.window.first);
        let has_lost_any = self.table.forgotten > 0 || self.forgotten.written_from > 0;
        if first > self.table.first && self.start > 0 && has_lost_any {
            return Err(error!(
                InvalidInput,
                "cannot move {self:?}: it has forgotten tokens that the other cache keeps for good"
            ));
        }
        self.request.iter().try_for_each(|request| request.sleep.check())?;
        for store in [&from, to] {
            store.check_awake()?;
            store.refuse_capture()?;
        }
        let (mut items, is_whole) = (self.items(), !self.is_discarded());
        if let Some(member) = self.members().find(|it| is_whole && it.is_in(&to.blocks)) {
            name_items(&to.blocks.lock(), member, &mut items);
        }
        let payer = to.change(|there| to.join(there, self.request.as_ref()));
        let found = share_equal(to, &payer, &items);
        let missing = items.iter().zip(&found).filter(|(_, found)| found.is_none());
        let sources: Vec<_> = missing.map(|(item, _)| item.source).collect();
        let mut copies = match copy(&from, &sources, to, &payer) {
            Ok(copies) => copies.into_iter(),
            Err(error) => {
                let found = Vec::from_iter(found.into_iter().flatten());
                to.release_and(&found, false, |there| there.payers.leave(payer.id));
                return Err(error.final_unless(to.could_fit(&payer, items.len())));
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
        self.leave_cache();
        (self.table.entries, self.table.first, self.payer) = (blocks, first, payer);
        if self.start <= self.kept_for_good() {
            self.start = 0;
        }
        self.discards = is_whole.then(|| to.discards());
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
        (0..self.table.entries.len()).map(item).collect()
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
fn share_equal(to: &Store, payer: &Payer, items: &[Item]) -> Vec<Option<u32>> {
    let share = |least_users| {
        to.change_if_it_fits(|there, terms| {
            let equal = |item: &Item| {
                let by_stamp = item.stamp.and_then(|stamp| there.stamped(stamp));
                let by_stamp = by_stamp.filter(|&block| !there[block].is_unused());
                let block = by_stamp.or_else(|| there.block_of(item.node?))?;
                (there[block].users >= least_users).then_some(block)
            };
            let found: Vec<_> = items.iter().map(equal).collect();
            to.try_share(there, &Vec::from_iter(found.iter().flatten().copied()), payer, terms)?;
            Ok(found)
        })
    };
    share(0).or_else(|| share(1)).unwrap_or_else(|| vec![None; items.len()])
}

/// New live blocks of `to`, with the contents of a sequence's `sources`.
fn copy(from: &Store, sources: &[u32], to: &Store, payer: &Payer) -> Result<Vec<u32>> {
    let mut targets = to.acquire(payer, sources.len(), || sources.len())?;
    // SAFETY: the layouts are equal, the targets are nobody's yet, and nobody writes a block that
    // the borrowed sequence has.
    if let Err(error) = unsafe { copy_blocks((from, sources), (to, &mut targets)) } {
        to.release(&targets, false);
        return Err(error);
    }
    Ok(targets)
}
