//! A CUDA graph that owns its memory.

use std::fmt;

use crate::device::Stream;
use crate::device::cuda::{Executable, Queue};
use crate::error::{Error, Result};
use crate::pool::{Pool, Request};

/// A CUDA graph from [`Pool::capture`], with the memory that it was captured on. Nothing else gets
/// that memory while the graph lives.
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
    /// that share it must be replayed one at a time.
    ///
    /// A block from before the capture is kept with the graph if `work` drops it, unless it is
    /// another graph's output. Otherwise the caller keeps it for as long as the graph is replayed.
    ///
    /// # Errors
    /// That of `work`. `InvalidInput` for the default stream, or one of another context;
    /// `Capturing` if it is being captured already, or `work` ruins the capture; `System`.
    pub fn capture<T, E: From<Error>>(
        &self,
        stream: &Stream,
        work: impl FnOnce(Request<'_>) -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        Stream::check(self.device().stream(), stream)?;
        let queue = Queue::of(stream)?;
        let memory = match self.state().for_graphs {
            true => self.clone(),
            false => self.child().for_graphs().build()?,
        };
        let capture = memory.begin_capture()?;
        let (executable, output) =
            Executable::capture(queue, || work(memory.request().stream(stream)));
        drop(capture);
        // The error of `work` may be the cause of the capture's.
        let (output, executable) = (output.transpose()?, executable?);
        Ok((Graph { executable, memory }, output.expect("a graph comes of work that has run")))
    }
}

impl Graph {
    /// Queues a replay on the stream that was captured.
    ///
    /// # Errors
    /// `System` if the driver fails.
    pub fn launch(&self) -> Result<()> {
        self.executable.launch()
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
