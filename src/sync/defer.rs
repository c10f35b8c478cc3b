//! Keeps the user's code out of the middle of the pool's work.
//!
//! A `tracing` subscriber or a waker may allocate, read a pool's figures, or wait for a thread that
//! a fork is holding up, and any of those could deadlock there. So they run when that work is over.

#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::rank::Taken;
use super::word::thread_local;

thread_local!(static DEPTH: Cell<usize> = Cell::new(0));
thread_local!(static KEPT: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::new(Vec::new()));

/// While one of these lives, what its thread [defers](defer) waits.
pub(crate) struct Quiet(PhantomData<*mut ()>);

impl Quiet {
    pub fn new() -> Self {
        DEPTH.with(|depth| depth.set(depth.get() + 1));
        Self(PhantomData)
    }

    /// Runs the user's `work`, such as a hook, as if the thread were not quiet.
    pub fn pause<R>(work: impl FnOnce() -> R) -> R {
        let depth = DEPTH.with(Cell::take);
        let _resume = scopeguard::guard((), |()| DEPTH.with(|it| it.set(depth)));
        run_kept();
        work()
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        if DEPTH.with(|depth| depth.replace(depth.get() - 1)) == 1 {
            run_kept();
        }
    }
}

/// Runs `work` as soon as this thread is not [`Quiet`].
pub(crate) fn defer(work: impl FnOnce() + 'static) {
    if DEPTH.with(Cell::get) == 0 {
        return run(work);
    }
    let mut work = Some(work);
    let _ = KEPT.try_with(|kept| {
        if let Some(work) = work.take() {
            kept.borrow_mut().push(Box::new(work));
        }
    });
    // The thread is ending, and has no list any more. A waker must not be lost.
    if let Some(work) = work {
        let _ = catch_unwind(AssertUnwindSafe(work));
    }
}

fn run_kept() {
    for work in KEPT.try_with(RefCell::take).unwrap_or_default() {
        run(work);
    }
}

/// A panic has been reported by the panic hook, and goes no further: the call that it interrupted
/// has memory to hand over.
fn run(work: impl FnOnce()) {
    Taken::assert_none();
    let _ = catch_unwind(AssertUnwindSafe(work));
}
