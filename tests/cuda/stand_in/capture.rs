//! Capturing streams into graphs, what that forbids, and replay.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::driver::*;
use crate::graph::{Graph, Nodes};
use crate::streams::Kind;
use crate::user_objects::UserObject;
use crate::work::Work;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(pub static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

/// Streams that were found not to be captured, since when the driver has had no other call. A pool
/// asks at every free, and its timings should not be those of the stand-in's lock and tables.
static NOT_CAPTURED: [AtomicUsize; 8] = [const { AtomicUsize::new(0) }; 8];
/// The calls that were answered from there. Threads that race may lose a count.
static REPEATS: AtomicU64 = AtomicU64::new(0);

fn answer_for(handle: usize) -> &'static AtomicUsize {
    &NOT_CAPTURED[handle / 16 % NOT_CAPTURED.len()]
}

/// Called whenever the driver's state may change. Gives the calls that it has yet to count.
pub fn forget_answers() -> u64 {
    NOT_CAPTURED.iter().for_each(|answer| answer.store(0, Relaxed));
    REPEATS.swap(0, Relaxed)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamIsCapturing(handle: usize, status: *mut u32) -> Code {
    if handle != 0 && answer_for(handle).load(Relaxed) == handle {
        REPEATS.store(REPEATS.load(Relaxed) + 1, Relaxed);
        *status = 0;
        return 0;
    }
    enter("cuStreamIsCapturing", |driver| {
        // A stream that was made knows its context, so this call needs none to be current.
        let made = driver.streams.get(&handle).is_some_and(|stream| stream.live);
        let key = if made { handle } else { driver.stream(handle)? };
        require(driver.captures_in_the_way(key).is_empty(), CAPTURE_IMPLICIT)?;
        let capture = driver.streams[&key].capture.map(|capture| &driver.captures[&capture]);
        *status = capture.map_or(0, |capture| 1 + u32::from(capture.invalidated));
        if driver.fault.is_none() {
            let idle = driver.streams.iter().filter(|(_, it)| it.live && it.capture.is_none());
            idle.for_each(|(&handle, _)| answer_for(handle).store(handle, Relaxed));
        }
        Ok(())
    })
}

pub struct Capture {
    pub gpu: usize,
    origin: usize,
    mode: u32,
    thread: usize,
    pub nodes: Nodes,
    /// The streams that no other has waited for since their last work.
    loose: BTreeSet<usize>,
    pub invalidated: bool,
    pub user_objects: Vec<UserObject>,
}

impl Capture {
    pub fn add(&mut self, stream: usize, work: Work) -> Outcome {
        require(!self.invalidated, CAPTURE_INVALIDATED)?;
        self.loose.insert(stream);
        self.nodes.add(stream, work);
        Ok(())
    }
}

impl Driver {
    pub fn invalidate(&mut self, capture: usize, code: Code) -> Code {
        self.captures.entry(capture).and_modify(|capture| capture.invalidated = true);
        code
    }

    pub fn invalidate_if(&mut self, conflicts: impl Fn(&Capture) -> bool) -> Outcome {
        let mut outcome = Ok(());
        for capture in self.captures.values_mut().filter(|capture| conflicts(capture)) {
            (capture.invalidated, outcome) = (true, Err(CAPTURE_UNSUPPORTED));
        }
        outcome
    }

    /// The rule for "potentially unsafe" calls, from `cuThreadExchangeStreamCaptureMode`.
    pub fn unsafe_during_capture(&mut self) -> Outcome {
        self.invalidate_if(|capture| match (MODE.get(), capture.mode) {
            (RELAXED, _) | (_, RELAXED) => false,
            (GLOBAL, GLOBAL) => true,
            _ => capture.thread == this_thread(),
        })
    }

    /// Makes `stream` wait for a mark on `leader`, and so draws it into the leader's capture.
    pub fn follow(&mut self, stream: usize, leader: usize, capture: usize, mark: usize) -> Outcome {
        require(self.captures.contains_key(&capture), INVALID_VALUE)?;
        let own = *self.streams.get_mut(&stream).unwrap().capture.get_or_insert(capture);
        if own != capture {
            self.invalidate(own, CAPTURE_MERGE);
            return Err(self.invalidate(capture, CAPTURE_MERGE));
        }
        let Capture { loose, nodes, .. } = self.captures.get_mut(&capture).unwrap();
        nodes.wait(stream, mark);
        loose.remove(&leader);
        loose.insert(stream);
        Ok(())
    }

    fn add_graph(&mut self, graph: Arc<Graph>) -> usize {
        let handle = self.new_handle();
        self.graphs.insert(handle, graph);
        handle
    }
}

export! {
    fn cuThreadExchangeStreamCaptureMode(_, mode: *mut u32) {
        require(*mode <= RELAXED, INVALID_VALUE)?;
        *mode = MODE.replace(*mode);
    }

    fn cuStreamBeginCapture_v2(driver, handle: usize, mode: u32) {
        let (origin, id) = (driver.stream(handle)?, driver.new_handle());
        let stream = driver.streams.get_mut(&origin).unwrap();
        require(stream.kind != Kind::Legacy && stream.capture.is_none(), CAPTURE_UNSUPPORTED)?;
        stream.capture = Some(id);
        let (gpu, thread) = (stream.gpu, this_thread());
        let (nodes, loose, invalidated, user_objects) = Default::default();
        let capture = Capture { gpu, origin, mode, thread, nodes, loose, invalidated, user_objects };
        driver.captures.insert(id, capture);
    }

    fn cuStreamEndCapture(driver, handle: usize, graph: *mut usize) {
        let key = driver.stream(handle)?;
        let id = driver.streams[&key].capture.ok_or(INVALID_VALUE)?;
        require(driver.captures[&id].origin == key, CAPTURE_UNMATCHED)?;
        let capture = driver.captures.remove(&id).unwrap();
        for stream in driver.streams.values_mut() {
            stream.capture.take_if(|own| *own == id);
        }
        require(!capture.invalidated, CAPTURE_INVALIDATED)?;
        require(capture.loose.iter().all(|&stream| stream == key), CAPTURE_UNJOINED)?;
        let mut captured = capture.nodes.in_order();
        captured.user_objects = capture.user_objects;
        *graph = driver.add_graph(captured.into());
    }

    fn cuGraphInstantiateWithFlags(driver, executable: *mut usize, graph: usize, _flags: u64) {
        let graph = driver.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        *executable = driver.add_graph(graph);
    }

    fn cuGraphLaunch(driver, executable: usize, stream: usize) {
        let graph = driver.graphs.get(&executable).ok_or(INVALID_VALUE)?.clone();
        let key = driver.stream(stream)?;
        if driver.streams[&key].capture.is_some() {
            return graph.work.iter().try_for_each(|work| driver.queue(stream, work.clone()));
        }
        driver.order_implicitly(key)?;
        driver.races.replay(key, &graph, &driver.memory);
        driver.streams.get_mut(&key).unwrap().queue.extend(graph.work.iter().cloned());
    }

    fn cuGraphDestroy(driver, graph: usize) {
        driver.graphs.remove(&graph).ok_or(INVALID_VALUE)?;
    }

    fn cuGraphExecDestroy(driver, executable: usize) {
        driver.graphs.remove(&executable).ok_or(INVALID_VALUE)?;
    }
}
