//! Moving a sequence to another cache, and so to another device.

use std::sync::Arc;

use super::cache::KvCache;
use super::sequence::{Member, Sequence};
use crate::error::{Result, error};

impl Sequence {
    /// Copies the sequence into `cache`, and frees it where it was: a preempted request goes to
    /// the host like this, and comes back the same way. It shares no block afterwards.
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
    /// `InvalidInput` unless the caches have equal planes, token bytes and block tokens. Otherwise
    /// as [`grow`](Self::grow) and [`BlockOf::copy_from`](crate::BlockOf::copy_from). The sequence
    /// is then as it was.
    pub fn move_to(&mut self, cache: &KvCache) -> Result<()> {
        let (from, to) = (self.store.clone(), &cache.0);
        if Arc::ptr_eq(&from, to) {
            return Ok(());
        } else if from.layout != to.layout {
            let (from, to) = (from.layout, to.layout);
            return Err(error!(InvalidInput, "cannot move a sequence from {from:?} to {to:?}"));
        }
        let (kept, all) = (self.kept(), 0..to.layout.block_bytes());
        from.refuse_capture().and(to.refuse_capture())?;
        let new = to.acquire(kept.len(), || kept.len())?;
        for (&target, &source) in new.iter().zip(&self.table[kept.clone()]) {
            // SAFETY: the new block is nobody's yet, and nobody writes one that this sequence has.
            let (mut target, source) =
                unsafe { (to.part_mut(target, all.clone()), from.part(source, all.clone())) };
            target.copy_from(&source).inspect_err(|_| to.change(|it| it.release(&new, false)))?;
        }
        from.change(|blocks| blocks.release(&self.table[kept.clone()], self.returning));
        self.table[kept.clone()].copy_from_slice(&new);
        *self.own_from.get_mut() = kept.start;

        self.former.retain(|it| it.store.strong_count() > 0);
        let member = match self.former.iter().position(|it| it.store.as_ptr() == Arc::as_ptr(to)) {
            Some(at) => self.former.swap_remove(at),
            None => {
                let name = from.blocks.lock().prefixes.name(self.member.root).cloned();
                let root = to.blocks.lock().prefixes.join_or_none(name.as_deref());
                Member { store: Arc::downgrade(to), root }
            }
        };
        self.store = to.clone();
        self.former.push(std::mem::replace(&mut self.member, member));
        Ok(())
    }
}
