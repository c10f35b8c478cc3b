//! CUDA graphs that own their memory, or borrow it from an arena.

use std::fmt;
use std::marker::PhantomData;

use crate::arena::Arena;
use crate::device::cuda::Executable;
use crate::device::{Device, Stream, Streams};
use crate::error::{Error, Result, error};
use crate::pool::{Pool, Request};

/// A CUDA graph from [`Pool::capture`], with the memory that it was captured on and every pool's
/// block that it uses. Nothing else gets those while the graph lives.
///
/// ```no_run
/// use device_arena::{CudaDevice, Pool};
///
/// let pool = Pool::new(CudaDevice::new(0)?)?;
/// let stream = pool.device().stream().expect("a GPU has a stream");
/// let (graph, zeros) = pool.capture(stream, |memory| memory.zeros::<f32>(&[3]))?;
/// graph.launch()?;
/// assert_eq!(zeros.to_vec()?, [0.0; 3]);
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct Graph {
    executable: Executable,
    memory: Pool,
}

impl Pool {
    /// Captures what `work` queues on `stream` into a graph. `work` takes its blocks from the
    /// request that it is given, which is for that stream, and may drop them whenever it likes.
    ///
    /// The graph gets a new child pool. If this pool is [for
    /// graphs](crate::pool::ChildBuilder::for_graphs) already, it gets this one, and the graphs
    /// that share it replay one after another.
    ///
    /// Any other pool block that `work` copies, fills, makes an operand or a kernel argument of, or
    /// drops on a captured stream, stays live until the graph is dropped too. Memory of an arena, a
    /// plan or a KV cache cannot be kept: once it is freed, the graph refuses to launch.
    ///
    /// The host first waits for `stream`, and for the work on the family's free pages. During the
    /// capture, other threads get `Capturing` for fills and copies on its streams.
    ///
    /// # Errors
    /// That of `work`. `InvalidInput` for the default stream, or one of another context, or if
    /// `work` frees an arena's memory that it has used; `Capturing` if it is being captured already, or `work` ruins the capture; `System`.
    pub fn capture<T, E: From<Error>>(
        &self,
        stream: &Stream,
        work: impl FnOnce(Request<'_>) -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        Stream::check(self.device().stream(), stream)?;
        let memory = match self.state().for_graphs {
            true => self.clone(),
            false => self.child().for_graphs().build()?,
        };
        let pool = memory.state();
        pool.sleep.check()?;
        pool.replays.streams.get_or_init(|| Streams::new(stream).into());
        memory.prepare_for_capture();
        #[cfg(target_os = "linux")]
        let _chosen = super::cuda_allocator::Choice::new(&memory);
        let work = || work(memory.request().stream(stream));
        let (executable, output) = Executable::capture(stream, pool.allocator(), work)?;
        // A stream that has joined the capture may have earlier work on the pages that it was lent.
        memory.streams().iter().for_each(|stream| executable.follow(stream));
        Ok((Graph { executable, memory }, output))
    }
}

impl Graph {
    /// Queues a replay on the stream that was captured, after the work on the blocks that it uses.
    /// Their later fills and copies come after the replay.
    ///
    /// # Errors
    /// `InvalidInput` if memory of an arena, a plan or a KV cache that it uses has been freed.
    /// `Asleep` while any of its memory is. `Capturing` while its stream is being captured; `System` if the driver fails.
    pub fn launch(&self) -> Result<()> {
        self.memory.state().sleep.check()?;
        let stream = self.executable.stream();
        let replays = self.memory.state().replays.streams.get().expect("the pool has a graph");
        replays.follow_then(stream, || self.executable.launch())
    }

    /// The graph's child pool, for its figures or to capture another graph that shares it.
    pub fn memory(&self) -> &Pool {
        &self.memory
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("memory", &self.memory).finish()
    }
}

/// A CUDA graph from [`Arena::capture`]. It borrows the arena, which therefore cannot be reset.
///
/// ```no_run
/// use device_arena::{Arena, CudaDevice};
///
/// let arena = Arena::new(CudaDevice::new(0)?);
/// let (graph, zeros) = arena.capture(|| arena.zeros::<f32>(&[3]))?;
/// graph.launch()?;
/// assert_eq!(zeros.to_vec()?, [0.0; 3]);
/// # Ok::<(), device_arena::Error>(())
/// ```
///
/// ```compile_fail,E0502
/// # use device_arena::{Arena, CudaDevice};
/// let mut arena = Arena::new(CudaDevice::new(0)?);
/// let (graph, ()) = arena.capture(|| arena.zeros::<f32>(&[3]).map(drop))?;
/// arena.reset();
/// graph.launch()?;
/// # Ok::<(), device_arena::Error>(())
/// ```
pub struct ArenaGraph<'a> {
    executable: Executable,
    arena: PhantomData<&'a ()>,
}

impl<D: Device> Arena<D> {
    /// Captures what `work` queues on the arena's stream into a graph, as [`Pool::capture`] does.
    ///
    /// The memory of scopes that `work` opens is reused within the graph, and then stays in use until
    /// the arena is reset.
    ///
    /// # Errors
    /// As `Pool::capture`. `InvalidInput` unless the arena is on a CUDA device; `ScopeOpen`.
    pub fn capture<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(ArenaGraph<'_>, T), E> {
        let id = self.device().id();
        let stream = self.device().stream();
        let stream =
            stream.ok_or_else(|| error!(InvalidInput, "{id}: this device has no graphs"))?;
        self.device().prepare_for_capture();
        let capture = || Executable::capture(stream, self.allocator(), work);
        let (executable, output) = self.keeping_scopes(capture)?;
        Ok((ArenaGraph { executable, arena: PhantomData }, output))
    }
}

impl ArenaGraph<'_> {
    /// As [`Graph::launch`].
    ///
    /// # Errors
    /// As `Graph::launch`.
    pub fn launch(&self) -> Result<()> {
        self.executable.launch()
    }
}

impl fmt::Debug for ArenaGraph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArenaGraph").field("stream", self.executable.stream()).finish()
    }
}
