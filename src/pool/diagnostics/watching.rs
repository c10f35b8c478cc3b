//! Following a pool's pages, for an engine that keeps figures and snapshots of its own.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Result, error};
use crate::lender::{Change, State, Watcher};
use crate::pool::Pool;
use crate::range_set::RangeSet;

impl Pool {
    /// Sets the one watcher of this pool and its descendants. It gets each change with its range of
    /// offsets, and first hears of the pages that are held already.
    ///
    /// It runs on any thread, with the pool's locks taken. If it uses the pool or drops one of its
    /// blocks, the process hangs or aborts. A panic in it does not reach the pool. It is kept until
    /// it is replaced, or the pool and its last block are gone.
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool, pool::Change};
    ///
    /// let pool = Pool::new(CpuDevice::new()?)?;
    /// let (sender, changes) = std::sync::mpsc::channel();
    /// pool.watch(move |change, _offsets| _ = sender.send(change))?;
    /// drop(pool.alloc(100)?);
    /// pool.trim()?;
    /// assert_eq!(Vec::from_iter(changes.try_iter()), [Change::Committed, Change::Released]);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for a child pool.
    pub fn watch(&self, watcher: impl Fn(Change, Range<usize>) + Send + 'static) -> Result<()> {
        // A panic would leave the pool between a system call and its record of that call.
        let contained = move |change, range| {
            let _ = catch_unwind(AssertUnwindSafe(|| watcher(change, range)));
        };
        self.set_watcher(Some(Box::new(contained)))
    }

    /// Drops the [watcher](Self::watch), which is not called after this returns.
    ///
    /// # Errors
    /// `InvalidInput` for a child pool.
    pub fn unwatch(&self) -> Result<()> {
        self.set_watcher(None)
    }

    fn set_watcher(&self, watcher: Option<Watcher>) -> Result<()> {
        if !self.state().is_root() {
            return Err(error!(InvalidInput, "a child pool cannot be watched"));
        }
        drop(self.state().lender.watch.replace(watcher));
        Ok(())
    }

    /// The offsets of each run of pages that the pool holds, from the lowest. For a child, those are
    /// the pages that serve its own blocks, other than growable ones and a KV cache's.
    pub fn held_pages(&self) -> Vec<Range<usize>> {
        if self.state().is_root() {
            return self.state().lender.watch.held().iter().collect();
        }
        let mut pages = RangeSet::default();
        for heap in self.core.heaps.all() {
            pages.extend(heap.state.lock().index.addresses());
        }
        let present = |state: &mut State| {
            pages.iter().flat_map(|pages| state.sleep.absent.missing(&pages)).collect()
        };
        self.within_capacity(self.state().lender.with(present))
    }

    /// The same for the pages that would [sleep](Self::sleep) with it: those of its blocks, its KV
    /// caches and its descendants, unless they are asleep already.
    pub fn awake_pages(&self) -> Vec<Range<usize>> {
        let pool = self.state();
        self.within_capacity(pool.lender.with(|state| state.awake_pages(pool.id)))
    }

    /// The same for the pages of every sleeping pool in its family. With these an engine can tell
    /// which of its own objects are asleep.
    pub fn sleeping_pages(&self) -> Vec<Range<usize>> {
        self.within_capacity(self.state().lender.with(|state| state.sleep.pages()))
    }

    /// The device's capacity may cut the last page short.
    fn within_capacity(&self, pages: RangeSet) -> Vec<Range<usize>> {
        pages.present(0..self.state().lender.device().capacity()).collect()
    }
}
