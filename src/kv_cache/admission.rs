//! Admitting a request in one call.

#![forbid(unsafe_code)]

use std::fmt;
use std::time::Duration;

use super::cache::KvCache;
use super::sequence::{Prompt, Sequence, Wish};
use crate::error::{Result, error};
use crate::lender::Arrival;
use crate::pool::{Hooks, Pool, Refused, Waiter, Waiting};

/// Options for admitting a request: [`build`](Self::build) it, or `.await` it.
///
/// The result is a child pool and a sequence with the cached prefix, or one in each of several caches.
/// The sequence has room to grow that nobody else can take, until it and its forks are dropped. Its
/// blocks count as the child's, and so against the limits of the child's ancestors. A block that
/// requests share counts once, against the nearest pool that they are all in.
///
/// ```
/// use device_arena::{CpuDevice, KvCache, Pool};
///
/// let pool = Pool::builder(CpuDevice::new()?).limit(64 << 20).build()?;
/// let cache = KvCache::builder(&pool, 8, 512).build()?; // 4 KiB a token
/// let prompt: Vec<u32> = (0..1000).collect();
///
/// let (request, mut sequence) = cache.admit(&prompt, 8192).reserve(8 << 20).build()?;
/// assert_eq!(pool.available(), (24 << 20) - cache.block_stride()); // less the null block
/// sequence.grow(8192)?;
/// assert_eq!(request.stats().live_bytes(), 32 << 20);
/// assert!(cache.admit(&prompt, 12_000).build().unwrap_err().is_temporary());
/// # Ok::<(), device_arena::Error>(())
/// ```
#[must_use]
pub struct Admission<S = Sequence> {
    wish: Wish,
    /// `None` if there is no cache.
    parent: Option<Pool>,
    wait: Duration,
    /// Makes the result of a sequence for each cache.
    finish: fn(Vec<Sequence>) -> S,
}

impl KvCache {
    /// Starts to admit a request whose sequence is to reach so many `tokens`, the prompt included.
    /// It gets room for its whole prompt in any case. [`Prompt::admit`] takes a name space and keys too.
    ///
    /// With a [window](super::KvCacheBuilder::window), the room is for computing the prompt at once,
    /// and then for growing by up to a block's tokens at a time.
    pub fn admit(&self, prompt: &[u32], tokens: usize) -> Admission {
        Prompt::new(prompt).admit(self, tokens)
    }
}

impl Prompt<'_> {
    /// As [`KvCache::admit`].
    pub fn admit(&self, cache: &KvCache, tokens: usize) -> Admission {
        let Admission { wish, parent, wait, .. } = self.admit_all([cache], tokens);
        Admission { wish, parent, wait, finish: |mut sequences| sequences.swap_remove(0) }
    }

    /// The same for a model that mixes kinds of layer. It gives the sequences that
    /// [`lookup_all`](Self::lookup_all) would, with room in every cache or in none.
    pub fn admit_all<'c>(
        &self,
        caches: impl IntoIterator<Item = &'c KvCache>,
        tokens: usize,
    ) -> Admission<Vec<Sequence>> {
        let stores: Vec<_> = caches.into_iter().map(|cache| cache.0.clone()).collect();
        let pools = stores.iter().map(|store| &store.pool);
        let parent = pools.max_by_key(|pool| pool.state().lineage().count()).cloned();
        let wish = Wish::new(self, stores, tokens);
        Admission { wish, parent, wait: Duration::ZERO, finish: |sequences| sequences }
    }
}

impl<S> Admission<S> {
    /// Keeps this much more room for the child's own blocks, such as activations, as
    /// [`ChildBuilder::reserve`](crate::pool::ChildBuilder::reserve) does. A sequence that grows past
    /// what was admitted draws on it too.
    pub fn reserve(mut self, bytes: usize) -> Self {
        self.wish.reserve = bytes;
        self
    }

    /// The child's parent, such as a tenant. It is the cache's pool, as by default, or one within that.
    pub fn under(mut self, parent: &Pool) -> Self {
        self.parent = self.parent.and(Some(parent.clone()));
        self
    }

    /// How long [`build`](Self::build) may wait for room, in one line with
    /// [child pools](crate::pool::ChildBuilder::wait). `.await` takes no account of this, and waits
    /// until it is dropped.
    pub fn wait(mut self, most: Duration) -> Self {
        self.wait = most;
        self
    }

    /// Admits the request, or changes nothing but the pools' count of failures.
    ///
    /// # Errors
    /// `OutOfMemory` if there is no room in time, or while earlier requests wait for it. That is
    /// [temporary](crate::Error::is_temporary), unless the request would pass a limit or `max_blocks`
    /// if it were alone with the caches' null blocks. `InvalidInput` if the parent is not within each
    /// cache's pool, or unless the caches are one or more, and all different.
    pub fn build(self) -> Result<(Pool, S)> {
        let Some(parent) = &self.parent else { return Err(no_cache()) };
        let request = parent.child().open();
        let attempt = |arrival, hooks| self.attempt(parent, &request, arrival, hooks);
        Waiter::new(parent.state()).wait(self.wait, attempt)
    }

    fn attempt(
        &self,
        parent: &Pool,
        request: &Pool,
        arrival: Arrival,
        hooks: Hooks,
    ) -> Result<(Pool, S), Refused> {
        let sequences = self.wish.attempt(parent.state(), request.state(), arrival, hooks)?;
        Ok((request.clone(), (self.finish)(sequences)))
    }
}

fn no_cache() -> crate::Error {
    error!(InvalidInput, "cannot admit a request to no KV cache")
}

impl<S: 'static> IntoFuture for Admission<S> {
    type Output = Result<(Pool, S)>;
    type IntoFuture = Waiting<(Pool, S)>;

    fn into_future(self) -> Self::IntoFuture {
        let Some(parent) = self.parent.clone() else { return Waiting::failed(no_cache()) };
        let (state, request) = (parent.state().clone(), parent.child().open());
        Waiting::new(&state, move |arrival, hooks| self.attempt(&parent, &request, arrival, hooks))
    }
}

impl<S> fmt::Debug for Admission<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission")
            .field("tokens", &self.wish.tokens)
            .field("reserve", &self.wish.reserve)
            .field("wait", &self.wait)
            .finish_non_exhaustive()
    }
}
