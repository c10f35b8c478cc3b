//! Taking and returning the pages of a claim, from any number of threads.
//!
//! Two locks could make a small request wait for a large one: the device's own, and the kernel's
//! lock on the process's mappings, which it has while it fills or frees pages. So all work that
//! takes longer for more pages is done a [`PIECE`] at a time, and others go first in between.

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::claim::Claim;
use super::layout::{Access, Apply, Layout};
use super::system;
use crate::align::Alignment;
use crate::device::pages::HUGE_PAGE;
use crate::device::poison;
use crate::error::{Result, Size, error};
use crate::range_set::RangeSet;
use crate::sync::{Guard, Lock, Rank};

/// Addresses are opened this many at a time, so that growth by single pages seldom makes a call.
const OPENING: Alignment = Alignment::from_log2(16);
/// 4 MiB: the most that is filled or freed in one call.
const PIECE: Alignment = Alignment::from_log2(22);

#[derive(Debug)]
pub(super) struct Pages {
    pub claim: Claim,
    pub page: Alignment,
    /// A thread has this while it waits for `state`.
    next_in_line: Lock<()>,
    state: Lock<State>,
    /// See `sealing.rs`. It changes under `state` too.
    pub sealed: Lock<RangeSet>,
}

pub(super) struct State {
    pub held: RangeSet,
    /// Every held page that has never been written, among others.
    pub maybe_unwritten: RangeSet,
    pub layout: Layout,
    /// The ranges that threads are opening piece by piece. They are not held yet, and stay open.
    opening: Vec<Range<usize>>,
}

impl Pages {
    pub fn new(claim: Claim, page: Alignment) -> Self {
        let layout = Layout::new(claim.len());
        let (held, maybe_unwritten, opening) = Default::default();
        let state = State { held, maybe_unwritten, layout, opening };
        let state = Lock::new(Rank::DevicePages, state);
        let sealed = Lock::new(Rank::Leaf, RangeSet::default());
        Self { claim, page, next_in_line: Lock::new(Rank::DeviceLine, ()), state, sealed }
    }

    /// Locks the state, after the thread that is waiting for it. A `Lock` alone would go back to
    /// the thread that has just had it, piece after piece.
    pub fn lock(&self) -> Guard<'_, State> {
        let _next = self.next_in_line.lock();
        self.state.lock()
    }

    /// Everything below this offset is held.
    pub fn prefix(&self) -> usize {
        self.lock().held.prefix()
    }

    /// Makes the whole pages of `range` held, all or none, and gives those that were not.
    pub fn hold(&self, range: Range<usize>) -> Result<Vec<Range<usize>>> {
        self.unseal(range.clone())?;
        #[cfg(target_os = "linux")]
        if self.opening_fills_much(&range) {
            return self.hold_locked(range);
        }
        self.hold_at_once(range)
    }

    fn hold_at_once(&self, range: Range<usize>) -> Result<Vec<Range<usize>>> {
        let (state, apply) = (&mut *self.lock(), self.apply());
        let missing = state.held.missing(&range);
        let Some(last) = missing.last() else { return Ok(missing) };
        let new = missing[0].start..last.end;

        // With `range` held, these huge pages are held whole.
        let below = new.start.checked_sub(1).and_then(|at| state.held.around(at));
        let run = below.map_or(new.start, |run| run.start)
            ..state.held.around(new.end).map_or(new.end, |run| run.end);
        let touched = HUGE_PAGE.outward(new.clone());
        let whole = HUGE_PAGE.inward(run.start.max(touched.start)..run.end.min(touched.end));

        state.layout.prefer(whole.clone(), Access::Huge, &apply);
        let opened = new.start..self.around(OPENING.max(self.page), new.clone()).end;
        let backed = state.layout.replace(opened, Access::Closed, &apply).and_then(|()| {
            // SAFETY: the pages are open, and in the claim.
            unsafe { system::back(self.claim.at(new.clone())) }.map_err(|cause| {
                error!(OutOfMemory, "cpu: the system refused {}: {cause}", Size(new.len()))
            })
        });
        if let Err(error) = backed {
            let _ = state.layout.replace(whole, Access::Huge, &apply);
            for part in missing {
                self.close(state, part);
            }
            return Err(error);
        }
        state.held.insert(new.clone());
        state.maybe_unwritten.insert(new);
        Ok(missing)
    }

    /// Whether to open `range` would make the kernel fill more than a piece, as under `mlockall`.
    #[cfg(target_os = "linux")]
    fn opening_fills_much(&self, range: &Range<usize>) -> bool {
        if range.len() <= PIECE.get() {
            return false;
        }
        let Some(part) = self.lock().held.missing(range).pop() else { return false };
        // SAFETY: it is a whole page of the claim.
        unsafe { system::is_locked(self.claim.at(part.end - self.page.get()..part.end)) }
    }

    /// As [`hold`](Self::hold), but opens a piece at a time.
    /// No page counts as held before all are open, since a failure has to give them back.
    #[cfg(target_os = "linux")]
    fn hold_locked(&self, range: Range<usize>) -> Result<Vec<Range<usize>>> {
        let apply = self.apply();
        self.lock().opening.push(range.clone());
        let opened = self.for_each_missing(range.clone(), |layout, part| {
            layout.prefer(HUGE_PAGE.inward(part.clone()), Access::Huge, &apply);
            layout.replace(part, Access::Closed, &apply)
        });
        let result = opened.and_then(|()| self.hold_at_once(range.clone()));
        if result.is_err() {
            // Huge pages that stay eligible would be filled again.
            let _ = self.for_each_missing(range.clone(), |layout, part| {
                let _ = layout.replace(self.around(HUGE_PAGE, part.clone()), Access::Huge, &apply);
                // SAFETY: nothing uses pages that are not held, and the lock keeps them so.
                let _ = unsafe { system::discard(self.claim.at(part)) };
                Ok(())
            });
        }

        let state = &mut *self.lock();
        if let Some(index) = state.opening.iter().position(|other| *other == range) {
            state.opening.swap_remove(index);
        }
        for part in state.held.missing(&range) {
            self.close(state, part);
        }
        result
    }

    /// Calls `work` for the parts of `range` that are not held. It has the lock for one piece at a
    /// time.
    #[cfg(target_os = "linux")]
    fn for_each_missing(
        &self,
        range: Range<usize>,
        work: impl Fn(&mut Layout, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        for piece in pieces(range) {
            let state = &mut *self.lock();
            for part in state.held.missing(&piece) {
                work(&mut state.layout, part)?;
            }
        }
        Ok(())
    }

    /// Makes held pages resident.
    pub fn prefault(&self, range: Range<usize>) {
        for piece in pieces(range) {
            #[cfg(target_os = "linux")]
            // SAFETY: they are whole pages of the claim.
            if unsafe { system::populate(self.claim.at(piece.clone())) } {
                self.give_way();
                continue;
            }
            self.touch(piece);
        }
    }

    /// Faults in each held page of `range`, where the system has no call for that.
    fn touch(&self, range: Range<usize>) {
        let state = self.lock();
        for part in state.held.present(range) {
            poison::allow(self.claim.start(), part.clone());
            for offset in part.step_by(self.page.get()) {
                let byte = self.claim.at(offset..offset + 1).cast().as_ptr();
                // SAFETY: the lock keeps the page held, and the exchange changes no value.
                let _ =
                    unsafe { AtomicU8::from_ptr(byte) }.compare_exchange(0, 0, Relaxed, Relaxed);
            }
        }
    }

    /// Waits for a thread that is changing the layout. That thread needs the kernel's lock, which
    /// the kernel would otherwise grant to one piece after another while it waits.
    fn give_way(&self) {
        drop(self.lock());
    }

    /// Returns those pages of `range` that are held.
    ///
    /// # Safety
    /// Nothing uses `range`, which is whole pages.
    pub unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        let parts: Vec<_> = self.lock().held.present(range).collect();
        for part in parts {
            // SAFETY: the caller's promise.
            unsafe { self.release_run(part)? };
        }
        Ok(())
    }

    /// # Safety
    /// Nothing uses `range`, which is whole pages that are held.
    unsafe fn release_run(&self, range: Range<usize>) -> Result<()> {
        // Left eligible, a partly returned huge page is filled again in the background.
        let (huge, apply) = (self.around(HUGE_PAGE, range.clone()), self.apply());
        let mut state = self.lock();
        state.layout.replace(huge.clone(), Access::Huge, &apply)?;
        #[cfg(target_os = "linux")]
        let run = HUGE_PAGE.inward(state.held.around(range.start).unwrap_or_default());
        drop(state);

        #[cfg(target_os = "linux")]
        for edge in [range.start, range.end] {
            let cut = HUGE_PAGE.round_down(edge);
            if cut != edge && run.contains(&cut) {
                let part = cut.max(range.start)..range.end.min(cut + HUGE_PAGE.get());
                // SAFETY: they are whole pages of the claim.
                unsafe { system::split(self.claim.at(part)) };
            }
        }
        let (mut done, mut result) = (range.start, Ok(()));
        for piece in pieces(range.clone()) {
            // SAFETY: the caller's promise.
            result = unsafe { system::discard(self.claim.at(piece.clone())) };
            if result.is_err() {
                break;
            }
            done = piece.end;
            self.give_way();
        }

        let state = &mut *self.lock();
        state.held.remove(range.start..done);
        state.maybe_unwritten.remove(range.start..done);
        // Another thread may have completed one of these huge pages meanwhile.
        state.layout.replace(huge, Access::Huge, &apply)?;
        self.close(state, range.start..done);
        result.map_err(|cause| error!(System, "cpu: cannot return {}: {cause}", Size(range.len())))
    }

    /// Closes the hole that `range` lies in, unless it is too small to be worth two mappings, and rids
    /// it of seams.
    /// A range that another thread is opening ends the hole.
    fn close(&self, state: &mut State, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let mut hole = state.held.hole_around(range.clone(), self.claim.len());
        for other in &state.opening {
            if other.end <= range.start {
                hole.start = hole.start.max(other.end);
            } else {
                hole.end = hole.end.min(other.start);
            }
        }
        if hole.len() >= HUGE_PAGE.get() || hole.end == self.claim.len() {
            state.layout.prefer(hole.clone(), Access::Closed, &self.apply());
        }
        #[cfg(target_os = "linux")]
        if let Some(part) = state.layout.part_to_map_anew(hole, self.claim.len())
            // SAFETY: they are whole pages of the claim, and closed.
            && unsafe { system::map_anew(self.claim.at(part.clone())) }
        {
            state.layout.note_mapping(part, Access::Closed);
        }
    }

    pub fn apply(&self) -> impl Apply {
        |range: Range<usize>, from, to| {
            let len = Size(range.len());
            // SAFETY: the layout deals in whole pages, and closes only those that are not held.
            unsafe { system::change(self.claim.at(range.clone()), from, to) }
                .map_err(|cause| error!(OutOfMemory, "cpu: the system refused {len}: {cause}"))?;
            if from == Access::Closed {
                self.seal_again(range);
            }
            Ok(())
        }
    }

    /// The units that `range` touches, as far as the claim reaches.
    fn around(&self, unit: Alignment, range: Range<usize>) -> Range<usize> {
        let Range { start, end } = unit.outward(range);
        start..end.min(self.claim.len())
    }
}

fn pieces(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let starts = PIECE.outward(range.clone()).step_by(PIECE.get());
    starts.map(move |start| start.max(range.start)..range.end.min(start + PIECE.get()))
}
