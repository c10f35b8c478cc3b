//! Taking room for sleeping pools, and giving their pages memory and contents again.

use super::batches::{Batch, batch_len, batches, overlap};
use super::captures::outside_captures;
use super::saved::{Nap, restore};
use crate::error::Result;
use crate::lender::{Arrival, Claim, Contents, Need, Shedding, Transit};
use crate::pool::{Hooks, PoolState, Refused};
use crate::range_set::RangeSet;

/// Takes the room of the pools of `transit`, of which `pool` is the top. The result keeps room for
/// their saved idle prefixes too. The oldest of those are dropped until they fit.
pub fn take_room<'a>(
    pool: &'a PoolState,
    transit: &Transit<'_>,
    nap: &Nap,
    (arrival, hooks): (Arrival, Hooks),
) -> Result<impl Drop + use<'a>, Refused> {
    transit.collect();
    let (needed, mut cached) = transit.room_needed();
    let most = pool.lender.paging.budget_for(pool.tightest_limit());
    if needed > most {
        return Err(pool.hopeless("wake a pool of", needed, most).into());
    }
    let credit = credit(pool, transit, nap);
    let ask = |more: usize, hooks| {
        let need = Need { is_waking: true, ..Need::new(pool.id, arrival, needed) };
        let mut taker = transit.room_taker(Claim::used(pool.id, more as isize), credit);
        pool.try_serve("wake a pool of", &need, &mut taker, hooks)
    };
    if nap.shelf_beside(pool).is_some() {
        // The prefixes' saved copies have that room already.
        ask(cached, hooks)?;
    } else {
        ask(0, hooks)?;
        while cached > 0 && ask(cached, Hooks::none()).is_err() {
            let mut has_shed = false;
            transit.each_borrower(|borrower| has_shed |= borrower.shed(Shedding::Oldest));
            transit.collect();
            cached = if has_shed { transit.room_needed().1 } else { 0 };
        }
    }
    let kept = Claim::used(pool.id, -(cached as isize));
    Ok(scopeguard::guard((), move |()| pool.lender.with(|state| state.claim(&[kept]))))
}

/// Saved copies under the same limits make room as they are restored, but for the two batches that
/// are in both places at a time.
fn credit(pool: &PoolState, transit: &Transit<'_>, nap: &Nap) -> Claim {
    let Some(shelf) = nap.shelf_beside(pool) else { return Claim::used(pool.id, 0) };
    let pages = transit.pages();
    let contents = |run| pool.lender.with(|state| state.sleep.contents(&run));
    let runs = pages.values().flat_map(RangeSet::iter).flat_map(contents);
    let saved: usize = runs.filter(|it| it.1 != Contents::Zeros).map(|it| it.0.len()).sum();
    let credit = saved.min(shelf.stats().live_bytes()).saturating_sub(2 * batch_len(&pages));
    Claim::used(shelf.state().id, -(credit as isize))
}

/// Wakes the pools of `transit`, which have their room. After an error they are asleep, and each page
/// has its contents, in place or elsewhere.
pub fn bring_back(pool: &PoolState, transit: &Transit<'_>) -> Result<()> {
    let (lender, pages) = (&*pool.lender, transit.pages());
    let prepare = |batch: Batch| {
        let absent: Vec<_> = lender.with(|state| {
            batch.pages.iter().flat_map(|run| state.sleep.absent.present(run)).collect()
        });
        if let len @ 1.. = absent.iter().map(|run| run.len()).sum() {
            let need = Need { is_waking: true, ..Need::new(batch.pool, Arrival::RUNNING, len) };
            lender.stay_within_memory(&need);
            let served =
                pool.try_serve("wake", &need, &mut transit.memory_taker(&absent), Hooks::none());
            served.map_err(|refused| refused.error)?;
        }
        let contents = |run| lender.with(|state| state.sleep.contents(&run));
        Ok(batch.pages.iter().flat_map(contents).collect())
    };
    // SAFETY: the pages have memory, which the transit keeps theirs, and their pools are asleep.
    let copy = |runs: &mut Vec<_>| unsafe { restore(lender.device(), runs) };
    let finish = |runs: Vec<_>| {
        for (run, _) in runs {
            lender.with(|state| state.sleep.set_contents(run, None));
        }
        Ok(())
    };
    overlap(batches(&pages, lender.page()), prepare, copy, finish)?;
    write_constants(pool, &pages.values().flat_map(RangeSet::iter).collect())?;
    transit.mark_awake();
    Ok(())
}

/// Writes again what the crate itself had in `pages`, which may have been discarded.
fn write_constants(pool: &PoolState, pages: &RangeSet) -> Result<()> {
    let constants: Vec<_> = pool.lender.with(|state| {
        let within = pages.iter().flat_map(|run| state.sleep.constants.range(run));
        within.map(|(&offset, bytes)| (offset, bytes.clone())).collect()
    });
    if constants.is_empty() {
        return Ok(());
    }
    let runs: Vec<_> = constants.iter().map(|(offset, bytes)| (*offset, &**bytes)).collect();
    let _steady = outside_captures(pool.lender.device())?;
    // SAFETY: as for the copies of a batch.
    unsafe { pool.lender.device().write_many(&runs, None) }
}
