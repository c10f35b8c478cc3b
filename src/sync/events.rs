//! Delays `tracing` events while a thread is in the middle of the pool's work.
//!
//! A subscriber is the user's code. It may allocate, read a pool's figures, or wait for a thread that
//! a fork is holding up, and any of those could deadlock there.

#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use super::word::thread_local;

thread_local!(static DEPTH: Cell<usize> = Cell::new(0));
thread_local!(static KEPT: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::new(Vec::new()));

/// While one of these lives, its thread's events wait.
pub(crate) struct Quiet(PhantomData<*mut ()>);

impl Quiet {
    pub fn new() -> Self {
        DEPTH.with(|depth| depth.set(depth.get() + 1));
        Self(PhantomData)
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        if DEPTH.with(|depth| depth.replace(depth.get() - 1)) == 1 {
            KEPT.try_with(RefCell::take).into_iter().flatten().for_each(|event| event());
        }
    }
}

/// Runs `event` as soon as this thread is not [`Quiet`].
pub(crate) fn emit(event: impl FnOnce() + 'static) {
    match DEPTH.with(Cell::get) {
        0 => event(),
        _ => _ = KEPT.try_with(|kept| kept.borrow_mut().push(Box::new(event))),
    }
}
