//! Copying a pool's pages batch by batch, so that both copies are never whole at once.
//!
//! ```text
//! this thread   prepare 1 │ prepare 2 │ finish 1, prepare 3 │ finish 2 │ finish 3
//! another                 │ copy 1    │ copy 2              │ copy 3   │
//! ```

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use scopeguard::ScopeGuard;

use crate::align::Alignment;
use crate::device::pages::HUGE_PAGE;
use crate::device::poison;
use crate::error::Result;
use crate::lender::PoolId;
use crate::range_set::RangeSet;

/// A batch is a sixteenth of all pages, within these bounds. Three are under way at a time, and each
/// costs a thread and a wait for the device.
const LEAST: usize = 4 << 20;
const MOST: usize = 128 << 20;

/// Some pages of one pool.
pub struct Batch {
    pub pool: PoolId,
    pub pages: RangeSet,
}

/// Cuts `run` at the edges of huge pages, or of the device's if those are larger.
pub fn pieces(run: Range<usize>, page: Alignment) -> impl Iterator<Item = Range<usize>> {
    let unit = HUGE_PAGE.max(page);
    let starts = unit.outward(run.clone()).step_by(unit.get());
    starts.map(move |start| start.max(run.start)..run.end.min(start + unit.get()))
}

pub fn batch_len(all: &BTreeMap<PoolId, RangeSet>) -> usize {
    (all.values().map(RangeSet::total).sum::<usize>() / 16).clamp(LEAST, MOST)
}

pub fn batches(all: &BTreeMap<PoolId, RangeSet>, page: Alignment) -> Vec<Batch> {
    let len = batch_len(all);
    let mut batches: Vec<Batch> = Vec::new();
    for (&pool, pages) in all {
        for piece in pages.iter().flat_map(|run| pieces(run, page)) {
            match batches.last_mut() {
                Some(last) if last.pool == pool && last.pages.total() < len => {
                    last.pages.insert(piece)
                }
                _ => batches.push(Batch { pool, pages: RangeSet::from_iter([piece]) }),
            }
        }
    }
    batches
}

/// Takes each batch through the three steps, and stops at the first error.
pub fn overlap<T: Send>(
    batches: Vec<Batch>,
    prepare: impl FnMut(Batch) -> Result<T>,
    copy: impl Fn(&mut T) -> Result<()> + Sync,
    mut finish: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let _no_poison = poison::pause();
    let mut prepared = batches.into_iter().map(prepare);
    let (mut copied, mut next) = (None, prepared.next().transpose()?);
    while let Some(mut batch) = next {
        next = beside(
            || copy(&mut batch),
            || {
                copied.take().map_or(Ok(()), &mut finish)?;
                prepared.next().transpose()
            },
        )?;
        copied = Some(batch);
    }
    copied.map_or(Ok(()), finish)
}

/// Runs `work` here, and `copy` on a new thread if the system has one.
fn beside<R>(
    copy: impl FnMut() -> Result<()> + Send,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let copy = Mutex::new(copy);
    let copy = || copy.lock().unwrap_or_else(PoisonError::into_inner)();
    // SAFETY: the guard joins the thread, also in a panic. `thread::scope` would do the same, but gives a
    // C program's main thread a handle that valgrind reports as lost.
    let Ok(thread) = (unsafe { std::thread::Builder::new().spawn_unchecked(copy) }) else {
        return copy().and_then(|()| work());
    };
    let thread = scopeguard::guard(thread, |thread| _ = thread.join());
    let result = work();
    let copied = ScopeGuard::into_inner(thread).join();
    copied.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(result)
}
