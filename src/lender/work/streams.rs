//! Finding out which free pages their last users have finished with.

#![forbid(unsafe_code)]

use crate::error::{ErrorKind, Result};
use crate::lender::fence::Fence;
use crate::lender::need::Need;
use crate::lender::shared::Lender;
use crate::lender::state::User;

impl Lender {
    /// Lets `need` have the free pages that other streams have finished with. False if there were
    /// none to ask about.
    pub(super) fn settle_for(&self, need: &Need<'_>) -> Result<bool> {
        self.settle(|user| !user.is(need.stream), false)
    }

    /// Lets every stream have the free pages that the `wanted` users have finished with. With
    /// `wait`, the host waits for them to finish. False if they have no such pages.
    pub(super) fn settle(&self, wanted: impl Fn(&User) -> bool, wait: bool) -> Result<bool> {
        let ids: Vec<_> = self.with(|state| {
            let batches = state.unfinished.batches.iter();
            batches.filter(|batch| wanted(&batch.user)).map(|batch| batch.id).collect()
        });
        for &id in ids.iter().rev() {
            self.settle_batch(id, wait)?;
        }
        Ok(!ids.is_empty())
    }

    fn settle_batch(&self, id: u64, wait: bool) -> Result<()> {
        let sealed = self.with(|state| {
            let at = state.unfinished.position(id)?;
            let batch = &mut state.unfinished.batches[at];
            batch.is_sealed = true;
            Some((batch.user.clone(), batch.event.take(), batch.pages.total() == 0))
        });
        let Some((user, mut event, is_empty)) = sealed else { return Ok(()) };
        let has_passed = match user {
            _ if is_empty => true,
            User::Stream(stream) => {
                let mut fence = Fence { event: event.take(), ..Fence::later(stream) };
                let has_passed = fence.has_passed(wait)?;
                event = fence.event;
                has_passed
            }
            User::AnyStream => match self.device().synchronize() {
                Ok(()) => true,
                Err(error) if error.kind() == ErrorKind::Capturing => false,
                Err(error) => return Err(error),
            },
        };
        // Dropping a stream or an event calls the driver, so that is left until after the lock.
        let _finished = self.with(|state| {
            let at = state.unfinished.position(id)?;
            if has_passed {
                return Some(state.unfinished.batches.remove(at));
            }
            std::mem::swap(&mut state.unfinished.batches[at].event, &mut event);
            None
        });
        Ok(())
    }

    /// The users of free pages that are being captured into a graph. No other stream can wait for
    /// them.
    pub(super) fn users_in_captures(&self, need: &Need<'_>) -> Vec<User> {
        let mut users: Vec<_> =
            self.with(|state| state.unfinished.batches.iter().map(|it| it.user.clone()).collect());
        users.retain(|user| !user.is(need.stream) && user.is_capturing());
        users
    }
}
