//! Waiting for room without blocking a thread.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use device_arena::{Pool, Result, Sequence};

use super::boundary::{cleared, given, pointer};
use super::handles::{create, destroy};
use super::kv_admission::cleared_sequences;
use super::pool::{Family, da_pool};
use super::sequences::da_sequence;
use super::status::{da_status, error, guarded};

/// Says that da_wait_poll is worth calling again. It runs on the thread that has freed memory, in the
/// middle of a call of this library, so it only signals: it must not call the library nor throw. It is
/// not called once da_wait_destroy has returned.
pub type da_wake = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// What a wait comes to.
pub(super) enum Served {
    /// A child or a request, with its sequences.
    New(Pool, Vec<Sequence>),
    /// The caller's own handle.
    Woken(*mut da_pool),
}

type Outcome = Result<Served>;

/// A request's place in the line for room. One thread at a time may use it.
pub struct da_wait {
    /// `None` once it has given its result.
    future: Option<Pin<Box<dyn Future<Output = Outcome>>>>,
    family: Arc<Family>,
    sequences: usize,
    alarm: Arc<Alarm>,
}

/// The callback and its context, until the wait is destroyed.
/// It has no lock, which a forked child could find taken.
struct Alarm {
    wake: unsafe extern "C" fn(*mut c_void),
    context: u64,
    is_off: AtomicBool,
    /// The calls that are under way, added to [`no_calls`] of the process that makes them.
    calls: AtomicU64,
}

fn no_calls() -> u64 {
    u64::from(std::process::id()) << 32
}

impl Alarm {
    /// Returns once this process has no call under way.
    fn turn_off(&self) {
        self.is_off.store(true, SeqCst);
        while (1..1 << 32).contains(&(self.calls.load(SeqCst) ^ no_calls())) {
            std::thread::yield_now();
        }
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let (none, seen) = (no_calls(), self.calls.load(SeqCst));
        if seen >> 32 != none >> 32 {
            // If this fails, another thread of this process has done the same.
            let _ = self.calls.compare_exchange(seen, none, SeqCst, SeqCst);
        }
        self.calls.fetch_add(1, SeqCst);
        if !self.is_off.load(SeqCst) {
            // SAFETY: the promise made to `da_wait::new`, and the count keeps the wait alive.
            unsafe { (self.wake)(pointer(self.context)) }
        }
        self.calls.fetch_sub(1, SeqCst);
    }
}

impl da_wait {
    /// # Safety
    /// Any thread may call `wake` with `context`, until the result is dropped.
    pub(super) unsafe fn new(
        future: impl Future<Output = Outcome> + 'static,
        family: Arc<Family>,
        sequences: usize,
        wake: da_wake,
        context: *mut c_void,
    ) -> Result<Self> {
        let (wake, context) = (given(wake, "wake")?, context.expose_provenance() as u64);
        let alarm = Arc::new(Alarm { wake, context, is_off: false.into(), calls: 0.into() });
        Ok(Self { future: Some(Box::pin(future)), family, sequences, alarm })
    }
}

impl Drop for da_wait {
    fn drop(&mut self) {
        self.alarm.turn_off();
    }
}

/// Tries again, and never waits for room. If there is none yet, it gives DA_OK and a null `pool`: the
/// request then stands in line, and its da_wake is called when room appears. An error is final.
///
/// `sequences` gets one for each cache of an admission. For a child pool or a wake it may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_wait_poll(
    wait: Option<&mut da_wait>,
    pool: Option<&mut MaybeUninit<*mut da_pool>>,
    sequences: *mut *mut da_sequence,
) -> da_status {
    guarded(|| {
        let (result, wait) = (cleared(pool, "pool")?, given(wait, "wait")?);
        // SAFETY: the header's contract.
        let places = unsafe { cleared_sequences(sequences, wait.sequences)? };
        let over = || error!(InvalidInput, "`wait` has given its result already");
        let (future, waker) =
            (wait.future.as_mut().ok_or_else(over)?, Waker::from(wait.alarm.clone()));
        let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) else {
            return Ok(());
        };
        wait.future = None;
        match outcome? {
            Served::New(pool, sequences) => {
                *result = create(da_pool { family: wait.family.clone(), pool });
                for (place, sequence) in places.iter_mut().zip(sequences) {
                    place.write(create(da_sequence(sequence)));
                }
            }
            Served::Woken(handle) => *result = handle,
        }
        Ok(())
    })
}

/// Destroys the wait. If it still stands in line, it leaves, as when the client has gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_wait_destroy(wait: *mut da_wait) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(wait, "wait") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_was_under_way_at_a_fork_holds_nothing_up() {
        static RUNG: AtomicU64 = AtomicU64::new(0);
        extern "C" fn wake(_: *mut c_void) {
            RUNG.fetch_add(1, SeqCst);
        }
        let in_parent = no_calls() + (1 << 32) + 1;
        let inherited =
            || Arc::new(Alarm { wake, context: 0, is_off: false.into(), calls: in_parent.into() });
        inherited().turn_off();
        let alarm = inherited();
        alarm.clone().wake();
        alarm.turn_off();
        alarm.wake();
        assert_eq!(RUNG.load(SeqCst), 1);
    }
}
