//! Marking pools as asleep, saving their pages, and releasing those.

use std::sync::Arc;

use super::batches::{Batch, batches, overlap, pieces};
use super::captures::between_captures;
use super::saved::{Nap, Saved, save};
use super::waking::{bring_back, take_room};
use crate::error::Result;
use crate::lender::{Arrival, Contents, Shedding, Token, Transit};
use crate::pool::{Hooks, PoolState};
use crate::range_set::RangeSet;

/// Puts the pools of `transit` to sleep in the nap `token`, and gives the bytes that were saved. After
/// an error it wakes them again if it can, unless their contents may be gone.
///
/// # Safety
/// Nothing uses their blocks.
pub unsafe fn fall(pool: &PoolState, transit: &mut Transit<'_>, token: &Token) -> Result<usize> {
    let nap = Nap::of(token);
    let earlier = pool.lender.with(|state| state.sleep.nap(pool.id).cloned());
    transit.mark_asleep(token);
    let undo = |transit: &Transit<'_>| {
        if let Ok(_room) = take_room(pool, transit, nap, (Arrival::RUNNING, Hooks::none())) {
            // The first error is the one to give.
            let _ = between_captures(|| bring_back(pool, transit));
        }
    };
    // Descendants that had woken first are to wake with this pool again.
    let rejoin = |transit: &mut Transit<'_>| earlier.iter().for_each(|it| transit.merge(it, token));

    // Meanwhile a waiter may have been admitted, or a spill queued to one of the caches.
    let wait = || between_captures(|| pool.lender.device().synchronize());
    if let Err(error) = transit.check_bills().and_then(|()| wait()) {
        undo(transit);
        return Err(error);
    }
    if nap.shelf.is_none() {
        rejoin(transit);
        transit.each_borrower(|borrower| _ = borrower.shed(Shedding::Discard));
    }
    let mut saved = 0;
    // SAFETY: the caller's promise, and the device has just finished its work.
    if let Err(error) = between_captures(|| unsafe { put_away(pool, transit, nap, &mut saved) }) {
        if nap.shelf.is_some() {
            undo(transit);
        }
        return Err(error);
    }
    rejoin(transit);
    Ok(saved)
}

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
        let copies =
            copies.map(|piece| Saved::new(shelf, lender.device(), piece)).collect::<Result<_>>()?;
        Ok((batch, copies))
    };
    // SAFETY: pages whose contents are in place have memory, which the transit keeps theirs.
    let copy = |(_, copies): &mut (Batch, Vec<Saved>)| unsafe { save(lender.device(), copies) };
    let finish = |(batch, copies): (Batch, Vec<Saved>)| {
        lender.with(|state| {
            for copy in copies {
                let pages = copy.pages();
                *saved += copy.bytes();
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
