//! The streams and the graphs that use some memory, and the order of their work on it.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::graph_record::{GraphRecord, Source};
use super::sleep_flag::SleepFlag;
use super::stream::{Steady, Stream};
use crate::error::{Result, error};
use crate::sync::{Mutex, MutexGuard, Rank};

/// The stream that some memory belongs to, and all else that has been let in.
pub struct Streams {
    pub(crate) own: Stream,
    source: Source,
    /// For a block of a pool for graphs: the streams that every replay of that pool follows, since
    /// the block may lie in any of its graphs' scratch memory.
    replays: Option<Arc<Streams>>,
    /// Whether the memory is a KV cache's, whose blocks change hands without a graph's knowing.
    is_of_cache: bool,
    /// That of the memory's pool, for the graphs that use it.
    sleep: Option<SleepFlag>,
    /// Whoever orders streams under this lock holds off captures first.
    guests: Mutex<Guests>,
}

#[derive(Default)]
struct Guests {
    streams: Vec<Stream>,
    graphs: Vec<Link>,
}

struct Link {
    graph: Arc<GraphRecord>,
    /// False for the graph's own scratch memory.
    must_keep: bool,
}

/// What has to happen to memory that its user gives up.
pub(crate) enum Fate {
    Free,
    /// These graphs still use it.
    Kept(Vec<Arc<GraphRecord>>),
    /// One of its streams is in a capture that this crate was not told of.
    Unknown,
}

impl Streams {
    pub(crate) fn new(own: &Stream) -> Self {
        Self::from_source(own, Source::default())
    }

    /// For the memory of an allocator that graphs can be captured from.
    pub(crate) fn from_source(own: &Stream, source: Source) -> Self {
        let guests = Mutex::new(Rank::Streams, Guests::default());
        Self { own: own.clone(), source, replays: None, is_of_cache: false, sleep: None, guests }
    }

    /// For a KV cache. A graph can use all of it, but not the block of one sequence.
    pub(crate) fn of_cache(own: &Stream) -> Self {
        Self { is_of_cache: true, ..Self::new(own) }
    }

    /// Has `replays` hear of each stream that works on the memory outside a capture.
    pub(crate) fn before(self, replays: Option<&Arc<Self>>) -> Self {
        Self { replays: replays.cloned(), ..self }
    }

    /// For memory that sleeps when this flag is set.
    pub(crate) fn sleeping_with(self, flag: Option<&SleepFlag>) -> Self {
        Self { sleep: flag.cloned(), ..self }
    }

    /// Prepares for work on `stream`: orders that after all the work on the memory so far, and
    /// remembers it. Until the result is dropped, the stream is in no other capture than now.
    pub(crate) fn admit<'a>(&self, stream: &'a Stream) -> Result<Steady<'a>> {
        self.admit_to(stream, !self.is_of_cache)
    }

    /// For more work on a stream that was admitted before, and may have entered a capture since. In one
    /// that the user makes, it cannot wait again, and the first time has to do.
    #[cfg(feature = "cuda")]
    pub(crate) fn admit_again(&self, stream: &Stream) -> Result<()> {
        let is_managed =
            || GraphRecord::of_stream(stream).iter().any(|it| it.launch_stream().is_some());
        match self.admit(stream).map(drop) {
            Err(error) if error.kind() == crate::ErrorKind::Capturing && !is_managed() => {
                self.remember(stream);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// As [`admit`](Self::admit), for no block in particular, as when kernels may use any block of a KV cache.
    pub(crate) fn admit_to_whole(&self, stream: &Stream) -> Result<()> {
        self.admit_to(stream, true).map(drop)
    }

    fn admit_to<'a>(&self, stream: &'a Stream, may_capture: bool) -> Result<Steady<'a>> {
        self.sleep.as_ref().map_or(Ok(()), SleepFlag::check)?;
        let steady = stream.hold_off_captures();
        let captures = GraphRecord::of_stream(stream);
        if !captures.is_empty() && captures.iter().all(|capture| capture.is_foreign()) {
            return Err(error!(
                Capturing,
                "cannot queue work on {stream:?}: another thread is capturing it into a graph"
            ));
        }
        let is_managed = matches!(&captures[..], [only] if only.launch_stream().is_some());
        if is_managed && !may_capture {
            return Err(error!(
                Capturing,
                "a graph cannot keep the block of a sequence; reach it through a table that you fill \
                 before each replay"
            ));
        }
        self.tell_replays(stream, &captures);
        let mut guests = self.guests();
        self.forget_abandoned(&mut guests);
        for earlier in self.each(&guests).filter(|&earlier| earlier != stream) {
            let needs_wait = if is_managed {
                // Each replay follows the streams that are outside the capture.
                GraphRecord::of_stream(earlier).iter().any(|it| Arc::ptr_eq(it, &captures[0]))
            } else {
                !GraphRecord::begun_on(earlier).is_some_and(|capture| capture.is_foreign())
            };
            if needs_wait {
                stream.raw().wait_for(earlier)?;
            }
        }
        self.link(&mut guests, captures);
        self.visit(&mut guests, stream);
        Ok(steady)
    }

    /// Notes work on `stream` that the user orders.
    pub(crate) fn remember(&self, stream: &Stream) {
        let captures = GraphRecord::of_stream(stream);
        self.tell_replays(stream, &captures);
        let mut guests = self.guests();
        self.link(&mut guests, captures);
        self.visit(&mut guests, stream);
    }

    fn tell_replays(&self, stream: &Stream, captures: &[Arc<GraphRecord>]) {
        if let Some(replays) = self.replays.as_ref().filter(|_| captures.is_empty()) {
            replays.guests().add(&replays.own, stream);
        }
    }

    /// Notes that this thread gives the memory to a kernel, which runs on one of its streams.
    #[cfg(feature = "cuda")]
    #[inline]
    pub(crate) fn note_argument(&self) {
        if GraphRecord::any_under_way() {
            let mut guests = self.guests();
            self.link(&mut guests, GraphRecord::of_this_thread());
            self.link_by_streams(&mut guests);
        }
    }

    /// Orders the own stream after all the work on the memory so far, before that is reused.
    pub(crate) fn join(&self) -> Result<&Stream> {
        if self.guests().streams.is_empty() {
            return Ok(&self.own);
        }
        self.follow_then(&self.own, || Ok(&self.own))
    }

    /// Orders `stream` after all the work on the memory so far, and runs `next` before any other
    /// stream can be ordered.
    pub(crate) fn follow_then<R>(
        &self,
        stream: &Stream,
        next: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let _steady = stream.hold_off_captures();
        let mut guests = self.guests();
        self.forget_abandoned(&mut guests);
        for earlier in self.each(&guests).filter(|&earlier| earlier != stream) {
            // Nothing that a cache does of itself belongs in a graph.
            if self.is_of_cache {
                stream.follow_outside_captures(earlier)?;
            } else {
                stream.follow(earlier)?;
            }
        }
        guests.add(&self.own, stream);
        next()
    }

    /// Orders the other streams that use the memory after the own one's work so far. If one cannot
    /// wait, the host does. The caller holds off captures.
    pub(crate) fn lead(&self) -> Result<()> {
        let guests = self.guests();
        let mut in_use = guests.streams.iter().filter(|guest| !guest.is_abandoned());
        let is_ordered = in_use.all(|guest| guest.raw().wait_for(&self.own).is_ok());
        drop(guests);
        if is_ordered { Ok(()) } else { self.own.synchronize() }
    }

    /// Every stream that may have work on the memory. The own one is last.
    pub(crate) fn all(&self) -> Vec<Stream> {
        self.each(&self.guests()).cloned().collect()
    }

    /// Takes all but the own stream.
    pub(crate) fn take_others(&mut self) -> Vec<Stream> {
        let guests = self.guests.get_mut();
        guests.update(&self.own);
        std::mem::take(&mut guests.streams)
    }

    /// Asks what is to become of the memory if it is given up now. A graph that is being captured on
    /// one of its streams may have got its address unseen, and so keeps it too.
    pub(crate) fn fate(&self, knows_all_captures: bool) -> Fate {
        let is_captured = |guests: &Guests| self.each(guests).any(|it| it.raw().is_capturing());
        let mut guests = self.guests();
        let mut is_unknown = false;
        if GraphRecord::any_under_way() || (!knows_all_captures && is_captured(&guests)) {
            drop(guests);
            let _steady = self.own.hold_off_captures();
            guests = self.guests();
            is_unknown = !self.link_by_streams(&mut guests) && is_captured(&guests);
        }
        let keepers = guests.graphs.iter().filter(|link| link.must_keep);
        let keepers: Vec<_> = keepers.map(|link| link.graph.clone()).collect();
        if is_unknown && !knows_all_captures {
            Fate::Unknown
        } else if keepers.is_empty() {
            Fate::Free
        } else {
            Fate::Kept(keepers)
        }
    }

    /// The memory is about to be reused, and cannot be kept. No graph that uses it replays again.
    pub(crate) fn evict_graphs(&self) {
        let mut guests = self.guests.lock();
        guests.make_graphs_stale();
        guests.update(&self.own);
        guests.graphs.clear();
    }

    fn guests(&self) -> MutexGuard<'_, Guests> {
        let mut guests = self.guests.lock();
        guests.update(&self.own);
        guests
    }

    fn each<'a>(&'a self, guests: &'a Guests) -> impl Iterator<Item = &'a Stream> {
        guests.streams.iter().chain([&self.own])
    }

    fn visit(&self, guests: &mut Guests, stream: &Stream) {
        guests.add(&self.own, stream);
        for link in &guests.graphs {
            link.graph.add_visitor(stream);
        }
    }

    fn link(&self, guests: &mut Guests, mut captures: Vec<Arc<GraphRecord>>) {
        // Where the driver cannot tell guards apart, a thread's scratch memory is in its own capture.
        if let [own] = &GraphRecord::of_this_thread()[..]
            && captures.iter().any(|it| Arc::ptr_eq(it, own))
            && own.launch_stream().is_none()
            && !own.must_keep(self.source)
        {
            captures.retain(|it| Arc::ptr_eq(it, own) || it.launch_stream().is_some());
        }
        for graph in captures {
            if !guests.graphs.iter().any(|link| Arc::ptr_eq(&link.graph, &graph)) {
                let must_keep = graph.must_keep(self.source);
                graph.add_memory(&self.own, must_keep);
                self.sleep.iter().for_each(|flag| graph.sleep_with(flag));
                guests.streams.iter().for_each(|stream| graph.add_visitor(stream));
                for earlier in &guests.graphs {
                    graph.take_turns_with(&earlier.graph);
                }
                guests.graphs.push(Link { graph, must_keep });
            }
        }
    }

    /// Links the captures that the memory's streams are in. False if there are none.
    fn link_by_streams(&self, guests: &mut Guests) -> bool {
        let captures: Vec<_> = self.each(guests).flat_map(GraphRecord::of_stream).collect();
        let has_any = !captures.is_empty();
        self.link(guests, captures);
        has_any
    }

    /// Has the own stream stand in for those on which nobody can queue work any more. If it cannot
    /// wait for one now, that one stays.
    fn forget_abandoned(&self, guests: &mut Guests) {
        let (own, Guests { streams, graphs }) = (&self.own, guests);
        let is_covered = |it: &mut Stream| {
            it.is_abandoned()
                && !own.raw().is_capturing()
                && own.follow_outside_captures(it).is_ok()
        };
        for stream in streams.extract_if(.., is_covered) {
            graphs.iter().for_each(|link| link.graph.forget(&stream));
        }
    }
}

impl Guests {
    fn add(&mut self, own: &Stream, stream: &Stream) {
        if stream != own && !self.streams.contains(stream) {
            self.streams.push(stream.to_remember());
        }
    }

    /// Adds the streams on which graphs replay, and forgets what is over.
    #[inline]
    fn update(&mut self, own: &Stream) {
        let mut at = 0;
        while let Some(link) = self.graphs.get(at) {
            let graph = link.graph.clone();
            let has_ended = graph.has_ended();
            if let Some(stream) = graph.launch_stream().filter(|_| !graph.is_under_way()) {
                self.add(own, stream);
            }
            if has_ended {
                self.graphs.swap_remove(at);
            } else {
                at += 1;
            }
        }
        self.streams.retain(|stream| !stream.is_retired());
    }

    fn make_graphs_stale(&self) {
        self.graphs.iter().filter(|link| link.must_keep).for_each(|link| link.graph.make_stale());
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        self.make_graphs_stale();
    }
}

impl fmt::Debug for Streams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streams").field("own", &self.own).finish_non_exhaustive()
    }
}
