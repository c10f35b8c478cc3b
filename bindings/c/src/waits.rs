//! Waiting for room without blocking a thread.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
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

type Outcome = Result<(Pool, Vec<Sequence>)>;

/// A request's place in the line for room. One thread at a time may use it.
pub struct da_wait {
    /// `None` once it has given its result.
    future: Option<Pin<Box<dyn Future<Output = Outcome>>>>,
    family: Arc<Family>,
    sequences: usize,
    alarm: Arc<Alarm>,
}

/// The callback and its context, until the wait is destroyed.
struct Alarm(Mutex<(da_wake, u64)>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let (Some(wake), context) = &*self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: the promise made to `da_wait::new`, and the lock keeps the wait alive.
            unsafe { wake(pointer(*context)) }
        }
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
        let callback = (Some(given(wake, "wake")?), context.expose_provenance() as u64);
        let alarm = Arc::new(Alarm(Mutex::new(callback)));
        Ok(Self { future: Some(Box::pin(future)), family, sequences, alarm })
    }
}

impl Drop for da_wait {
    fn drop(&mut self) {
        self.alarm.0.lock().unwrap_or_else(PoisonError::into_inner).0 = None;
    }
}

/// Tries again, and never waits for room. If there is none yet, it gives DA_OK and a null `pool`: the
/// request then stands in line, and its da_wake is called when room appears. An error is final.
///
/// `sequences` gets one for each cache of an admission. For a child pool it may be null.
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
        let (pool, sequences) = outcome?;
        *result = create(da_pool { family: wait.family.clone(), pool });
        for (place, sequence) in places.iter_mut().zip(sequences) {
            place.write(create(da_sequence(sequence)));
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
