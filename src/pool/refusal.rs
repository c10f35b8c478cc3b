//! The end of a request that the lender refuses: the caller's hooks, and then the error.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::account::Account;
use super::lender::{PoolId, Refusal, Turn};
use crate::error::{Error, ErrorKind, Result, Size, error};
use crate::sync::{self, emit};

sync::thread_local!(static IN_HOOK: Cell<bool> = Cell::new(false));

impl Account {
    /// Repeats `attempt`, a request for `len` bytes, for as long as a hook frees memory for it.
    pub fn persist<T>(&self, len: usize, attempt: impl FnMut() -> Result<T, Refusal>) -> Result<T> {
        self.with_hooks("allocate", len, attempt).inspect_err(|error| self.note_failure(error))
    }

    /// The same without counting a failure. `verb` says in the error what could not be done.
    pub(super) fn with_hooks<T>(
        &self,
        verb: &str,
        len: usize,
        mut attempt: impl FnMut() -> Result<T, Refusal>,
    ) -> Result<T> {
        // For each pool from this one up, how things stood when its hook was last called.
        let mut called = Vec::new();
        loop {
            let refusal = match attempt() {
                Ok(done) => return Ok(done),
                Err(refusal) => refusal,
            };
            // A pool above the limit that is in the way has nothing to free that would help.
            let pools = 1 + self.lineage().take_while(|it| it.id != refusal.pool()).count();
            let error = self.explain(verb, refusal, len);
            called.resize(called.len().max(pools), None);
            let mut hooks = self.lineage().zip(&mut called).take(pools);
            if !hooks.any(|(account, called)| account.call_hook(&error, called)) {
                return Err(error);
            }
        }
    }

    /// Whether the hook wants another attempt. It is called again only if something has changed
    /// since it was last `called`, and never for a request that a hook or an eviction makes.
    fn call_hook(&self, error: &Error, called: &mut Option<u64>) -> bool {
        let hook = self.hook.lock().clone();
        let Some(hook) = hook.filter(|_| error.kind() == ErrorKind::OutOfMemory) else {
            return false;
        };
        let stats = self.lineage().last().unwrap_or(self).meter.stats();
        let now = stats.allocations - stats.live_blocks as u64 + self.lender.progress();
        if called.replace(now) == Some(now)
            || Turn::is_taken()
            || IN_HOOK.with(|it| it.replace(true))
        {
            return false;
        }
        let _leave = scopeguard::guard((), |()| IN_HOOK.with(|flag| flag.set(false)));
        hook(error)
    }

    pub(super) fn note_failure(&self, error: &Error) {
        self.lineage().for_each(|account| _ = account.meter.failures.fetch_add(1, Relaxed));
        let error = error.clone();
        emit(move || tracing::warn!(%error, "pool allocation failed"));
    }

    /// Refuses at once what no pages that are asked back could make room for.
    pub fn check_limit(&self, len: usize) -> Result<(), Refusal> {
        let is_passed = |account: &&Self| {
            let most = account.limit().min(self.lender.ceiling());
            let is_over = |live: usize| live.saturating_add(len) > most;
            is_over(account.meter.live_bytes_at_most()) && is_over(account.meter.stats().live_bytes)
        };
        self.lineage().filter(is_passed).last().map_or(Ok(()), |it| Err(Refusal::Hopeless(it.id)))
    }

    /// "3 MiB is live in 2 blocks", with what is reserved, and the number of live bytes.
    pub(super) fn describe_live(&self) -> (String, usize) {
        let stats = self.meter.stats();
        let (live, blocks) = (stats.live_bytes, stats.live_blocks);
        let noun = if blocks == 1 { "block" } else { "blocks" };
        let mut text = format!("{} is live in {blocks} {noun}", Size(live));
        if let (reserved @ 1.., _) = self.lender.kept_from_use(self.id) {
            text += &format!(", child pools have reserved {} more", Size(reserved));
        }
        (text, live)
    }

    pub(super) fn explain(&self, verb: &str, refusal: Refusal, len: usize) -> Error {
        let (lender, pool) = (&self.lender, refusal.pool());
        let binding = self.lineage().find(|it| it.id == pool).unwrap_or(self);
        let ((live_text, live), bytes) = (binding.describe_live(), binding.limit());
        let whose = match pool {
            _ if pool != self.id => "a parent pool's",
            PoolId::ROOT => "the",
            _ => "the child pool's",
        };
        let (limit, ceiling, capacity) =
            (Size(bytes), Size(lender.ceiling()), lender.device().capacity());
        let is_limited = bytes < capacity;
        let (why, by_limit) = match refusal {
            Refusal::Other(error) if error.kind() != ErrorKind::OutOfMemory => return error,
            Refusal::Other(error) => return error.with_sizes(len, Some(live), None),
            Refusal::Hopeless(_) if live.saturating_add(len) > bytes => {
                (format!("{whose} limit is {limit}"), true)
            }
            Refusal::Limit { .. } | Refusal::Hopeless(_) if is_limited && lender.paged => {
                let page = Size(lender.page.get());
                let rule = format!("each page of {page} that a block touches counts whole");
                (format!("{whose} limit is {limit}, against which {rule}"), true)
            }
            Refusal::Limit { .. } | Refusal::Hopeless(_) if is_limited => {
                (format!("{whose} limit is {limit}"), true)
            }
            _ if lender.ceiling() < capacity => {
                (format!("no free range is that long within the limit of {ceiling}"), true)
            }
            _ => {
                let mut why = format!(
                    "addresses ran out: no free range is that long within the capacity of {ceiling}"
                );
                if let (_, bytes @ 1..) = lender.kept_from_use(pool) {
                    let bytes = Size(bytes);
                    why +=
                        &format!(", of which KV caches and growable blocks have set aside {bytes}");
                }
                (why + "; build the device with a larger capacity", false)
            }
        };
        let (id, wanted) = (lender.device().id(), Size(len));
        let error = error!(OutOfMemory, "{id}: cannot {verb} {wanted}: {live_text}, and {why}");
        error.with_sizes(len, Some(live), by_limit.then_some(bytes))
    }
}
