//! The entries, in a table that threads can read without slowing each other.
//!
//! Even a reader writes to a lock, so one lock for all would send its cache line from core to core on
//! every hit. Here there are 16 *seats*, each with its own lock and its own reference to the table. A
//! reader takes only its thread's seat. A writer takes them all, and so has the table to itself.
//!
//! `crossbeam-utils`' `ShardedLock` has the same idea, but a forked child can find it locked for
//! ever, and its reads take one more atomic operation. `benches/shape_cache.rs` has both.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::entry::Entry;
use crate::sync::{Lock, Rank};

const SEATS: usize = 16;

pub(super) struct Table<S = foldhash::fast::RandomState>([Lock<Seat<S>>; SEATS]);

impl<S: Default> Default for Table<S> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Lock::new(Rank::ShapeTable, Seat::default())))
    }
}

#[derive(Default)]
struct Seat<S> {
    /// `None` until the first write.
    slots: Option<Arc<HashSet<Slot, S>>>,
    hits: u64,
}

/// Found by its descriptor.
struct Slot(Arc<Entry>);

impl Slot {
    #[inline]
    fn words(&self) -> &[i64] {
        self.0.shape.descriptor()
    }
}

impl Borrow<[i64]> for Slot {
    #[inline]
    fn borrow(&self) -> &[i64] {
        self.words()
    }
}

impl Hash for Slot {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.words().hash(state);
    }
}

impl PartialEq for Slot {
    fn eq(&self, other: &Self) -> bool {
        self.words() == other.words()
    }
}

impl Eq for Slot {}

#[expect(clippy::mutable_key_type, reason = "what changes in a slot is not part of its key")]
impl<S: BuildHasher + Default> Table<S> {
    #[inline]
    pub fn get(&self, words: &[i64], now: u64) -> Option<Arc<Entry>> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SEAT: usize = THREADS.fetch_add(1, Relaxed));

        let Seat { slots, hits } = &mut *self.0[SEAT.with(|seat| seat % SEATS)].lock();
        let Slot(entry) = slots.as_ref()?.get(words)?;
        if entry.used.load(Relaxed) != now {
            entry.used.store(now, Relaxed);
        }
        *hits += 1;
        Some(entry.clone())
    }

    fn write<R>(&self, change: impl FnOnce(&mut HashSet<Slot, S>) -> R) -> R {
        let mut seats = self.0.each_ref().map(|seat| seat.lock());
        let last = seats.iter_mut().filter_map(|seat| seat.slots.take()).last();
        let mut slots = last.and_then(Arc::into_inner).unwrap_or_default();
        let result = change(&mut slots);
        let slots = Arc::new(slots);
        seats.iter_mut().for_each(|seat| seat.slots = Some(slots.clone()));
        result
    }

    pub fn insert(&self, entry: Arc<Entry>) {
        self.write(|slots| slots.insert(Slot(entry)));
    }

    pub fn hits(&self) -> u64 {
        self.0.iter().map(|seat| seat.lock().hits).sum()
    }

    /// Every entry, without counting as a use.
    pub fn entries(&self) -> Vec<Weak<Entry>> {
        self.write(|slots| slots.iter().map(|slot| Arc::downgrade(&slot.0)).collect())
    }

    /// Takes the idle `candidates` out of the table, but for the `keep` that were used last. Only
    /// those stay candidates.
    pub fn sweep(&self, candidates: &mut Vec<Weak<Entry>>, keep: usize) -> Vec<Arc<Entry>> {
        self.write(|slots| {
            let mut idle = Vec::new();
            for entry in candidates.drain(..).filter_map(|entry| entry.upgrade()) {
                // One reference is this one and one is the table's. During a write, an idle entry
                // cannot come into use.
                let is_idle = Arc::strong_count(&entry) == 2;
                entry.is_candidate.store(is_idle, Relaxed);
                idle.extend(is_idle.then_some(entry));
            }
            idle.sort_unstable_by_key(|entry| entry.used.load(Relaxed));
            let kept = idle.drain(idle.len().saturating_sub(keep)..);
            candidates.extend(kept.map(|entry| Arc::downgrade(&entry)));
            for entry in &idle {
                let removed = slots.remove(entry.shape.descriptor());
                debug_assert!(removed, "a candidate is in the table, and is listed once");
            }
            // Listing the entries takes time in proportion to the capacity.
            if slots.capacity() / 8 > slots.len() + keep {
                slots.shrink_to_fit();
            }
            idle
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CpuDevice, DType, Pool, Shape};

    #[derive(Default)]
    struct Colliding;

    impl Hasher for Colliding {
        fn write(&mut self, _: &[u8]) {}

        fn finish(&self) -> u64 {
            7
        }
    }

    #[test]
    fn threads_whose_hashes_collide_each_get_their_own_shape() {
        let (table, pool) = (
            Table::<std::hash::BuildHasherDefault<Colliding>>::default(),
            Pool::new(CpuDevice::new().unwrap()).unwrap(),
        );
        let work = |thread| {
            let shapes = (0..50).map(|n| Shape::new(DType::F32, &[thread, n]).unwrap());
            for shape in shapes.clone() {
                assert!(table.get(shape.descriptor(), 0).is_none());
                table.insert(Arc::new(Entry {
                    shape,
                    block: pool.alloc(8).unwrap(),
                    backtrace: None,
                    used: 0.into(),
                    is_candidate: false.into(),
                    candidates: Arc::new(Lock::new(Rank::ShapeCandidates, Vec::new())),
                    unread: false.into(),
                }));
            }
            for shape in shapes {
                assert_eq!(table.get(shape.descriptor(), 0).unwrap().shape, shape);
            }
        };
        std::thread::scope(|threads| {
            (1..=4).for_each(|thread| drop(threads.spawn(move || work(thread))))
        });
        assert_eq!(table.sweep(&mut table.entries(), 10).len(), 190);
    }
}
