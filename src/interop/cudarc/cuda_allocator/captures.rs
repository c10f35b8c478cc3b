//! The memory of the graphs that the program captures.
//!
//! ```text
//! cuStreamBeginCapture    a child pool for graphs, and a `Capture` on it
//! cuMemAllocAsync         on any stream of the capture: a block of that child
//! cuStreamEndCapture      the `Capture` ends
//! the last graph is gone  the child is dropped
//! ```
//!
//! The graph has a *user object* for its child. The driver shares that with every executable, clone and
//! replay, however they are made, and calls its destructor after the last of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use cudarc::driver::sys::{self, CUuserObject_flags, CUuserObjectRetain_flags};
use parking_lot::ReentrantMutex;

use super::entry::{Handle, SUCCESS};
use super::pools::Served;
use super::{next, streams};
use crate::device::cuda::{Announcement, Queue, call};
use crate::device::{GraphRecord, Stream};
use crate::error::{Result, error};
use crate::pool::{Capture, Pool};
use crate::sync::{Mutex, Rank};

/// Each graph's memory, by the number of its capture and by context: streams of other GPUs can join.
static MEMORY: Mutex<BTreeMap<u64, BTreeMap<usize, Pool>>> =
    Mutex::new(Rank::Leaf, BTreeMap::new());
/// The memory of graphs that the driver has destroyed.
static DESTROYED: Mutex<Vec<Pool>> = Mutex::new(Rank::Leaf, Vec::new());
/// How many of those have yet to be dropped in full.
static UNFREED: AtomicUsize = AtomicUsize::new(0);
/// How many there have ever been.
static EVER_DESTROYED: AtomicUsize = AtomicUsize::new(0);
/// Whether a capture may have kept memory from being freed. One on any GPU does that to them all.
static MAY_HAVE_PARKED: AtomicBool = AtomicBool::new(false);

/// The captures that began on streams that the program has made.
static ON_MADE: Mutex<Vec<Begun>> = Mutex::new(Rank::Leaf, Vec::new());
// Those on the thread's default streams, which end with the thread.
thread_local!(static ON_DEFAULT: RefCell<Vec<Begun>> = const { RefCell::new(Vec::new()) });

/// A capture that the program has begun. Dropping this ends it, if the program has not.
struct Begun {
    stream: Stream,
    handle: usize,
    /// `None` only during the drop.
    guard: Option<Capture>,
}

/// Gives a capture its memory, and the code of `begin`, which begins it on `stream`.
pub fn begin(
    served: &Served,
    stream: Stream,
    handle: Handle,
    begin: impl FnOnce() -> u32,
) -> Result<u32> {
    catch_up();
    let memory = served.pool_for_graph()?;
    let guard = Some(memory.begin_capture()?);
    let alone = Queue::of(&stream)?.close_gate();
    let code = begin();
    drop(alone);
    if code != SUCCESS {
        return Ok(code);
    }
    let begun = Begun { stream, handle: handle.expose_provenance(), guard };
    memory_or(served, &begun.stream, || Ok(memory))?;
    if streams::is_default(handle) {
        (ON_DEFAULT.try_with(|all| all.borrow_mut().push(begun)))
            .map_err(|_| error!(Capturing, "a thread that is ending cannot begin a capture"))?;
    } else {
        ON_MADE.lock().push(begun);
    }
    Ok(SUCCESS)
}

/// Ends the capture that began on `stream`, if there is one.
pub fn end(stream: &Stream) {
    let take = |all: &mut Vec<Begun>| {
        all.iter().position(|begun| begun.stream == *stream).map(|at| all.swap_remove(at))
    };
    let _made = take(&mut ON_MADE.lock());
    let _default = ON_DEFAULT.try_with(|all| take(&mut all.borrow_mut()));
}

/// The memory of the capture that `stream` is in, if it is in one.
///
/// One that was begun unseen, as through CUDA's runtime, gets its memory now.
pub fn memory_of(served: &Served, stream: &Stream) -> Result<Option<Pool>> {
    if !stream.raw().is_capturing() {
        return Ok(None);
    }
    memory_or(served, stream, || served.pool_for_graph()).map(Some)
}

fn memory_or(served: &Served, stream: &Stream, new: impl FnOnce() -> Result<Pool>) -> Result<Pool> {
    let (id, queue) = (served.installed.device().id(), Queue::of(stream)?);
    let Some(capture) = queue.capture() else {
        return Err(error!(
            Capturing,
            "{id}: cannot give a capture memory: it has been invalidated, this is the legacy \
             stream, or the driver is for a CUDA before 12.3"
        ));
    };
    let context = served.handle();
    if let Some(memory) = MEMORY.lock().get(&capture.id).and_then(|pools| pools.get(&context)) {
        return Ok(memory.clone());
    }
    let new = new()?;
    let mut all = MEMORY.lock();
    let pools = all.entry(capture.id).or_default();
    let earlier: Vec<_> = pools.values().map(|pool| pool.state().allocator()).collect();
    let memory = pools.entry(context).or_insert_with(|| new.clone()).clone();
    drop(all);
    if !earlier.is_empty() {
        // The graph has its user object already.
        for allocator in earlier {
            GraphRecord::add_scratch(allocator, memory.state().allocator());
        }
        return Ok(memory);
    }
    let (mut object, number) = (ptr::null_mut(), ptr::without_provenance_mut(capture.id as usize));
    let unsynced = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
    // SAFETY: the graph is being captured, and takes the object's one reference.
    let attach = || unsafe {
        call!(id, cuUserObjectCreate(&mut object, number, Some(on_destroyed), 1, unsynced))?;
        call!(id, cuGraphRetainUserObject(capture.graph, object, 1, moved))
    };
    if let Err(error) = queue.in_context(attach).and_then(|attached| attached) {
        let _unused = MEMORY.lock().remove(&capture.id);
        return Err(error);
    }
    Ok(memory)
}

/// Runs on a thread of the driver's, which may not call the driver, as dropping a pool can.
extern "C" fn on_destroyed(number: *mut c_void) {
    let Some(pools) = MEMORY.lock().remove(&(number.addr() as u64)) else { return };
    UNFREED.fetch_add(pools.len(), SeqCst);
    DESTROYED.lock().extend(pools.into_values());
    EVER_DESTROYED.fetch_add(1, SeqCst);
    // Without a thread, the next request does it.
    let _ = std::thread::Builder::new().name("device-arena".into()).spawn(catch_up);
}

/// A count that rises whenever the driver destroys a graph.
pub fn destroyed() -> usize {
    EVER_DESTROYED.load(SeqCst)
}

/// Frees the memory of destroyed graphs, and what has waited for captures to end.
pub fn catch_up() {
    free_destroyed();
    if MAY_HAVE_PARKED.load(SeqCst) && Announcement::lull().is_some() {
        free_parked();
    }
}

/// Has the first request after all captures wait for the GPUs, if a pool has parked anything.
pub fn note_parked() {
    MAY_HAVE_PARKED.store(true, SeqCst);
}

fn free_parked() {
    MAY_HAVE_PARKED.store(false, SeqCst);
    for served in Served::all() {
        if served.installed.free_parked().is_err() {
            note_parked();
        }
    }
}

/// Returns once the memory of every graph that the driver has destroyed is free.
fn free_destroyed() {
    /// Dropping a pool drops its hook, which may allocate.
    static FREEING: ReentrantMutex<()> = ReentrantMutex::new(());
    if UNFREED.load(SeqCst) == 0 {
        return;
    }
    let _freeing = FREEING.lock();
    let pools = std::mem::take(&mut *DESTROYED.lock());
    let count = pools.len();
    drop(pools);
    note_parked();
    UNFREED.fetch_sub(count, SeqCst);
}

impl Drop for Begun {
    fn drop(&mut self) {
        // Its stream or its thread is ending, where the driver would end the capture too.
        if let Ok(queue) = Queue::of(&self.stream)
            && self.stream.raw().is_capturing()
        {
            let (stream, mut graph) =
                (ptr::with_exposed_provenance_mut(self.handle), ptr::null_mut());
            // SAFETY: the stream is alive, and nobody else gets the graph.
            let _ = queue.in_context(|| unsafe {
                if next::cuStreamEndCapture(stream, &mut graph) == SUCCESS {
                    sys::cuGraphDestroy(graph.cast());
                }
            });
        }
        self.guard = None;
        free_parked();
    }
}
