//! The error of a request that is refused.

use std::sync::atomic::Ordering::Relaxed;

use super::state::PoolState;
use crate::error::{Error, ErrorKind, Size, error};
use crate::lender::Refusal;
use crate::sync::defer;

impl PoolState {
    pub fn note_failure(&self, error: &Error) {
        for pool in self.lineage() {
            pool.counters.failures.fetch_add(1, Relaxed);
        }
        let error = error.clone();
        defer(move || tracing::warn!(%error, "pool allocation failed"));
    }

    /// "3 MiB is live in 2 blocks", with what is reserved, and the number of live bytes.
    pub(in crate::pool) fn describe_live(&self) -> (String, usize) {
        let stats = self.counters.stats();
        let (live, blocks) = (stats.live_bytes(), stats.live_blocks());
        let noun = if blocks == 1 { "block" } else { "blocks" };
        let mut text = format!("{} is live in {blocks} {noun}", Size(live));
        if let Some(absent @ 1..) = self.lender.absent(self.id).filter(|_| !self.sleep.is_set()) {
            text += &format!(" ({} of their pages sleep, and take no room)", Size(absent));
        }
        if let reserved @ 1.. = self.lender.unused_reservations(self.id) {
            text += &format!(", child pools have reserved {} more", Size(reserved));
        }
        (text, live)
    }

    /// The most that this pool could claim if nobody else had anything.
    pub fn most_ever(&self) -> usize {
        let lender = &self.lender;
        lender.page().round_down(lender.paging.budget_for(self.tightest_limit()))
    }

    /// Whether a block of `len` bytes would be served if nobody else had anything.
    pub fn could_fit(&self, len: usize) -> bool {
        len <= self.most_ever().min(self.tightest_limit()).min(self.lender.ceiling())
    }

    /// The error of a request for room that is more than `most`, which is all that there is.
    pub fn hopeless(&self, verb: &str, len: usize, most: usize) -> Error {
        let (id, wanted) = (self.lender.device().id(), Size(len));
        let why = format!("no more than {} could ever be had", Size(most));
        let error = error!(OutOfMemory, "{id}: cannot {verb} {wanted}: {why}");
        error.with_sizes(len, Some(self.counters.stats().live_bytes()), Some(most))
    }

    /// Says why `len` bytes cannot be had, and whether that may pass.
    pub(super) fn explain(&self, verb: &str, refusal: &Refusal, len: usize) -> Error {
        let is_temporary = match refusal {
            Refusal::Other(error) if error.kind() != ErrorKind::OutOfMemory => false,
            Refusal::Other(_) => self.could_fit(len) && len <= self.lender.device_memory(),
            // A growable block may set more addresses aside than the limit could back.
            Refusal::Addresses if self.lender.paging.has_spare_addresses() => {
                len <= self.lender.ceiling()
            }
            _ => self.could_fit(len),
        };
        self.describe(verb, refusal, len).temporary(is_temporary)
    }

    /// The error, with the figures of the pool that is in the way.
    fn describe(&self, verb: &str, refusal: &Refusal, len: usize) -> Error {
        let (lender, device) = (&self.lender, self.lender.device());
        let pool = self.lineage().find(|it| it.id == refusal.highest_pool()).unwrap_or(self);
        let ((live_text, live), limit) = (pool.describe_live(), pool.limit());
        let whose = if pool.id != self.id {
            "a parent pool's"
        } else if pool.is_root() {
            "the"
        } else {
            "the child pool's"
        };
        let limit_text = format!("{whose} limit is {}", Size(limit));
        let (why, by_limit) = match refusal {
            Refusal::Other(error) if error.kind() != ErrorKind::OutOfMemory => {
                return error.clone();
            }
            Refusal::Other(error) => return error.clone().with_sizes(len, Some(live), None),
            Refusal::Waiters(_) => {
                (format!("{limit_text}, at which earlier reservations are still waiting"), true)
            }
            Refusal::Limit { .. } if live.saturating_add(len) > limit => (limit_text, true),
            Refusal::Limit { .. } if limit < device.capacity() => {
                (format!("{limit_text}, against which {}", lender.paging.rounding_rule()), true)
            }
            _ if lender.ceiling() < device.capacity() => {
                let ceiling = Size(lender.ceiling());
                (format!("no free range is that long within the limit of {ceiling}"), true)
            }
            _ => (self.explain_addresses(), false),
        };
        let (id, wanted) = (device.id(), Size(len));
        let error = error!(OutOfMemory, "{id}: cannot {verb} {wanted}: {live_text}, and {why}");
        error.with_sizes(len, Some(live), by_limit.then_some(limit))
    }

    fn explain_addresses(&self) -> String {
        let capacity = Size(self.lender.ceiling());
        let mut why = format!(
            "addresses ran out: no free range is that long within the capacity of {capacity}"
        );
        if let bytes @ 1.. = self.lender.addresses_set_aside() {
            why +=
                &format!(", of which KV caches and growable blocks have set aside {}", Size(bytes));
        }
        why + "; build the device with a larger capacity"
    }
}
