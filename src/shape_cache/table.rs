//! The entries, in shards so that threads seldom meet.

use std::sync::Arc;

use hashbrown::HashTable;
use parking_lot::Mutex;

use super::entry::Entry;

const SHARDS: usize = 32;

pub(super) struct Table(Box<[Padded; SHARDS]>);

/// Two cache lines, which processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Padded(Mutex<Shard>);

#[derive(Default)]
struct Shard {
    slots: HashTable<Slot>,
    hits: u64,
}

struct Slot {
    hash: u64,
    /// The number of misses before the last use: a clock that hits need only read.
    used: u64,
    entry: Arc<Entry>,
}

impl Slot {
    /// Under the shard's lock, an entry that nobody holds cannot come to be held.
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.entry) > 1
    }
}

impl Table {
    pub fn new() -> Self {
        Self(Box::default())
    }

    /// A shard's table uses the lowest and the highest bits of a hash.
    #[inline]
    fn shard(&self, hash: u64) -> &Mutex<Shard> {
        &self.0[(hash >> 32) as usize % SHARDS].0
    }

    #[inline]
    pub fn get(&self, hash: u64, words: &[i64], now: u64) -> Option<Arc<Entry>> {
        let Shard { slots, hits } = &mut *self.shard(hash).lock();
        let slot = slots.find_mut(hash, |slot| slot.entry.shape.descriptor() == words)?;
        slot.used = now;
        *hits += 1;
        Some(slot.entry.clone())
    }

    /// No equal entry is in the table.
    pub fn insert(&self, hash: u64, entry: Arc<Entry>, now: u64) {
        let slot = Slot { hash, used: now, entry };
        self.shard(hash).lock().slots.insert_unique(hash, slot, |slot| slot.hash);
    }

    pub fn hits(&self) -> u64 {
        self.0.iter().map(|shard| shard.0.lock().hits).sum()
    }

    pub fn held(&self) -> Vec<Arc<Entry>> {
        let mut held = Vec::new();
        self.for_each(|slot| held.extend(slot.is_held().then(|| slot.entry.clone())));
        held
    }

    /// Takes out the entries that nobody holds, but for the `keep` that were used last, and counts
    /// the held ones afresh.
    pub fn sweep(&self, keep: usize) -> Vec<Arc<Entry>> {
        let mut idle = Vec::new();
        self.for_each(|slot| {
            let held = slot.is_held();
            slot.entry.count(held);
            idle.extend((!held).then_some((slot.used, slot.hash, Arc::as_ptr(&slot.entry))));
        });
        idle.sort_unstable();
        idle.truncate(idle.len().saturating_sub(keep));
        let take = |(_, hash, entry)| {
            let mut shard = self.shard(hash).lock();
            let same = |slot: &Slot| Arc::as_ptr(&slot.entry) == entry && !slot.is_held();
            Some(shard.slots.find_entry(hash, same).ok()?.remove().0.entry)
        };
        idle.into_iter().filter_map(take).collect()
    }

    fn for_each(&self, mut visit: impl FnMut(&Slot)) {
        self.0.iter().for_each(|shard| shard.0.lock().slots.iter().for_each(&mut visit));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CpuDevice, DType, Pool, Shape};

    #[test]
    fn threads_whose_hashes_collide_each_get_their_own_shape() {
        let (table, pool) = (Table::new(), Pool::new(CpuDevice::new().unwrap()).unwrap());
        let work = |thread| {
            let shapes = (0..50).map(|n| Shape::new(DType::F32, &[thread, n]).unwrap());
            for shape in shapes.clone() {
                assert!(table.get(7, shape.descriptor(), 0).is_none());
                let (block, counted, held) = (pool.alloc(8).unwrap(), false.into(), Arc::default());
                table.insert(
                    7,
                    Arc::new(Entry {
                        shape,
                        block,
                        backtrace: None,
                        counted,
                        held,
                        unread: false.into(),
                    }),
                    0,
                );
            }
            for shape in shapes {
                assert_eq!(table.get(7, shape.descriptor(), 0).unwrap().shape, shape);
            }
        };
        std::thread::scope(|threads| {
            (1..=4).for_each(|thread| drop(threads.spawn(move || work(thread))))
        });
        assert_eq!(table.sweep(10).len(), 190);
    }
}
