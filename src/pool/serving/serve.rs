//! The seven steps of a request. "A request" in `docs/architecture.md` explains each.

use super::hooks::Hooks;
use super::state::PoolState;
use crate::error::{Error, ErrorKind, Result};
use crate::lender::{Need, PoolId, Refusal, Taker};
use crate::sync::Quiet;

/// The end of a request that was not served.
pub(crate) struct Refused {
    pub error: Error,
    /// The nearest pool whose limit is in the way, if waiting there could help.
    pub line: Option<PoolId>,
    pub refusal: Refusal,
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self { refusal: error.clone().into(), error, line: None }
    }
}

impl PoolState {
    /// Serves a request for memory, or counts a failure. The caller has no lock.
    pub fn serve(&self, need: &Need<'_>, taker: &mut dyn Taker) -> Result<()> {
        let Err(Refused { error, .. }) = self.try_serve("allocate", need, taker, Hooks::all())
        else {
            return Ok(());
        };
        self.note_failure(&error);
        Err(error)
    }

    /// The same for something that threads take turns to make. No hook may run in a turn, so they run
    /// between attempts. One more follows the last hook, since another thread's may have made room.
    pub fn serve_in_turns<T>(&self, mut attempt: impl FnMut() -> Result<T, Refused>) -> Result<T> {
        let (mut hooks, mut is_last, _quiet) = (Hooks::all(), false, Quiet::new());
        loop {
            let Refused { error, refusal, .. } = match attempt() {
                Ok(made) => return Ok(made),
                Err(refused) => refused,
            };
            if is_last || error.kind() != ErrorKind::OutOfMemory {
                self.note_failure(&error);
                return Err(error);
            }
            is_last = !hooks.call(self, &refusal, &error);
        }
    }

    /// Stops at the first step that serves the request. `verb` says in an error what was asked.
    pub fn try_serve(
        &self,
        verb: &str,
        need: &Need<'_>,
        taker: &mut dyn Taker,
        mut hooks: Hooks,
    ) -> Result<(), Refused> {
        let (lender, _quiet) = (&*self.lender, Quiet::new());
        loop {
            if !need.is_waking {
                self.sleep.check()?;
            }
            let live_bytes = taker.live_bytes();
            let refusal = if live_bytes > 0
                && let Err(hopeless) = self.check_limit(live_bytes)
            {
                hopeless
            } else {
                // 1. What the borrower has already.
                if taker.take_own() {
                    return Ok(());
                }
                // 2. The lender's free pages.
                if lender.lend_free_pages(need, taker) {
                    return Ok(());
                }
                // 3. Empty pages that other heaps agree to give.
                if lender.lend_shared_pages(need, taker)? {
                    return Ok(());
                }
                // 4. New pages, if the limit has room.
                if live_bytes > 0 {
                    lender.stay_within_memory(need);
                }
                if lender.lend_new_pages(need, taker)? {
                    return Ok(());
                }
                // 5. Pages that are asked back.
                let Err(refusal) = lender.lend_reclaimed_pages(need, taker) else {
                    return Ok(());
                };
                // 6. Room in a page of the pool's other heaps.
                if matches!(refusal, Refusal::Limit { .. }) && taker.take_elsewhere() {
                    return Ok(());
                }
                refusal
            };
            // 7. The user's hooks, and then all of it again.
            let error = self.explain(verb, &refusal, need.len);
            if !hooks.call(self, &refusal, &error) {
                return Err(Refused { error, line: refusal.line(), refusal });
            }
        }
    }
}
