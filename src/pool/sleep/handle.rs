//! The pool's methods for sleep.

use std::sync::Arc;
use std::time::Duration;

use super::captures::{between_captures, outside_captures};
use super::falling::{fall, put_away};
use super::saved::Nap;
use super::waking::{bring_back, take_room};
use crate::error::{Error, Result, error};
use crate::lender::{Arrival, Shedding, Token, Transit};
use crate::pool::{Hooks, Pool, Refused, Waiter, Waiting};
use crate::sync::defer;

/// What a call of [`Pool::sleep`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slept {
    freed_bytes: usize,
    saved_bytes: usize,
}

impl Slept {
    /// By how much the pool's held bytes fell.
    pub fn freed_bytes(&self) -> usize {
        self.freed_bytes
    }

    /// The bytes that were copied to the other pool.
    pub fn saved_bytes(&self) -> usize {
        self.saved_bytes
    }
}

impl Pool {
    /// Copies the pages that live blocks touch to `target`, and returns all of this pool's memory to
    /// the system. Its descendants, growable blocks, KV caches and graphs sleep with it, and its
    /// reservation is free. Every address stays as it is, for when it [wakes](Self::wake).
    ///
    /// It first waits for all work that is queued on the device. Until it wakes, its blocks can be
    /// dropped, and any other use of it or them fails with `Asleep`. Pools that are asleep already
    /// stay as they are.
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let (model, host) = (Pool::new(CpuDevice::new()?)?, Pool::new(CpuDevice::new()?)?);
    /// let mut weights = model.alloc(8 << 20)?;
    /// weights.as_mut_slice()?.fill(7);
    /// // SAFETY: no slice of `weights` is in use.
    /// let slept = unsafe { model.sleep(&host)? };
    /// assert_eq!((model.stats().held_bytes(), slept.saved_bytes() >> 20), (0, 8));
    /// model.wake()?;
    /// assert_eq!(weights.as_slice()?[1000], 7);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Unavailable` on a device without pages. `InvalidInput` if `target` is this pool or within it,
    /// if this pool has sequences in a KV cache of a pool above it, or in a hook while the pool is half
    /// awake. `OutOfMemory` if `target` has no room, and `Asleep` if it is; `Capturing` or `System`.
    ///
    /// No block loses a byte. The pool is awake again, unless that fails too: it is then
    /// [asleep](Self::is_asleep) with part of its memory, until another call of this or of `wake`.
    ///
    /// # Safety
    /// From this call until the pool wakes, nothing uses a slice, pointer, operand, collection or
    /// `HostBlock` that was made from its blocks. During this call other threads may drop its blocks
    /// and sequences, or wait for its room, but do not use the blocks or ask for new ones.
    pub unsafe fn sleep(&self, target: &Pool) -> Result<Slept> {
        if self.is_fully_asleep(|_| true)? {
            return Ok(Slept::default());
        }
        let nap = Nap::saving(self.state(), target)?;
        let shelf = nap.shelf.clone();
        // SAFETY: the caller's promise.
        let slept = unsafe { self.fall_asleep(nap) };
        shelf.iter().for_each(Pool::release_reservation);
        slept
    }

    /// As [`sleep`](Self::sleep), but saves nothing. Its blocks wake as zeros. Its KV caches lose their
    /// prefixes, and the sequences that they have now publish no more. If it is asleep already, its
    /// saved copy goes. A descendant that was put to sleep by itself keeps its own.
    ///
    /// # Errors
    /// As `sleep`, and `InvalidInput` while another pool sleeps in this one, or has one of its blocks as
    /// its device. If the pool is [asleep](Self::is_asleep) after an error, its contents may be gone.
    ///
    /// # Safety
    /// As `sleep`. No slice from before is used after waking either.
    pub unsafe fn sleep_discarding(&self) -> Result<Slept> {
        if self.is_fully_asleep(|nap| nap.shelf.is_none())? {
            return Ok(Slept::default());
        }
        // SAFETY: the caller's promise.
        unsafe { self.fall_asleep(Nap { shelf: None }) }
    }

    /// Whether it has fallen asleep, by itself or with an ancestor, and not woken since.
    pub fn is_asleep(&self) -> bool {
        self.state().sleep.is_set()
    }

    /// Gives a sleeping pool its memory, its contents and its reservation again, and frees the saved
    /// copy. It takes that room as any request does, from idle prefixes and through hooks too.
    ///
    /// The descendants that fell asleep with it wake too, but not those that were asleep before. A
    /// descendant can also wake first, by itself. A pool that is awake stays as it is.
    ///
    /// # Errors
    /// `OutOfMemory` if there is no room. `Asleep` if the pool that it was saved to is. `InvalidInput`
    /// if it has sequences in a KV cache above it that still sleeps. `Capturing` or `System`. It is
    /// then asleep, and whole.
    pub fn wake(&self) -> Result<()> {
        self.wake_within(Duration::ZERO)
    }

    /// As [`wake`](Self::wake), but waits for room for `most` at the longest, in line with
    /// [reservations](crate::pool::ChildBuilder::wait) and admissions.
    ///
    /// # Errors
    /// As `wake`.
    pub fn wake_within(&self, most: Duration) -> Result<()> {
        Waiter::new(self.state()).wait(most, |arrival, hooks| self.try_wake(arrival, hooks))
    }

    /// The same as a future, which waits until it is dropped. The poll that finds room makes the
    /// copies, and takes as long as they do.
    pub fn wake_async(&self) -> Waiting<()> {
        let pool = self.clone();
        Waiting::new(self.state(), move |arrival, hooks| pool.try_wake(arrival, hooks))
    }

    /// Whether it sleeps in a way that is `wanted`, with all of its descendants. An error if it cannot.
    fn is_fully_asleep(&self, wanted: impl Fn(&Nap) -> bool) -> Result<bool> {
        let (top, lender) = (self.state().id, &self.state().lender);
        if !lender.paging.can_release() {
            let id = lender.device().id();
            return Err(error!(Unavailable, "{id}: a pool cannot sleep on a device without pages"));
        }
        Ok(lender.with(|state| {
            state.sleep.nap(top).is_some_and(|token| wanted(Nap::of(token)))
                && state.not_fully_asleep(top).is_empty()
        }))
    }

    /// # Safety
    /// As [`sleep`](Self::sleep).
    unsafe fn fall_asleep(&self, nap: Nap) -> Result<Slept> {
        let (pool, lender) = (&**self.state(), &*self.state().lender);
        let (device, token) = (lender.device().id(), Token(Arc::new(nap)));
        outside_captures(lender.device())?;
        let mut transit = Transit::to_sleep(lender, pool.id)?;
        let (held, _) = lender.held(pool.id);
        self.prepare_for_sleep(&transit, Nap::of(&token))?;
        // SAFETY: the caller's promise.
        let saved_bytes = unsafe { fall(pool, &mut transit, &token)? };
        let freed_bytes = held.saturating_sub(lender.held(pool.id).0);
        defer(move || tracing::debug!(%device, freed_bytes, saved_bytes, "pool fell asleep"));
        Ok(Slept { freed_bytes, saved_bytes })
    }

    /// Refuses a sleep that would harm another pool, and releases the pages that need no saving.
    fn prepare_for_sleep(&self, transit: &Transit<'_>, nap: &Nap) -> Result<()> {
        if nap.shelf.is_none() && transit.has_other_pools_memory() {
            let id = self.device().id();
            return Err(error!(
                InvalidInput,
                "{id}: cannot discard a pool that another sleeps in, or is built on"
            ));
        }
        transit.check_bills()?;
        self.state().lender.device().synchronize()?;
        if nap.shelf.is_some() {
            transit.each_borrower(|borrower| _ = borrower.shed(Shedding::Spill));
        }
        self.trim()
    }

    fn try_wake(&self, arrival: Arrival, hooks: Hooks) -> Result<(), Refused> {
        let (pool, lender) = (&**self.state(), &*self.state().lender);
        if self.is_asleep() {
            outside_captures(lender.device())?;
        }
        let Some((transit, token)) = Transit::to_wake(lender, pool.id)? else { return Ok(()) };
        let (nap, device) = (Nap::of(&token), lender.device().id());
        transit.check_bills()?;
        let of_target =
            |error: Error| error.prefixed("cannot read from the pool that it sleeps in");
        nap.shelf.iter().try_for_each(|shelf| shelf.state().sleep.check()).map_err(of_target)?;
        let _room = take_room(pool, &transit, nap, (arrival, hooks))?;
        if let Err(error) = between_captures(|| bring_back(pool, &transit)) {
            // SAFETY: the pool has been asleep all along. The first error is the one to give.
            let _ = between_captures(|| unsafe { put_away(pool, &transit, nap, &mut 0) });
            return Err(error.into());
        }
        defer(move || tracing::debug!(%device, "pool woke"));
        Ok(())
    }
}
