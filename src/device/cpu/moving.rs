//! Moving pages to other addresses on Linux, which spares the faults and the zeroing of new ones.
//!
//! A huge page stays one only if it goes to the place of another, so those are paired first. The
//! ends of the ranges then take what is left:
//!
//! ```text
//! from    │ a │   huge   │   huge   │ b │
//! to          │  a + b   │   huge   │   huge   │
//! ```
//!
//! Each piece that moves is a mapping of its own from then on. A piece that is not worth one, or for
//! which the budget has none, is returned and faulted in again.

use std::cmp::Reverse;
use std::ops::Range;

use super::pages::{Pages, State};
use super::system::{self, Move};
use crate::device::pages::HUGE_PAGE;
use crate::error::Result;

/// A move takes about as long as eight page faults.
const LEAST_PAGES: usize = 8;

/// Bytes that move in one call.
#[derive(Debug, PartialEq)]
struct Piece {
    from: Range<usize>,
    to: usize,
}

impl Pages {
    /// As [`Device::move_pages`](crate::Device::move_pages).
    ///
    /// # Safety
    /// As that method.
    pub unsafe fn move_pages(&self, from: &[Range<usize>], to: &[Range<usize>]) -> Result<bool> {
        // Locked addresses are filled when they are opened, and a move would unlock its source.
        let is_locked = |run: &Range<usize>| {
            // SAFETY: it is a whole page of the claim.
            unsafe { system::is_locked(self.claim.at(run.start..run.start + self.page.get())) }
        };
        if !system::can_move() || to.iter().any(is_locked) {
            return Ok(false);
        }
        let undo = scopeguard::guard((), |()| {
            for run in to {
                // SAFETY: nobody has been told of these pages.
                let _ = unsafe { self.release(run.clone()) };
            }
        });
        // Open addresses have no memory yet. A limit that charges for them may refuse both at once.
        if to.iter().any(|run| self.hold(run.clone()).is_err()) {
            return Ok(false);
        }
        let mut pieces = pair(from, to);
        pieces.sort_by_key(|piece| Reverse(piece.from.len()));
        for piece in pieces {
            // SAFETY: the caller's promise.
            unsafe { self.move_piece(piece)? };
        }
        for run in from {
            // SAFETY: the caller's promise.
            unsafe { self.release(run.clone())? };
        }
        scopeguard::ScopeGuard::into_inner(undo);
        Ok(true)
    }

    /// # Safety
    /// Both ends are held, and nothing uses either.
    unsafe fn move_piece(&self, piece: Piece) -> Result<()> {
        let (State { layout, held, .. }, apply) = (&mut *self.lock(), self.apply());
        for (from, access) in layout.mappings(&piece.from) {
            let start = piece.to + (from.start - piece.from.start);
            let to = start..start + from.len();
            if from.len() < LEAST_PAGES * self.page.get() || !layout.affords_move(&from, &to) {
                continue;
            }
            // SAFETY: the caller's promise, and they are whole pages of the claim.
            let outcome = unsafe {
                for part in parts_of_huge_pages(&from) {
                    system::split(self.claim.at(part));
                }
                system::move_pages(self.claim.at(from.clone()), self.claim.at(to.clone()))
            };
            match outcome {
                Move::Done => layout.note_move(&from, to, access, &apply),
                Move::Refused => {}
                Move::TargetClosed => {
                    held.remove(to.clone());
                    layout.reopen(to.clone(), &apply)?;
                    held.insert(to);
                }
            }
        }
        Ok(())
    }
}

/// The ends of `range` that do not fill their huge pages.
fn parts_of_huge_pages(range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let first_end = HUGE_PAGE.outward(0..range.start).end.min(range.end);
    let last_start = HUGE_PAGE.round_down(range.end).max(first_end);
    [range.start..first_end, last_start..range.end].into_iter().filter(|part| !part.is_empty())
}

/// Gives each byte of `from` a place in `to`.
fn pair(from: &[Range<usize>], to: &[Range<usize>]) -> Vec<Piece> {
    let huge_first = |runs: &[Range<usize>]| -> Vec<_> {
        let huge = runs.iter().map(|run| HUGE_PAGE.inward(run.clone())).filter(|it| !it.is_empty());
        huge.chain(runs.iter().flat_map(parts_of_huge_pages)).collect()
    };
    let (mut pieces, mut targets) = (Vec::new(), huge_first(to).into_iter());
    let mut target = 0..0;
    for mut source in huge_first(from) {
        while !source.is_empty() {
            if target.is_empty() {
                target = targets.next().expect("there are as many pages on both sides");
            }
            let len = source.len().min(target.len());
            pieces.push(Piece { from: source.start..source.start + len, to: target.start });
            source.start += len;
            target.start += len;
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[allow(clippy::single_range_in_vec_init)]
    fn huge_pages_go_to_the_places_of_huge_pages() {
        const MIB: usize = 1 << 20;
        let piece = |from: Range<usize>, to| Piece { from: from.start * MIB..from.end * MIB, to };
        let expected = [piece(2..6, 20 * MIB), piece(1..2, 24 * MIB), piece(6..7, 25 * MIB)];
        assert_eq!(pair(&[MIB..7 * MIB], &[20 * MIB..26 * MIB]), expected);
    }
}
