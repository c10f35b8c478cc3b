//! The entries, in a table that threads read without meeting.
//!
//! One lock for all readers would send its cache line from core to core on every hit. Here each
//! thread reads through one of several *seats*, each with a lock and a reference to the table. A
//! writer takes all the locks and all the references.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::entry::Entry;

const SEATS: usize = 16;

#[derive(Default)]
pub(super) struct Table<S = foldhash::fast::RandomState>(Box<[Padded<S>; SEATS]>);

/// Two cache lines, which processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Padded<S>(Mutex<Seat<S>>);

#[derive(Default)]
struct Seat<S> {
    /// `None` until the first write.
    slots: Option<Arc<HashSet<Slot, S>>>,
    hits: u64,
}

/// Found by its descriptor.
struct Slot {
    entry: Arc<Entry>,
    /// The number of misses before the last use: a clock that hits need only read.
    used: AtomicU64,
}

impl Slot {
    #[inline]
    fn words(&self) -> &[i64] {
        self.entry.shape.descriptor()
    }

    /// During a write, an entry that nobody holds cannot come to be held.
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.entry) > 1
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

        let Seat { slots, hits } = &mut *self.0[SEAT.with(|seat| seat % SEATS)].0.lock();
        let slot = slots.as_ref()?.get(words)?;
        if slot.used.load(Relaxed) != now {
            slot.used.store(now, Relaxed);
        }
        *hits += 1;
        Some(slot.entry.clone())
    }

    fn write<R>(&self, change: impl FnOnce(&mut HashSet<Slot, S>) -> R) -> R {
        let mut seats = self.0.each_ref().map(|seat| seat.0.lock());
        let last = seats.iter_mut().filter_map(|seat| seat.slots.take()).last();
        let mut slots = last.and_then(Arc::into_inner).unwrap_or_default();
        let result = change(&mut slots);
        let slots = Arc::new(slots);
        seats.iter_mut().for_each(|seat| seat.slots = Some(slots.clone()));
        result
    }

    pub fn insert(&self, entry: Arc<Entry>, now: u64) {
        self.write(|slots| slots.insert(Slot { entry, used: now.into() }));
    }

    pub fn hits(&self) -> u64 {
        self.0.iter().map(|seat| seat.0.lock().hits).sum()
    }

    pub fn held(&self) -> Vec<Arc<Entry>> {
        self.write(|slots| {
            slots.iter().filter(|slot| slot.is_held()).map(|slot| slot.entry.clone()).collect()
        })
    }

    /// Takes out the entries that nobody holds, but for the `keep` that were used last, and counts
    /// the held ones afresh.
    pub fn sweep(&self, keep: usize) -> Vec<Arc<Entry>> {
        self.write(|slots| {
            let idle = slots.extract_if(|slot| {
                let held = slot.is_held();
                slot.entry.count(held);
                !held
            });
            let mut idle: Vec<_> = idle.collect();
            idle.sort_unstable_by_key(|slot| slot.used.load(Relaxed));
            slots.extend(idle.drain(idle.len().saturating_sub(keep)..));
            idle.into_iter().map(|slot| slot.entry).collect()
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
                let (block, counted, held) = (pool.alloc(8).unwrap(), false.into(), Arc::default());
                table.insert(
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
                assert_eq!(table.get(shape.descriptor(), 0).unwrap().shape, shape);
            }
        };
        std::thread::scope(|threads| {
            (1..=4).for_each(|thread| drop(threads.spawn(move || work(thread))))
        });
        assert_eq!(table.sweep(10).len(), 190);
    }
}
