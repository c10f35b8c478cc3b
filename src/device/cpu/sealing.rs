//! Keeping the addresses of sleeping blocks closed.
//!
//! The layout leaves a hole open if it is small, or if the device is short of mappings. A stray read
//! of a sleeping block would then find zeros. So those pages are closed over the layout's head, which
//! may go on taking them for open, and they stay closed until they are held again.

use std::ops::Range;

use super::layout::Access;
use super::pages::Pages;
use super::system;
use crate::error::{Result, Size, error};

/// Each sealed run may take two mappings, of the 65,000 that a process can have.
const MAX_RUNS: usize = 2048;

impl Pages {
    /// # Safety
    /// `range` is whole pages of the claim, and none is held.
    pub unsafe fn seal(&self, range: Range<usize>) {
        let _layout = self.lock();
        let mut sealed = self.sealed.lock();
        if sealed.runs() < MAX_RUNS {
            sealed.insert(range.clone());
            // SAFETY: the caller's promise.
            let _ = unsafe { system::change(self.claim.at(range), Access::Small, Access::Closed) };
        }
    }

    /// Closes what is sealed in `range`, which the layout has just opened.
    pub fn seal_again(&self, range: Range<usize>) {
        for part in self.sealed.lock().present(range) {
            // SAFETY: sealed pages are not held.
            let _ = unsafe { system::change(self.claim.at(part), Access::Small, Access::Closed) };
        }
    }

    /// Makes `range` what the layout takes it for.
    pub fn unseal(&self, range: Range<usize>) -> Result<()> {
        if self.sealed.lock().count(range.clone()) == 0 {
            return Ok(());
        }
        let state = self.lock();
        let mut sealed = self.sealed.lock();
        for part in sealed.present(range.clone()).flat_map(|part| state.layout.open_parts(&part)) {
            let len = Size(part.len());
            // SAFETY: they are whole pages of the claim.
            unsafe { system::change(self.claim.at(part), Access::Closed, Access::Small) }
                .map_err(|cause| error!(OutOfMemory, "cpu: the system refused {len}: {cause}"))?;
        }
        sealed.remove(range);
        Ok(())
    }
}
