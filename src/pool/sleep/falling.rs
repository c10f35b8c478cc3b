//! Saving the pages of pools that are marked as asleep, and releasing them.

use std::sync::Arc;

use super::batches::{Batch, batches, overlap, pieces};
use super::saved::{Nap, Saved, save};
use crate::error::Result;
use crate::lender::{Contents, Token, Transit};
use crate::pool::PoolState;
use crate::range_set::RangeSet;

/// Leaves the pools of `transit` with no memory and no room, and counts the bytes that are `saved`.
/// After an error each page has its memory, or its contents elsewhere.
///
/// # Safety
/// Nothing uses their blocks, and all queued work on those has finished.
pub unsafe fn put_away(
    pool: &PoolState,
    transit: &Transit<'_>,
    nap: &Nap,
    saved: &mut usize,
) -> Result<()> {
    let (lender, page) = (&*pool.lender, pool.lender.page());
    transit.collect();
    let pages = transit.pages();
    let mut blank = RangeSet::default();
    match nap.shelf {
        Some(_) => transit.each_borrower(|borrower| blank.extend(borrower.unused_pages())),
        None => blank.extend(pages.values().flat_map(RangeSet::iter)),
    }
    lender.with(|state| {
        for run in pages.values().flat_map(RangeSet::iter).flat_map(|run| blank.present(run)) {
            state.sleep.set_contents(run, Some(Contents::Zeros));
        }
    });
    lender.release_free_pages()?;
    // The room is kept until the end, so that a failure can be undone, unless the copies need it.
    if nap.shelf_beside(pool).is_some() {
        transit.park();
    }

    let prepare = |batch: Batch| {
        let Some(shelf) = &nap.shelf else { return Ok((batch, Vec::new())) };
        let mut unsaved = batch.pages.clone();
        for run in batch.pages.iter() {
            for (part, _) in lender.with(|state| state.sleep.contents(&run)) {
                unsaved.remove(part);
            }
        }
        let copies = unsaved.iter().flat_map(|run| pieces(run, page));
        let copies = copies.map(|piece| Saved::new(shelf, piece)).collect::<Result<_>>()?;
        Ok((batch, copies))
    };
    // SAFETY: pages whose contents are in place have memory, which the transit keeps theirs.
    let copy = |(_, copies): &mut (Batch, Vec<Saved>)| unsafe { save(lender.device(), copies) };
    let finish = |(batch, copies): (Batch, Vec<Saved>)| {
        lender.with(|state| {
            for copy in copies {
                let pages = copy.pages();
                *saved += pages.len();
                state.sleep.set_contents(pages, Some(Contents::Saved(Token(Arc::new(copy)))));
            }
        });
        transit.release(batch.pool, &batch.pages)
    };
    overlap(batches(&pages, page), prepare, copy, finish)?;
    transit.seal();
    transit.park();
    Ok(())
}
