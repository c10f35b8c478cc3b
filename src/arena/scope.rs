//! Scopes: scratch memory that is freed when a closure returns.

use std::mem;

use super::Arena;
use super::bump::State;
use crate::block::DeviceInUse;
use crate::device::{Device, Source, Streams, forward_device, poison};
use crate::error::{Error, Result};

/// The arena that [`Arena::scope`] lends to its closure. A function that takes
/// `&Arena<impl Device>` accepts both.
pub type Scope<'a> = Arena<Lent>;

/// The parent's device, for as long as the parent allocates nothing.
///
/// The type hides that it borrows. An arena serves collections only over a `'static` device,
/// because a leaked arena would hand a borrowed one back uncleared. A scope cannot be leaked.
#[derive(Debug)]
pub struct Lent(&'static dyn Device);

// SAFETY: only a scope has one, and only behind `&`. The parent leaves the memory after its cursor
// alone while the scope is open, and the scope leaves the memory before it alone.
unsafe impl Device for Lent {
    forward_device!(self => self.0);
}

impl<D: Device> Arena<D> {
    /// Runs `work` with an arena whose blocks are freed when it returns or unwinds.
    ///
    /// Blocks made before the scope stay usable inside it and after it. Scopes nest.
    ///
    /// ```
    /// use device_arena::{Arena, CpuDevice};
    ///
    /// let arena = Arena::new(CpuDevice::new()?);
    /// let mut result = arena.zeros::<f32>(&[4])?;
    /// let used = arena.used_bytes();
    /// arena.scope(|scratch| {
    ///     let mut ones = scratch.empty::<f32>(&[1000])?;
    ///     ones.as_mut_slice()?.fill(1.0);
    ///     result.as_mut_slice()?[0] = ones.as_slice()?.iter().sum();
    ///     Ok(())
    /// })?;
    /// assert_eq!((result.as_slice()?[0], arena.used_bytes()), (1000.0, used));
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// What `work` returns, and `ScopeOpen` if a scope of this arena is open already. Whatever
    /// kept [`with_limit`](Self::with_limit) from returning pages, for as long as it does.
    #[inline]
    pub fn scope<R>(&self, work: impl FnOnce(&Scope<'_>) -> Result<R>) -> Result<R> {
        self.try_scope(work)
    }

    /// As [`scope`](Self::scope), for work that has an error type of its own.
    ///
    /// # Errors
    /// As [`scope`](Self::scope).
    #[inline]
    pub fn try_scope<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Scope<'_>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.check_ready()?;
        self.check_limit()?;
        let DeviceInUse { data, base, streams, device } = &self.memory;
        let streams = streams.as_ref().map(|it| {
            Streams::from_source(&it.own, Source::now(self.allocator()))
                .sleeping_with(self.device().sleep_flag())
        });
        // SAFETY: the scope is dropped before this function ends. Meanwhile `work` only borrows it,
        // and all that it gives out is tied to that borrow.
        let device = unsafe { mem::transmute::<&dyn Device, &'static dyn Device>(device) };
        let memory = DeviceInUse { data: *data, base: *base, streams, device: Lent(device) };
        let scope = Arena::starting_at(
            self.cursor.get(),
            self.warm.get(),
            self.alignment,
            self.held.get(),
            self.limit,
            memory,
        );
        // Declared so that they drop in the order: hand over, scope, reopen.
        let reopen = Reopen(self);
        let open = HandOver { parent: reopen.0, scope };
        self.shut();
        work(&open.scope)
    }

    /// What a graph knows the arena and its scopes by.
    #[inline]
    pub(crate) fn allocator(&self) -> usize {
        self.memory.base
    }

    /// Runs `work`. If it succeeds, all memory that its scopes had stays in use.
    #[cfg(feature = "cuda")]
    pub(crate) fn keeping_scopes<R, E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        self.check_ready()?;
        let earlier = self.peak.replace(self.cursor.get());
        let _restore = scopeguard::guard((), |()| self.peak.set(self.peak.get().max(earlier)));
        let result = work()?;
        self.cursor.set(self.cursor.get().max(self.peak.get()));
        Ok(result)
    }
}

/// Passes to the parent what the scope learned.
struct HandOver<'a, D: Device> {
    parent: &'a Arena<D>,
    scope: Scope<'a>,
}

impl<D: Device> Drop for HandOver<'_, D> {
    #[inline]
    fn drop(&mut self) {
        let Self { parent, scope } = self;
        parent.peak.set(parent.peak.get().max(scope.peak.get()).max(scope.cursor.get()));
        parent.warm.set(scope.warm.get().max(scope.cursor.get()));
        parent.held.set(scope.held.get());
        let joined = scope.join();
        if let (Some(own), Some(parents)) = (scope.memory.streams.take(), &parent.memory.streams)
            && !joined
        {
            own.all().iter().for_each(|stream| parents.remember(stream));
        }
        parent.state.set(if joined { State::Ready } else { State::Unjoined });
    }
}

/// Lets the parent allocate again.
struct Reopen<'a, D: Device>(&'a Arena<D>);

impl<D: Device> Drop for Reopen<'_, D> {
    #[inline]
    fn drop(&mut self) {
        let parent = self.0;
        poison::forbid(parent.memory.data, parent.used_bytes()..parent.offset(parent.peak.get()));
        parent.update_end();
    }
}
