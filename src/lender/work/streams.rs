//! Finding out which free pages their last users have finished with.

#![forbid(unsafe_code)]

use crate::error::{ErrorKind, Result, error};
use crate::lender::fence::Fence;
use crate::lender::need::Need;
use crate::lender::shared::Lender;
use crate::lender::state::{State, Unfinished, Urge, User};

impl Lender {
    /// Lets `need` have the free pages that other streams have finished with. False if there were
    /// none to ask about.
    pub(super) fn settle_for(&self, need: &Need<'_>) -> Result<bool> {
        let has_addresses = self.settle_left_behind(false)?;
        Ok(self.settle(|user| !user.precedes(need), false)? || has_addresses)
    }

    /// Lets every stream have the free pages that the `wanted` users have finished with. With
    /// `wait`, the host waits for them to finish. False if they have no such pages.
    pub(super) fn settle(&self, wanted: impl Fn(&User) -> bool, wait: bool) -> Result<bool> {
        let ids: Vec<_> = self.with(|state| {
            let batches = state.unfinished.batches.iter();
            batches.filter(|batch| wanted(&batch.user)).map(|batch| batch.id).collect()
        });
        for &id in ids.iter().rev() {
            self.settle_batch(|state| &mut state.unfinished, id, wait)?;
        }
        Ok(!ids.is_empty())
    }

    /// Lets pages go to the addresses that others have moved from, where the work on those has
    /// finished. With `wait`, the host waits for that. False if there were none such.
    pub(super) fn settle_left_behind(&self, wait: bool) -> Result<bool> {
        let batches: Vec<_> = self.with(|state| {
            state.left_behind.batches.iter().map(|it| (it.id, it.user.clone())).collect()
        });
        let (mut has_settled, mut running) = (false, Vec::new());
        for (id, user) in batches {
            // A stream's later batch stays open meanwhile, so it has two at most.
            if running.contains(&user) {
                continue;
            }
            if self.settle_batch(|state| &mut state.left_behind, id, wait)? {
                has_settled = true;
            } else {
                running.push(user);
            }
        }
        Ok(has_settled)
    }

    /// For a request that no other addresses would serve.
    pub(super) fn wait_for_left_behind(&self) -> Result<()> {
        // Another thread may have been quicker.
        if self.settle_left_behind(true)? || self.with(|it| it.left_behind.batches.is_empty()) {
            return Ok(());
        }
        let id = self.device().id();
        Err(error!(
            Capturing,
            "{id}: cannot reuse the addresses of moved pages during graph capture"
        ))
    }

    /// Whether the batch has finished.
    fn settle_batch(
        &self,
        list: fn(&mut State) -> &mut Unfinished,
        id: u64,
        wait: bool,
    ) -> Result<bool> {
        // Under PyTorch's rules, only a request at the limit or a trim waits for the whole GPU.
        let can_tell =
            |user: &User| wait || matches!(user, User::Stream(_)) || !self.has_pytorch_rules();
        let sealed = self.with(|state| {
            let at = list(state).position(id)?;
            let batch = &mut list(state).batches[at];
            batch.is_sealed |= can_tell(&batch.user) || batch.pages.total() == 0;
            Some((batch.user.clone(), batch.event.take(), batch.pages.total() == 0))
        });
        let Some((user, mut event, is_empty)) = sealed else { return Ok(true) };
        let has_passed = match user {
            _ if is_empty => true,
            User::Stream(stream) => {
                let mut fence = Fence { event: event.take(), ..Fence::later(stream) };
                let has_passed = fence.has_passed(wait)?;
                event = fence.event;
                has_passed
            }
            _ if !can_tell(&user) => false,
            User::Forks(_) | User::AnyStream => match self.device().synchronize() {
                Ok(()) => true,
                Err(error) if error.kind() == ErrorKind::Capturing => false,
                Err(error) => return Err(error),
            },
        };
        // Dropping a stream or an event calls the driver, so that is left until after the lock.
        let _finished = self.with(|state| {
            let at = list(state).position(id)?;
            if has_passed {
                return Some(list(state).batches.remove(at));
            }
            std::mem::swap(&mut list(state).batches[at].event, &mut event);
            None
        });
        Ok(has_passed)
    }

    /// Waits for the work on all free and empty pages, and on the addresses that pages have left. A
    /// capture that begins next can then have any of them.
    pub fn finish_all_work(&self) -> Result<()> {
        self.collect_empty_pages(Urge::Trim)?;
        self.settle(|_| true, true)?;
        self.settle_left_behind(true).map(drop)
    }

    /// The users of free pages that `need` cannot wait for, because of a capture.
    pub(super) fn users_in_captures(&self, need: &Need<'_>) -> Vec<User> {
        let mut users: Vec<_> = self.with(|state| {
            let batches = state.unfinished.batches.iter();
            batches.filter(|it| it.pages.total() > 0).map(|it| it.user.clone()).collect()
        });
        users.retain(|user| {
            !user.precedes(need)
                && user.is_out_of_reach(self.device().stream())
                && user.capture_with(need).is_none()
        });
        users
    }
}
