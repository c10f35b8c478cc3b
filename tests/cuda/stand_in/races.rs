//! The race detector: finds two accesses to the same memory that nothing orders.
//!
//! Work is judged when it is queued, by vector clocks, so the order in which it later runs makes no
//! difference. One piece comes before another through
//!
//! - the order of a stream, an event that a stream waits for, or the legacy stream's implicit waits;
//! - the host, if any thread has seen the first one finish before the second is queued;
//! - the edges of a graph. To all other work, a replay is one piece on its stream.
//!
//! Accesses are compared by physical memory, since two addresses can be one page. Unmapping an
//! address races with all work on it that the host has not seen finish.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::graph::Graph;
use crate::memory::Memory;
use crate::work::Work;

/// More reports than this only repeat the first.
const MOST_REPORTS: usize = 8;

/// For each stream, how many of its pieces of work have come before.
type Clock = BTreeMap<usize, u64>;

#[derive(Clone)]
struct Access {
    /// The allocation, and the bytes within it.
    memory: usize,
    bytes: Range<usize>,
    /// Where the first of them was reached.
    address: usize,
    is_write: bool,
    stream: usize,
    time: u64,
}

impl Access {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.is_write || other.is_write)
            && self.memory == other.memory
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }

    /// Whether all that would race with `earlier`, which comes before this, races with this too.
    fn replaces(&self, earlier: &Self) -> bool {
        (self.is_write || !earlier.is_write)
            && self.address - self.bytes.start == earlier.address - earlier.bytes.start
            && self.bytes.start <= earlier.bytes.start
            && earlier.bytes.end <= self.bytes.end
    }

    fn describe(&self) -> String {
        let verb = if self.is_write { "write" } else { "read" };
        let (len, address, stream) = (self.bytes.len(), self.address, self.stream);
        format!("a {verb} of {len} bytes at {address:#x} on stream {stream:#x}")
    }
}

#[derive(Default)]
pub struct Detector {
    /// What the host has seen finish.
    host: Clock,
    /// What each stream's next work comes after, beyond that.
    streams: BTreeMap<usize, Clock>,
    events: BTreeMap<usize, Clock>,
    /// By allocation, the accesses that later ones could still race with.
    accesses: BTreeMap<usize, Vec<Access>>,
    pub reports: Vec<String>,
}

fn has_passed(clock: &Clock, stream: usize, time: u64) -> bool {
    clock.get(&stream).is_some_and(|&passed| passed >= time)
}

fn merge(clock: &mut Clock, other: &Clock) {
    for (&stream, &time) in other {
        let passed = clock.entry(stream).or_default();
        *passed = time.max(*passed);
    }
}

fn accesses(work: &Work, memory: &Memory, stream: usize, time: u64) -> Vec<Access> {
    let mut found = Vec::new();
    for (at, range) in work.ranges().into_iter().enumerate() {
        for (address, memory, bytes) in memory.behind(range) {
            found.push(Access { memory, bytes, address, is_write: at == 0, stream, time });
        }
    }
    found
}

impl Detector {
    pub fn queue(&mut self, stream: usize, work: &Work, memory: &Memory) {
        let time = self.tick(stream);
        accesses(work, memory, stream, time).into_iter().for_each(|access| self.add(access));
    }

    pub fn replay(&mut self, stream: usize, graph: &Graph, memory: &Memory) {
        let time = self.tick(stream);
        let mut earlier: BTreeMap<usize, Vec<(usize, Access)>> = BTreeMap::new();
        for (node, work) in graph.work.iter().enumerate() {
            for access in accesses(work, memory, stream, time) {
                let others = earlier.entry(access.memory).or_default();
                let is_ordered = |other: usize| other == node || graph.precedes(other, node);
                let rival = others
                    .iter()
                    .find(|(other, it)| it.conflicts_with(&access) && !is_ordered(*other));
                if let Some((_, rival)) = rival {
                    self.report(format!(
                        "in a graph, {} and {}",
                        rival.describe(),
                        access.describe()
                    ));
                }
                others.retain(|(other, it)| !(access.replaces(it) && is_ordered(*other)));
                others.push((node, access.clone()));
                self.add(access);
            }
        }
    }

    pub fn record(&mut self, event: usize, stream: usize) {
        self.events.insert(event, self.streams.get(&stream).cloned().unwrap_or_default());
    }

    pub fn destroy(&mut self, event: usize) {
        self.events.remove(&event);
    }

    pub fn wait_for_event(&mut self, stream: usize, event: usize) {
        self.follow(stream, self.events.get(&event).cloned());
    }

    pub fn wait_for_stream(&mut self, stream: usize, earlier: usize) {
        self.follow(stream, self.streams.get(&earlier).cloned());
    }

    /// The host has seen that the event has passed.
    pub fn see_event(&mut self, event: usize) {
        if let Some(clock) = self.events.get(&event) {
            merge(&mut self.host, clock);
        }
    }

    /// The host has seen the stream finish.
    pub fn see_stream(&mut self, stream: usize) {
        if let Some(clock) = self.streams.remove(&stream) {
            merge(&mut self.host, &clock);
        }
    }

    /// The addresses are about to lose their memory.
    pub fn unmap(&mut self, addresses: Range<usize>, memory: &Memory) {
        for (address, memory, bytes) in memory.behind(addresses) {
            let mut left = self.accesses.remove(&memory).unwrap_or_default();
            left.retain(|it| !has_passed(&self.host, it.stream, it.time));
            let is_there = |it: &mut Access| (address..address + bytes.len()).contains(&it.address);
            for access in left.extract_if(.., is_there) {
                self.report(format!("{} and its unmapping", access.describe()));
            }
            if !left.is_empty() {
                self.accesses.insert(memory, left);
            }
        }
    }

    fn follow(&mut self, stream: usize, earlier: Option<Clock>) {
        let clock = self.streams.entry(stream).or_default();
        merge(clock, &earlier.unwrap_or_default());
        clock.retain(|&other, &mut time| !has_passed(&self.host, other, time));
    }

    fn tick(&mut self, stream: usize) -> u64 {
        let seen = self.host.get(&stream).copied().unwrap_or(0);
        let time = self.streams.entry(stream).or_default().entry(stream).or_default();
        *time = seen.max(*time) + 1;
        *time
    }

    fn add(&mut self, access: Access) {
        let (host, clock) = (&self.host, &self.streams[&access.stream]);
        let is_ordered =
            |it: &Access| it.stream == access.stream || has_passed(clock, it.stream, it.time);
        let others = self.accesses.entry(access.memory).or_default();
        others.retain(|it| {
            !(has_passed(host, it.stream, it.time) || access.replaces(it) && is_ordered(it))
        });
        let rival = others.iter().find(|it| it.conflicts_with(&access) && !is_ordered(it));
        let report = rival.map(|rival| format!("{} and {}", rival.describe(), access.describe()));
        others.push(access);
        if let Some(report) = report {
            self.report(report);
        }
    }

    fn report(&mut self, race: String) {
        if self.reports.len() < MOST_REPORTS {
            self.reports.push(race);
        }
    }
}
