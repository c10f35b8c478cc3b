//! What is recorded about a graph, from the start of its capture until it is dropped.
//!
//! ```text
//!  a block's `Streams` ──uses──►  GraphRecord  ◄──owns── a `Graph`, or the pool of a `Capture`
//!                                      │
//!  dropped blocks      ◄──keeps────────┘
//! ```
//!
//! Memory that is used in a capture is *linked* to that capture's record. A pool's block that is
//! dropped while it has a link goes to the record, and is freed when the last of its graphs ends. Memory
//! that cannot be kept, such as an arena's at a reset, makes its graphs *stale*, and those never replay.
//!
//! A capture is *managed* if this crate begins it, ends it and launches its graph. The others are
//! only announced: their streams are not known, and their graphs may be replayed anywhere.

#![forbid(unsafe_code)]
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::{SleepFlag, Stream};
use crate::error::{Result, error};
use crate::sync::{Mutex, Rank, thread_id};

/// The captures of the whole process, since one can reach several pools and GPUs.
static UNDER_WAY: Mutex<Vec<Arc<GraphRecord>>> = Mutex::new(Rank::Leaf, Vec::new());
/// Their number, which is nearly always 0.
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// How many managed captures have begun.
static BEGUN: AtomicU64 = AtomicU64::new(0);

/// Which allocator some memory is of, and since when.
///
/// What a graph's own allocator serves during the capture is the graph's scratch memory. That is
/// reused within the graph, and needs no keeping: the allocator lets nobody else have it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Source {
    allocator: usize,
    since: u64,
}

impl Source {
    /// For memory that is served now. No two live allocators have the same `allocator`.
    pub fn now(allocator: usize) -> Self {
        Self { allocator, since: BEGUN.load(SeqCst) }
    }
}

pub(crate) struct GraphRecord {
    /// A managed capture's first stream. Otherwise only some stream of the context.
    stream: Stream,
    is_managed: bool,
    /// The driver's number for a managed capture, if it tells.
    id: Option<u64>,
    thread: usize,
    scratch: Source,
    /// The same for the other GPUs whose streams have joined the capture.
    joined_scratch: Mutex<Vec<Source>>,
    is_under_way: AtomicBool,
    has_ended: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    kept: Vec<Arc<dyn Send + Sync>>,
    /// The streams that the graph's memory belongs to. Every replay follows them.
    owners: Vec<Stream>,
    /// Other streams that have used it since the last replay. The next one follows them.
    visitors: Vec<Stream>,
    /// Streams of the capture that have earlier work on its scratch memory. Its end waits for them.
    awaited: Vec<Stream>,
    /// Whether any memory but its own scratch has been linked.
    borrows: bool,
    is_stale: bool,
    /// Those of the pools whose memory it uses.
    sleep: Vec<SleepFlag>,
}

/// The capture is known until this is dropped.
pub(crate) struct UnderWay(Arc<GraphRecord>);

/// The graph keeps its blocks until this is dropped.
pub(crate) struct GraphHold(pub Arc<GraphRecord>);

impl GraphRecord {
    /// For a capture that the driver has just begun on `stream`, whose earlier work has all finished.
    /// The caller has the context [to itself](Stream::hold_off_captures).
    pub fn manage(stream: &Stream, allocator: usize) -> (UnderWay, GraphHold) {
        let id = stream.capture_id();
        let scratch = Source { allocator, since: BEGUN.fetch_add(1, SeqCst) + 1 };
        Self { is_managed: true, id, ..Self::new(stream, scratch) }.begin()
    }

    /// For a capture that the caller is about to begin in the context of `stream`. All blocks of
    /// `allocator` count as its scratch memory.
    pub fn announce(stream: &Stream, allocator: usize) -> (UnderWay, GraphHold) {
        Self::new(stream, Source { allocator, since: 0 }).begin()
    }

    fn new(stream: &Stream, scratch: Source) -> Self {
        Self {
            stream: stream.to_remember(),
            is_managed: false,
            id: None,
            thread: thread_id(),
            scratch,
            joined_scratch: Mutex::new(Rank::Leaf, Vec::new()),
            is_under_way: true.into(),
            has_ended: false.into(),
            state: Mutex::new(Rank::Graph, State::default()),
        }
    }

    fn begin(self) -> (UnderWay, GraphHold) {
        let record = Arc::new(self);
        UNDER_WAY.lock().push(record.clone());
        COUNT.fetch_add(1, SeqCst);
        (UnderWay(record.clone()), GraphHold(record))
    }

    #[inline]
    pub fn any_under_way() -> bool {
        COUNT.load(SeqCst) > 0
    }

    fn under_way(wanted: impl Fn(&Self) -> bool) -> Vec<Arc<Self>> {
        if !Self::any_under_way() {
            return Vec::new();
        }
        UNDER_WAY.lock().iter().filter(|record| wanted(record)).cloned().collect()
    }

    /// Whether a capture is under way that `stream` could join. That may be on another GPU.
    pub fn any_can_reach(stream: &Stream) -> bool {
        !Self::under_way(|record| record.stream.shares_back_end_with(stream)).is_empty()
    }

    /// The capture that both streams are known to be in.
    pub fn of_both(one: &Stream, other: &Stream) -> Option<Arc<Self>> {
        match (&Self::of_stream(one)[..], &Self::of_stream(other)[..]) {
            ([one_in], [other_in]) if Arc::ptr_eq(one_in, other_in) => Some(one_in.clone()),
            _ => None,
        }
    }

    pub fn of_this_thread() -> Vec<Arc<Self>> {
        Self::under_way(|record| record.thread == thread_id())
    }

    /// The managed capture that began on `stream`. That stream has no unfinished work outside it.
    pub fn begun_on(stream: &Stream) -> Option<Arc<Self>> {
        Self::under_way(|record| record.launch_stream() == Some(stream)).pop()
    }

    /// The capture that `stream` is in or, where the driver cannot tell which, all that it may be in.
    pub fn of_stream(stream: &Stream) -> Vec<Arc<Self>> {
        if let Some(record) = Self::begun_on(stream) {
            return vec![record];
        }
        if !Self::any_under_way() || !stream.raw().is_capturing() {
            return Vec::new();
        }
        let Some(id) = stream.capture_id() else { return Self::under_way(|_| true) };
        let exact = Self::under_way(|record| record.id == Some(id));
        if exact.is_empty() { Self::under_way(|record| record.id.is_none()) } else { exact }
    }

    /// The stream on which a managed graph is captured and replayed.
    pub fn launch_stream(&self) -> Option<&Stream> {
        self.is_managed.then_some(&self.stream)
    }

    pub fn is_under_way(&self) -> bool {
        self.is_under_way.load(SeqCst)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Whether it is a managed capture that another thread makes.
    pub fn is_foreign(&self) -> bool {
        self.is_managed && self.thread != thread_id()
    }

    /// Whether the graph has to keep memory from `source`, which it uses.
    pub fn must_keep(&self, source: Source) -> bool {
        let has_it = |it: &Source| source.allocator == it.allocator && source.since >= it.since;
        !has_it(&self.scratch) && !self.joined_scratch.lock().iter().any(has_it)
    }

    /// Makes what `joined` serves from now on scratch memory too, in the captures on `allocator`.
    /// The caller keeps `joined` for as long as their graphs.
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    pub fn add_scratch(allocator: usize, joined: usize) {
        for record in Self::under_way(|record| record.scratch.allocator == allocator) {
            record.joined_scratch.lock().push(Source::now(joined));
        }
    }

    /// Notes that the graph uses memory that belongs to `owner`.
    pub fn add_memory(&self, owner: &Stream, must_keep: bool) {
        let mut state = self.state.lock();
        state.borrows |= must_keep;
        if self.must_follow(owner, &state.owners) {
            state.owners.push(owner.to_remember());
        }
    }

    /// Notes that the graph gets pages on which `stream` has work from before it joined the capture.
    /// Nobody can wait for that work until the capture ends, but nothing uses the pages till then.
    pub fn wait_at_end(&self, stream: &Stream) {
        self.add_memory(stream, false);
        let mut state = self.state.lock();
        if !state.awaited.contains(stream) {
            state.awaited.push(stream.clone());
        }
    }

    /// Forgets a stream that the owner of some of the graph's memory now stands in for.
    pub fn forget(&self, abandoned: &Stream) {
        let mut state = self.state.lock();
        state.owners.retain(|owner| owner != abandoned);
        state.visitors.retain(|visitor| visitor != abandoned);
    }

    /// The graph cannot replay while this flag is set.
    pub fn sleep_with(&self, flag: &SleepFlag) {
        let mut state = self.state.lock();
        if !state.sleep.contains(flag) {
            state.sleep.push(flag.clone());
        }
    }

    /// The two graphs share memory, so each replay of one follows those of the other.
    pub fn take_turns_with(&self, other: &Self) {
        if let (Some(own), Some(others)) = (self.launch_stream(), other.launch_stream()) {
            self.add_memory(others, false);
            other.add_memory(own, false);
        }
    }

    /// Notes that `stream` works on the graph's memory.
    pub fn add_visitor(&self, stream: &Stream) {
        let mut state = self.state.lock();
        if self.must_follow(stream, &state.visitors) && !state.owners.contains(stream) {
            state.visitors.push(stream.to_remember());
        }
    }

    fn must_follow(&self, stream: &Stream, known: &[Stream]) -> bool {
        self.is_managed && !self.has_ended() && *stream != self.stream && !known.contains(stream)
    }

    pub fn borrows(&self) -> bool {
        self.state.lock().borrows
    }

    pub fn keep(&self, remains: &Arc<dyn Send + Sync>) {
        let mut state = self.state.lock();
        if !self.has_ended() {
            state.kept.push(remains.clone());
        }
    }

    /// Once this returns, no replay is being queued, and none will be.
    pub fn make_stale(&self) {
        self.state.lock().is_stale = true;
    }

    pub fn check_memory(&self) -> Result<()> {
        self.state.lock().check_memory()
    }

    /// Runs `launch`, behind the work that other streams have on the graph's memory. The caller holds
    /// off captures.
    pub fn replay(&self, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        state.check_memory()?;
        // Those that get no more work are followed for the last time.
        let is_over = |owner: &mut Stream| owner.is_retired() || owner.is_abandoned();
        let State { owners, visitors, .. } = &mut *state;
        visitors.extend(owners.extract_if(.., is_over));
        for earlier in owners.iter().chain(&*visitors) {
            self.stream.follow(earlier)?;
        }
        state.visitors.clear();
        launch()
    }
}

impl State {
    fn check_memory(&self) -> Result<()> {
        if self.is_stale {
            return Err(error!(
                InvalidInput,
                "the graph uses memory of an arena, a plan or a KV cache that has since been freed; \
                 keep that for as long as the graph, or capture with `Arena::capture`"
            ));
        }
        self.sleep.iter().try_for_each(SleepFlag::check)
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        let awaited = std::mem::take(&mut self.0.state.lock().awaited);
        for stream in awaited {
            // This fails only if the GPU has, or the capture goes on. A launch reports either.
            let _ = stream.synchronize();
        }
        self.0.is_under_way.store(false, SeqCst);
        UNDER_WAY.lock().retain(|record| !Arc::ptr_eq(record, &self.0));
        COUNT.fetch_sub(1, SeqCst);
    }
}

impl Drop for GraphHold {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        self.0.has_ended.store(true, SeqCst);
        let last = std::mem::take(&mut *state);
        // Freeing the blocks takes other locks.
        drop(state);
        drop(last);
    }
}
