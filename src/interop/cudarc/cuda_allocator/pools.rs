//! Which pool serves a call: its context's, or the one that its thread has chosen.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaContext;

use crate::device::cuda::current;
use crate::error::{Result, error};
use crate::pool::Pool;

const MOST_CONTEXTS: usize = 64;

/// Filled from the start and never emptied, so that a call reads it with no lock.
static SERVED: [OnceLock<Served>; MOST_CONTEXTS] = [const { OnceLock::new() }; MOST_CONTEXTS];

// The innermost choice is last.
thread_local!(static CHOSEN: RefCell<Vec<Pool>> = const { RefCell::new(Vec::new()) });

/// A context whose allocations go to a pool.
pub(super) struct Served {
    pub context: Arc<CudaContext>,
    pub installed: Pool,
}

/// While this lives, its thread's calls go to the chosen pool, if that is of an installed one's family.
pub(in crate::interop) struct Choice(PhantomData<*mut ()>);

/// Runs `work` with `pool` as this thread's allocator on its GPU, in place of the installed pool.
///
/// What `work` allocates counts against `pool` until it is freed, wherever and whenever that is. Calls
/// nest, also for different GPUs. A child [for graphs](crate::pool::ChildBuilder::for_graphs) serves
/// the captures that `work` begins, which then share its memory, and leaves all else to its parent.
///
/// # Errors
/// `InvalidInput` unless `pool` is of an installed pool's family. `work` is then not run.
pub fn with_pool<R>(pool: &Pool, work: impl FnOnce() -> R) -> Result<R> {
    if !Served::all().any(|served| served.is_related_to(pool)) {
        return Err(error!(
            InvalidInput,
            "{}: the pool can serve no thread until it or another of its family has been given to \
             `install_cuda_allocator!`",
            pool.device().id()
        ));
    }
    let _chosen = Choice::new(pool);
    Ok(work())
}

impl Served {
    pub fn add(pool: &Pool, context: &Arc<CudaContext>) -> Result<()> {
        let id = pool.device().id();
        if pool.state().for_graphs {
            return Err(error!(InvalidInput, "{id}: a pool for graphs can serve only captures"));
        }
        for slot in &SERVED {
            let new = || Self { context: context.clone(), installed: pool.clone() };
            let served = slot.get_or_init(new);
            if Arc::ptr_eq(served.installed.state(), pool.state()) {
                return Ok(());
            }
            if served.handle() == context.cu_ctx().addr() {
                return Err(error!(
                    InvalidInput,
                    "{id}: another pool is the CUDA allocator already; use `with_pool` for a child"
                ));
            }
        }
        Err(error!(InvalidInput, "{id}: pools serve {MOST_CONTEXTS} contexts already"))
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        SERVED.iter().map_while(OnceLock::get)
    }

    /// That of the context with this handle.
    pub fn of(context: usize) -> Option<&'static Self> {
        Self::all().find(|served| served.handle() == context)
    }

    /// That of the calling thread's context.
    pub fn current() -> Option<&'static Self> {
        let any = Self::all().next()?;
        Self::of(current(any.installed.device().id()).ok()?.addr())
    }

    pub fn handle(&self) -> usize {
        self.context.cu_ctx().addr()
    }

    /// The pool for the calling thread's work outside any capture.
    pub fn pool(&self) -> Pool {
        let ordinary = self.chosen().lineage().find(|pool| !pool.state().for_graphs);
        ordinary.expect("a root pool is not for graphs")
    }

    /// The memory for a graph that the calling thread captures.
    pub fn pool_for_graph(&self) -> Result<Pool> {
        let chosen = self.chosen();
        if chosen.state().for_graphs { Ok(chosen) } else { chosen.child().for_graphs().build() }
    }

    fn chosen(&self) -> Pool {
        let innermost = |pools: &RefCell<Vec<Pool>>| {
            pools.borrow().iter().rfind(|pool| self.is_related_to(pool)).cloned()
        };
        CHOSEN.try_with(innermost).ok().flatten().unwrap_or_else(|| self.installed.clone())
    }

    fn is_related_to(&self, pool: &Pool) -> bool {
        Arc::ptr_eq(&self.installed.state().lender, &pool.state().lender)
    }
}

impl Choice {
    pub fn new(pool: &Pool) -> Self {
        // A thread that has lost its list is about to end.
        let _ = CHOSEN.try_with(|pools| pools.borrow_mut().push(pool.clone()));
        Self(PhantomData)
    }
}

impl Drop for Choice {
    fn drop(&mut self) {
        let _last = CHOSEN.try_with(|pools| pools.borrow_mut().pop());
    }
}
