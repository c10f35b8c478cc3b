//! Freeing whole pages for the pool, where several blocks share each page.
//!
//! The oldest blocks lie all over the cache, so evicting them leaves holes and frees few pages. The
//! idle blocks of the last pages are therefore moved into those holes. No table has an idle block,
//! so nobody can tell, and a tenth of the memory costs a tenth of the prefixes.
//!
//! ```text
//!  at first   [ a x b ][ L x c ][ d e x ]     three pages; x is oldest, L is live
//!  evicted    [ a _ b ][ L _ c ][ d e _ ]
//!  packed     [ a d b ][ L e c ]
//! ```
//!
//! All of this runs on the thread that has the pool's turn.

use std::ops::Range;

use super::copy::copy_blocks;
use super::store::Store;
use crate::device::Stream;
use crate::error::Result;
use crate::sync::Pace;

/// Evicting takes so many bytes, or one block, before it lets lookups in.
const BYTES_AT_ONCE: usize = 8 << 20;
const BLOCKS_AT_ONCE: usize = 256;

impl Store {
    /// Gives the pool about `bytes`. False if there was nothing to evict or to move.
    pub(super) fn free_pages(&self, bytes: usize) -> Result<bool> {
        let (mut left, mut any) = (bytes, false);
        while left > 0 {
            let packed = self.pack(left)?;
            (left, any) = (left.saturating_sub(packed), any || packed > 0);
            let Some(freed) = self.evict_blocks(left.div_ceil(self.stride()))? else { break };
            (left, any) = (left.saturating_sub(freed), true);
        }
        Ok(any)
    }

    /// Evicts the oldest `count` blocks, and gives the bytes of the pages that this frees. `None` if
    /// no block went.
    fn evict_blocks(&self, mut count: usize) -> Result<Option<usize>> {
        let at_once = (BYTES_AT_ONCE / self.stride()).clamp(1, BLOCKS_AT_ONCE);
        let (mut freed, mut pace) = (None, Pace::new());
        while count > 0 {
            self.spill_for(count.min(at_once));
            let taken = self.blocks.lock().surrender(count.min(at_once));
            if taken.is_empty() {
                break;
            }
            count -= taken.len();
            *freed.get_or_insert(0) += self.unback(taken)?;
            pace.between_turns();
        }
        Ok(freed)
    }

    /// Empties pages from the last one down, until `bytes` are free or the holes are used up. Gives
    /// the bytes that it freed.
    fn pack(&self, bytes: usize) -> Result<usize> {
        let (mut freed, mut pace) = (0, Pace::new());
        let (mut pages, mut first_hole) = (self.slab.shared_pages(), 0);
        while freed < bytes
            && let Some(page) = pages.next()
        {
            pace.between_turns();
            let Some(sources) = self.blocks.lock().begin_move(page.clone()) else { continue };
            match self.move_out(&sources, page, &mut first_hole) {
                Ok(unused) => freed += self.unback(unused)?,
                Err(unused) => return Ok(freed + self.unback(unused)?),
            }
        }
        Ok(freed)
    }

    /// Moves the marked `sources` to holes outside `page`. Either way it gives the slots that are
    /// now unused; as an error, if holes are lacking or the copy failed.
    fn move_out(
        &self,
        sources: &[u32],
        page: Range<u32>,
        first_hole: &mut usize,
    ) -> Result<Vec<u32>, Vec<u32>> {
        let marks = scopeguard::guard((), |()| self.blocks.lock().end_copy(sources));
        let mut targets = self.slab.back_holes(sources.len(), page, first_hole).ok_or(Vec::new())?;
        // SAFETY: the sources are marked, and nobody else knows of the targets.
        let copied = unsafe { copy_blocks((self, sources), (self, &mut targets)) };
        // The next lookup may find a target, and launch on any stream.
        let mut own = self.streams.iter().map(|streams| &streams.own);
        if copied.and_then(|()| own.try_for_each(Stream::synchronize)).is_err() {
            return Err(targets);
        }
        scopeguard::ScopeGuard::into_inner(marks);
        let mut blocks = self.blocks.lock();
        blocks.end_copy(sources);
        Ok(sources.iter().zip(targets).map(|(&from, to)| blocks.relocate(from, to)).collect())
    }
}
