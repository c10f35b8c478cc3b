//! Why an attempt failed, who is asked for help, and the error if nobody can.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;

use super::shared::{Core, Locked, Tenant, Unused};
use crate::error::{Error, ErrorKind, Result, Size, error};
use crate::sync::{self, Backoff};

pub(crate) enum Refusal {
    /// The live bytes and the request alone exceed the limit or, without pages, the ceiling.
    Hopeless,
    /// With whole pages counted, the limit is `short` bytes too low.
    Limit {
        short: usize,
    },
    /// No range of addresses is long enough.
    Addresses,
    /// What is needed may be among the pages that other threads are moving.
    Busy,
    /// A tenant has reached a bound of its own, so no other can help.
    Quota(Error),
    Device(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}

sync::thread_local!(static IN_HOOK: Cell<bool> = Cell::new(false));

impl Core {
    /// Repeats `attempt`, a request for `len` bytes, for as long as anyone frees memory for it.
    pub(super) fn persist<T>(
        &self,
        len: usize,
        attempt: impl FnMut() -> Result<T, Refusal>,
    ) -> Result<T> {
        self.persist_for(None, len, attempt)
    }

    /// The same for a request of `tenant`, which is not asked to give way to itself.
    pub(super) fn persist_for<T>(
        &self,
        tenant: Option<&dyn Tenant>,
        len: usize,
        attempt: impl FnMut() -> Result<T, Refusal>,
    ) -> Result<T> {
        let mut asked = None;
        let result = self.with_tenants(tenant, len, attempt, |refusal| {
            let error = self.lock().explain(refusal, len);
            if self.ask_hook(&error, &mut asked) { Ok(()) } else { Err(error) }
        });
        result.inspect_err(|error| self.note_failure(error))
    }

    /// Repeats `attempt` for as long as tenants other than `except` give way to it. When none does,
    /// `refused` decides: its error ends the request, and `Ok` has it tried again.
    pub(super) fn with_tenants<T>(
        &self,
        except: Option<&dyn Tenant>,
        len: usize,
        mut attempt: impl FnMut() -> Result<T, Refusal>,
        mut refused: impl FnMut(Refusal) -> Result<()>,
    ) -> Result<T> {
        let (mut backoff, mut released) = (Backoff::default(), None);
        let has_changed = |released: &mut Option<usize>| {
            let now = self.books.lock().pages.released;
            released.replace(now) != Some(now)
        };
        loop {
            let refusal = match attempt() {
                Ok(done) => return Ok(done),
                Err(Refusal::Busy) => {
                    backoff.pause();
                    continue;
                }
                Err(refusal) => refusal,
            };
            match self.ask_tenants(except, &refusal, len)? {
                Some(true) => released = None,
                // A tenant may have given way to another thread since the attempt.
                Some(false) if has_changed(&mut released) => {}
                _ => refused(refusal)?,
            }
        }
    }

    /// Whether a tenant freed anything. `None` if there is none that could help.
    fn ask_tenants(
        &self,
        except: Option<&dyn Tenant>,
        refusal: &Refusal,
        len: usize,
    ) -> Result<Option<bool>> {
        let tenants = self.tenants(except);
        if tenants.is_empty() {
            return Ok(None);
        }
        let bytes = match refusal {
            // A cache is not emptied for a request that would fail anyway.
            &Refusal::Limit { short } if self.paged => {
                let mut idle = 0;
                let suffices = |tenant: &Arc<dyn Tenant>| {
                    idle += tenant.idle_bytes(short - idle);
                    idle >= short
                };
                if !tenants.iter().any(suffices) {
                    return Ok(Some(false));
                }
                short
            }
            Refusal::Addresses if !self.paged => len,
            Refusal::Device(error) if error.kind() == ErrorKind::OutOfMemory => len,
            _ => return Ok(None),
        };
        // Two tenants that took what the other is gathering could go on for ever.
        let kind = if except.is_some() { Unused::Cached } else { Unused::Any };
        for tenant in tenants {
            if tenant.give_up(kind, bytes)? {
                return Ok(Some(true));
            }
        }
        Ok(Some(false))
    }

    /// Whether the hook wants another attempt. It is asked again only if it has changed something
    /// since it was last `asked`, and never for a request that a hook makes.
    fn ask_hook(&self, error: &Error, asked: &mut Option<(u64, usize)>) -> bool {
        let hook = self.helpers.lock().hook.clone();
        let Some(hook) = hook.filter(|_| error.kind() == ErrorKind::OutOfMemory) else {
            return false;
        };
        let releases: u64 = self.tenants(None).iter().map(|tenant| tenant.releases()).sum();
        let all = self.lock();
        let stats = all.stats();
        let now = (stats.allocations - stats.live_blocks as u64 + releases, all.books.pages.limit);
        drop(all);
        if asked.replace(now) == Some(now) || IN_HOOK.with(|flag| flag.replace(true)) {
            return false;
        }
        let _leave = scopeguard::guard((), |()| IN_HOOK.with(|flag| flag.set(false)));
        hook(error)
    }

    pub(super) fn note_failure(&self, error: &Error) {
        let mut all = self.lock();
        all.books.failures += 1;
        all.finish();
        tracing::warn!(%error, "pool allocation failed");
    }
}

impl Locked<'_> {
    /// Refuses at once what no trade could make room for.
    pub fn check_limit(&self, len: usize) -> Result<(), Refusal> {
        let pages = &self.books.pages;
        let most = if self.core.paged { pages.limit } else { pages.ceiling };
        match self.live_bytes().saturating_add(len).saturating_sub(most) {
            0 => Ok(()),
            _ => Err(Refusal::Hopeless),
        }
    }

    /// "3 MiB is live in 2 blocks".
    pub fn describe_live(&self) -> String {
        let blocks = self.stats().live_blocks;
        let noun = if blocks == 1 { "block" } else { "blocks" };
        format!("{} is live in {blocks} {noun}", Size(self.live_bytes()))
    }

    fn explain(&self, refusal: Refusal, len: usize) -> Error {
        let (core, pages, live) = (self.core, &self.books.pages, self.live_bytes());
        let (limit, ceiling) = (Size(pages.limit), Size(pages.ceiling));
        let limited = pages.ceiling < core.device().capacity();
        let (why, by_limit) = match refusal {
            Refusal::Device(error) if error.kind() != ErrorKind::OutOfMemory => return error,
            Refusal::Device(error) | Refusal::Quota(error) => {
                return error.with_sizes(len, Some(live), None);
            }
            Refusal::Hopeless
                if core.paged || limited || live.saturating_add(len) > pages.limit =>
            {
                (format!("the limit is {limit}"), true)
            }
            Refusal::Limit { .. } | Refusal::Busy => {
                let page = Size(core.page.get());
                let rule = format!("each page of {page} that a block touches counts whole");
                (format!("the limit is {limit}, against which {rule}"), true)
            }
            Refusal::Addresses if limited => {
                (format!("no free range is that long within the limit of {ceiling}"), true)
            }
            Refusal::Addresses | Refusal::Hopeless => {
                let mut why = format!(
                    "addresses ran out: no free range is that long within the capacity of {ceiling}"
                );
                if pages.set_aside > 0 {
                    let bytes = Size(pages.set_aside);
                    why +=
                        &format!(", of which KV caches and growable blocks have set aside {bytes}");
                }
                (why + "; build the device with a larger capacity", false)
            }
        };
        let (id, wanted, live_text) = (core.device().id(), Size(len), self.describe_live());
        let error = error!(OutOfMemory, "{id}: cannot allocate {wanted}: {live_text}, and {why}");
        error.with_sizes(len, Some(live), by_limit.then_some(pages.limit))
    }
}
