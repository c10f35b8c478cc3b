//! Held pages that have never been written. The system does not count them as used yet, though the
//! first write to them cannot be refused.

use super::pages::Pages;
use super::system;
use crate::device::pages::HUGE_PAGE;

impl Pages {
    /// The bytes of the held pages that are not resident, or a bound on them that is at most
    /// `harmless`. The system is asked only until the bound is so low, and never again about a piece
    /// that was wholly resident.
    pub fn unwritten(&self, harmless: usize) -> usize {
        let (mut resident, mut from) = (0, 0);
        loop {
            let state = &mut *self.lock();
            let bound = state.maybe_unwritten.total().saturating_sub(resident);
            let next = state.maybe_unwritten.present(from..self.claim.len()).next();
            let Some(run) = next.filter(|_| bound > harmless) else { return bound };
            let piece = run.start..run.end.min(run.start + HUGE_PAGE.get());
            let absent = |held| system::absent_bytes(self.claim.at(held));
            let absent: usize = state.held.present(piece.clone()).map(absent).sum();
            from = piece.end;
            if absent == 0 {
                state.maybe_unwritten.remove(piece);
            } else {
                resident += piece.len() - absent;
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::align::Alignment;
    use crate::device::cpu::claim::Claim;

    #[test]
    fn held_pages_count_until_they_are_written_or_released() {
        let (huge, page) = (HUGE_PAGE.get(), Alignment::new(system::page_size()).unwrap());
        let pages = Pages::new(Claim::new(8 * huge, HUGE_PAGE).unwrap(), page);
        pages.hold(0..4 * huge).unwrap();
        assert_eq!(pages.unwritten(0), 4 * huge);
        // SAFETY: the pages are held, and nothing else uses them.
        unsafe { pages.claim.at(0..2 * huge).cast::<u8>().write_bytes(1, 2 * huge) };
        // It looks no further than it has to.
        assert_eq!(pages.unwritten(4 * huge), 4 * huge);
        assert_eq!(pages.unwritten(3 * huge), 3 * huge);
        assert_eq!(pages.unwritten(0), 2 * huge);
        // SAFETY: nothing uses them.
        unsafe { pages.release(0..3 * huge) }.unwrap();
        assert_eq!(pages.unwritten(usize::MAX), huge);
        pages.hold(0..huge).unwrap();
        assert_eq!(pages.unwritten(0), 2 * huge);
    }
}
