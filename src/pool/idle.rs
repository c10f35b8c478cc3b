//! `trim_after`: a thread that returns the pages which have stayed free.
//!
//! At each tick the borrowers give back their empty pages, and take them again as they need them.
//! What nobody has taken two ticks later has been free all that time, and is released. The fast
//! path thus keeps no clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::error::{Result, error};
use crate::lender::Lender;
use crate::sync::{Lock, Rank, defer, forks};

/// Dropping this ends the thread, and waits for that.
pub(super) struct Timer {
    lender: Arc<Lender>,
    tick: Duration,
    stop: Arc<AtomicBool>,
    thread: Lock<Option<JoinHandle<()>>>,
    /// The process that has the thread, as [`forks`] names it.
    process: AtomicUsize,
}

impl Timer {
    pub fn start(lender: &Arc<Lender>, idle: Duration) -> Result<Self> {
        let timer = Self {
            lender: lender.clone(),
            tick: (idle / 2).max(Duration::from_millis(1)),
            stop: Arc::default(),
            thread: Lock::new(Rank::Leaf, None),
            process: forks().into(),
        };
        timer
            .spawn()
            .map_err(|cause| error!(System, "cannot start trim_after's thread: {cause}"))?;
        Ok(timer)
    }

    /// A fork leaves the thread behind, so the child starts its own when it first uses the pool.
    #[inline]
    pub fn follow_fork(&self) {
        if self.process.load(Relaxed) != forks() {
            self.start_again();
        }
    }

    #[cold]
    fn start_again(&self) {
        if self.process.swap(forks(), Relaxed) != forks()
            && let Err(error) = self.spawn()
        {
            let effect = "a forked child's pool trims only when it is asked to";
            defer(move || tracing::warn!(%error, "{effect}"));
        }
    }

    fn spawn(&self) -> std::io::Result<()> {
        // A handle that is still here is that of a parent's thread, and must not be touched.
        std::mem::forget(self.thread.lock().take());
        let (lender, stop, tick) = (self.lender.clone(), self.stop.clone(), self.tick);
        let builder = thread::Builder::new().name("device-arena".into()).stack_size(1 << 20);
        let thread = without_signals(|| builder.spawn(move || run(&lender, &stop, tick)))?;
        *self.thread.lock() = Some(thread);
        Ok(())
    }
}

fn run(lender: &Lender, stop: &AtomicBool, tick: Duration) {
    let mut last = Instant::now();
    while !stop.load(Acquire) {
        if last.elapsed() < tick {
            thread::park_timeout(tick.saturating_sub(last.elapsed()));
        } else {
            if let Err(error) = lender.tick() {
                defer(move || tracing::debug!(%error, "idle pages stay until the next tick"));
            }
            last = Instant::now();
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.stop.store(true, Release);
        let thread = self.thread.lock().take();
        match thread {
            Some(thread) if self.process.load(Relaxed) != forks() => std::mem::forget(thread),
            Some(thread) if thread.thread().id() != thread::current().id() => {
                thread.thread().unpark();
                // A panic there, in a device, has been reported already.
                let _ = thread.join();
            }
            _ => {}
        }
    }
}

/// A thread that `spawn` starts gets none of the process's signals.
#[cfg(unix)]
fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    // SAFETY: zeros are a valid set, and the calls change only this thread's mask.
    unsafe {
        let [mut all, mut before] = [std::mem::zeroed(); 2];
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        result
    }
}

#[cfg(not(unix))]
fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    spawn()
}
