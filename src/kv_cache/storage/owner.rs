//! The two ways to a [`Store`]: the users', and the lender's.

#![forbid(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;

use super::store::Store;
use crate::error::Result;
use crate::lender::{Borrower, PoolId, Shedding, Ticket, Urge};
use crate::pool::Pool;
use crate::sync::{Backoff, ForkDelay, Lock, Rank};

/// What a cache's handles and sequences share. The last of them waits for the threads that are
/// asking the cache for pages, so that nothing touches its stream or keeps its pool afterwards.
pub struct Owner {
    /// `None` only during the drop.
    store: Option<Arc<Store>>,
    door: Arc<Door>,
    /// The tier that the store spills to.
    _lower: Option<Arc<Owner>>,
    pub pool: Pool,
}

/// What the lender has of a cache. Each thread that comes in holds the store until it goes.
struct Door {
    ticket: Ticket,
    /// `None` once the cache is closing.
    store: Lock<Option<Arc<Store>>>,
    #[cfg(test)]
    visits: std::sync::atomic::AtomicUsize,
}

impl Owner {
    pub fn new(
        pool: Pool,
        lower: Option<Arc<Self>>,
        make: impl FnOnce(Ticket) -> Store,
    ) -> Arc<Self> {
        let door = pool.state().lender.register(pool.state().id, |ticket| Door {
            ticket,
            store: Lock::new(Rank::CacheVisitors, None),
            #[cfg(test)]
            visits: 0.into(),
        });
        let store = Arc::new(make(door.ticket));
        *door.store.lock() = Some(store.clone());
        Arc::new(Self { store: Some(store), door, _lower: lower, pool })
    }

    pub fn store(&self) -> Arc<Store> {
        self.store.clone().expect("the owner is alive")
    }
}

impl Deref for Owner {
    type Target = Store;

    #[inline]
    fn deref(&self) -> &Store {
        self.store.as_ref().expect("the owner is alive")
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Until it has left, requests wait for its pages.
        let _no_fork = ForkDelay::new();
        *self.door.store.lock() = None;
        let (mut shared, mut backoff) = (self.store.take(), Backoff::default());
        while let Some(store) = shared.take() {
            match Arc::try_unwrap(store) {
                Ok(store) => store.leave(),
                Err(store) => {
                    shared = Some(store);
                    backoff.pause();
                }
            }
        }
    }
}

impl Door {
    fn enter(&self) -> Option<Arc<Store>> {
        #[cfg(test)]
        self.visits.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        self.store.lock().clone()
    }
}

impl Borrower for Door {
    fn give_back(&self, _: Urge) -> Result<()> {
        if let Some(store) = self.enter() {
            store.change(|own| store.give_back_spare(own));
        }
        Ok(())
    }

    fn evict(&self, bytes: usize, may_spill: bool) -> bool {
        self.enter().is_some_and(|store| !store.is_asleep() && store.free_pages(bytes, may_spill))
    }

    fn cached(&self) -> (usize, usize) {
        let Some(store) = self.enter() else { return (0, 0) };
        let blocks = store.blocks.lock().idle.len;
        (blocks, blocks * store.stride())
    }

    fn shed(&self, how: Shedding) -> bool {
        self.enter().is_some_and(|store| store.shed(how))
    }

    fn follow_sleep(&self) {
        if let Some(store) = self.enter() {
            store.follow_sleep();
        }
    }

    fn bills_any(&self, pools: &[PoolId]) -> bool {
        self.enter().is_some_and(|store| store.blocks.lock().payers.has_blocks_of(pools))
    }

    #[cfg(any(test, feature = "invariants"))]
    fn check(&self) -> usize {
        let Some(store) = self.enter() else { return 0 };
        let own = store.blocks.lock();
        own.index.check();
        // Another tier may have taken a block's prefix, which changes its age and no more.
        let (report, reported) = (store.report(&own), own.reported);
        assert_eq!(
            (report.claim, report.home, report.oldest.is_some()),
            (reported.claim, reported.home, reported.oldest.is_some())
        );
        store.slab.owned_addresses(&own.slots)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use crate::{CpuDevice, KvCache, Pool};

    #[test]
    fn a_request_among_thousands_of_caches_visits_only_those_that_it_evicts_from() {
        const BLOCK: usize = 64 << 10;
        let pool = Pool::builder(CpuDevice::new().unwrap()).limit(3000 * BLOCK).build().unwrap();
        let fill = |_| {
            let cache = KvCache::builder(&pool, 8, 512).max_blocks(2).build().unwrap();
            let mut sequence = cache.lookup(&[]);
            sequence.grow(16).unwrap();
            sequence.publish(&[1; 16]).unwrap();
            cache
        };
        let caches: Vec<_> = (0..3000).map(fill).collect();
        assert_eq!(pool.available(), 3000 * BLOCK);
        pool.alloc(10 * BLOCK).unwrap();

        for (age, cache) in caches.iter().enumerate() {
            let (visits, idle) = (cache.0.door.visits.load(Relaxed), cache.stats().idle_blocks());
            assert_eq!((visits, idle), if age < 10 { (1, 0) } else { (0, 1) }, "cache {age}");
        }
    }
}
