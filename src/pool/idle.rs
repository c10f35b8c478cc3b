//! `trim_after`: a thread that returns the pages which have stayed free.
//!
//! At each tick it moves the free ranges to a list that the fast path does not look at, where they
//! *rest*. A request that needs one takes it back on the slow path. What is still there two ticks
//! later has been free all that time, and goes. The fast path thus keeps no clock.

#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::heap::{Settle, State};
use super::index::{COMMON, Idle, Spot};
use super::shared::{Core, Unused};
use super::transit::{TURN, Transit, Victims};
use crate::align::Alignment;
use crate::error::{Result, error};
use crate::sync::{Lock, after_fork, let_others_in};

/// The thread ends when this is dropped. A forked child gets a thread of its own.
pub(super) struct Timer(Arc<Clock>);

struct Clock {
    core: Weak<Core>,
    tick: Duration,
    thread: Lock<Option<Thread>>,
}

impl Timer {
    pub fn start(core: &Arc<Core>, idle: Duration) -> Result<Self> {
        let tick = (idle / 2).max(Duration::from_millis(1));
        let clock = Arc::new(Clock { core: Arc::downgrade(core), tick, thread: Lock::default() });
        spawn(&clock)
            .map_err(|cause| error!(System, "cannot start trim_after's thread: {cause}"))?;
        let weak = Arc::downgrade(&clock);
        after_fork(move |forked| {
            if let Some(clock) = forked.then(|| weak.upgrade()).flatten() {
                // There is nobody to tell of a failure. The child's pool then trims when asked.
                let _ = spawn(&clock);
            }
            weak.strong_count() > 0
        });
        Ok(Self(clock))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.thread.lock().take().inspect(Thread::unpark);
    }
}

fn spawn(clock: &Arc<Clock>) -> std::io::Result<()> {
    let (weak, tick) = (Arc::downgrade(clock), clock.tick);
    let run = move || {
        let mut last = Instant::now();
        loop {
            thread::park_timeout(tick.saturating_sub(last.elapsed()));
            let clock = weak.upgrade().filter(|clock| clock.thread.lock().is_some());
            let Some(core) = clock.and_then(|clock| clock.core.upgrade()) else { return };
            if last.elapsed() >= tick {
                if let Err(error) = core.tick() {
                    tracing::debug!(%error, "idle pages stay until the next tick");
                }
                core.lock().finish();
                last = Instant::now();
            }
        }
    };
    // The thread finds its entry filled when it first gets the lock.
    let mut entry = clock.thread.lock();
    let builder = thread::Builder::new().name("device-arena".into()).stack_size(1 << 20);
    *entry = Some(builder.spawn(run)?.thread().clone());
    Ok(())
}

impl Core {
    fn tick(&self) -> Result<()> {
        self.first.settle(Settle::Poll)?;
        Transit::new(self).trim(Victims::Rested, usize::MAX)?;
        for tenant in self.tenants(None) {
            tenant.give_up(Unused::Rested, usize::MAX)?;
        }
        for tail in self.books.lock().pages.tails.values_mut() {
            tail.reached = [tail.pages.start, tail.reached[0]];
        }
        for heap in self.heaps() {
            for step in [State::age, State::rest] {
                while !step(&mut heap.state.lock(), self.page) {
                    let_others_in();
                }
            }
        }
        Ok(())
    }
}

/// Each of these does one turn's work, and says whether that was all.
impl State {
    /// Empties the older list, whose whole pages have gone, and makes it the younger.
    fn age(&mut self, _: Alignment) -> bool {
        let index = &mut self.index;
        let lists = self.resting.get_or_insert_with(|| [index.add_list(), index.add_list()]);
        index.drain(lists[1], COMMON, TURN) && {
            lists.reverse();
            true
        }
    }

    /// Moves the common ranges that have a whole page to the younger list.
    fn rest(&mut self, page: Alignment) -> bool {
        let Some([younger, _]) = self.resting else { return true };
        for _ in 0..TURN {
            match self.index.idle(COMMON, page) {
                Idle::Pages(node, _) => {
                    let range = self.index.range(node);
                    let node = self.index.take(Spot { node, offset: range.start }, range.len());
                    self.index.free(node, younger);
                }
                Idle::NotYet => {}
                Idle::None => return true,
            }
        }
        false
    }
}
