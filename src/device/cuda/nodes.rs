//! How far a stream has come in a graph that is being captured, read from the graph's nodes.
//!
//! ```text
//! main   A ── B ─────── E      E has passed C and D, since the side stream was joined.
//! side    ╲── C ── D ──╱       D has passed A, and not B.
//! ```

use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use cudarc::driver::sys::{CUgraph, CUresult, CUstream};
use foldhash::HashSet;

use super::context::Entered;
use super::driver::function;
use crate::device::CapturePoint;
use crate::sync::{Mutex, Rank};

/// `CU_STREAM_CAPTURE_STATUS_ACTIVE`.
const ACTIVE: u32 = 1;

/// `CUgraphEdgeData`. The driver refuses to answer without room for it, if any edge has some.
type Edge = u64;

/// Drivers have these from CUDA 12.3, and cudarc only if it is built for such a one.
struct Functions {
    ends: unsafe extern "C" fn(
        CUstream,
        *mut u32,
        *mut u64,
        *mut CUgraph,
        *mut *const usize,
        *mut *const Edge,
        *mut usize,
    ) -> CUresult,
    dependencies: unsafe extern "C" fn(usize, *mut usize, *mut Edge, *mut usize) -> CUresult,
}

/// The array in an answer lasts only until the next question, whichever thread asks that.
static ASKING: Mutex<()> = Mutex::new(Rank::Leaf, ());

static FUNCTIONS: LazyLock<Option<Functions>> = LazyLock::new(|| {
    // SAFETY: the types are those of `cuda.h`, where a node is a pointer.
    unsafe {
        Some(Functions {
            ends: function("cuStreamGetCaptureInfo_v3")?,
            dependencies: function("cuGraphNodeGetDependencies_v2")?,
        })
    }
});

/// The nodes that the stream's next work will come after, if it is being captured.
///
/// # Safety
/// The stream is alive, and of the entered context.
pub(super) unsafe fn ends(stream: CUstream, _: &Entered) -> Option<CapturePoint> {
    let ask = FUNCTIONS.as_ref()?.ends;
    let (mut status, mut capture, mut first, mut edges, mut count) = (0, 0, null(), null(), 0);
    let _asking = ASKING.lock();
    // SAFETY: the driver writes one of each. Its array lasts until the next call on the stream.
    unsafe {
        let code =
            ask(stream, &mut status, &mut capture, null_mut(), &mut first, &mut edges, &mut count);
        (code == CUresult::CUDA_SUCCESS && status == ACTIVE).then(|| {
            let nodes = (0..count).map(|index| *first.add(index)).collect();
            CapturePoint { capture, nodes }
        })
    }
}

/// A capture that is under way.
#[derive(PartialEq)]
pub(crate) struct Captured {
    /// The driver gives no other capture this number.
    pub id: u64,
    pub graph: CUgraph,
}

/// The capture that the stream is in. Unlike [`ends`], this may be asked while another thread adds
/// work.
///
/// # Safety
/// As [`ends`].
pub(super) unsafe fn capture_of(stream: CUstream, _: &Entered) -> Option<Captured> {
    let (ask, mut status, mut id, mut graph) = (FUNCTIONS.as_ref()?.ends, 0, 0, null_mut());
    let _asking = ASKING.lock();
    // SAFETY: the driver writes one of each, and leaves out what is null.
    let code = unsafe {
        ask(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut(), null_mut())
    };
    (code == CUresult::CUDA_SUCCESS && status == ACTIVE).then_some(Captured { id, graph })
}

/// The nodes that one stream has passed. They only grow in number, so each is asked about once.
#[derive(Default)]
pub(super) struct Passed {
    capture: Option<u64>,
    nodes: HashSet<usize>,
}

impl Passed {
    /// Whether `point` comes before `now`, where the stream is.
    ///
    /// # Safety
    /// The capture of `now` is still under way.
    pub unsafe fn includes(&mut self, now: CapturePoint, point: &CapturePoint) -> bool {
        if now.capture != point.capture {
            return false;
        }
        if self.capture.replace(now.capture) != Some(now.capture) {
            self.nodes.clear();
        }
        let mut unvisited = now.nodes;
        while let Some(node) = unvisited.pop() {
            if self.nodes.insert(node) {
                // SAFETY: the node is of the capture's graph.
                unvisited.extend(unsafe { dependencies(node) }.unwrap_or_default());
            }
        }
        point.nodes.iter().all(|node| self.nodes.contains(node))
    }
}

/// # Safety
/// The node's graph is alive.
unsafe fn dependencies(node: usize) -> Option<Vec<usize>> {
    let (ask, mut count) = (FUNCTIONS.as_ref()?.dependencies, 0);
    let succeeded = |code| (code == CUresult::CUDA_SUCCESS).then_some(());
    // SAFETY: without arrays, the driver writes only the count.
    succeeded(unsafe { ask(node, null_mut(), null_mut(), &mut count) })?;
    let (mut nodes, mut edges) = (vec![0; count], vec![0; count]);
    if count > 0 {
        // SAFETY: both arrays have room for `count`.
        succeeded(unsafe { ask(node, nodes.as_mut_ptr(), edges.as_mut_ptr(), &mut count) })?;
    }
    nodes.truncate(count);
    Some(nodes)
}
