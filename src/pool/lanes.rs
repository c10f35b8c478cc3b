//! Freed ranges that queued work may still use.
//!
//! A range freed on a stream goes to that stream's *lane*, from which only that stream allocates.
//! No event is recorded then. When the pool runs short, one event fences all that the lane has
//! gathered, and once the device has passed it those ranges become common.

#![forbid(unsafe_code)]

use super::index::{COMMON, Index, ListId, NodeId};
use crate::device::{Event, Stream};
use crate::error::Result;

#[derive(Default)]
pub(super) struct Lanes {
    lanes: Vec<Lane>,
    /// The empty lists of lanes that have let their streams go.
    unused: Vec<[ListId; 2]>,
    /// Freed ranges that several streams used. They stay taken until all of those have passed.
    waiting: Vec<(NodeId, Vec<Fence>)>,
    /// How many lanes and waiting ranges the last reclaim left.
    left: usize,
}

/// A pool that never runs short would keep every stream and event that it has seen, so it also
/// reclaims whenever their number has doubled from this.
const FEW: usize = 16;

struct Lane {
    /// Ranges freed after the fence's event was recorded, and those freed before.
    lists: [ListId; 2],
    fence: Fence,
}

struct Fence {
    stream: Stream,
    event: Option<Box<dyn Event>>,
}

impl Fence {
    /// Whether the stream has passed the event, which is recorded now if it has not been.
    fn passed(&mut self, wait: bool) -> Result<bool> {
        if self.stream.raw().is_capturing() {
            return Ok(false);
        }
        let event = match &mut self.event {
            Some(event) => event,
            none => none.insert(self.stream.raw().record()?),
        };
        if wait { event.wait().map(|()| true) } else { event.is_done() }
    }
}

impl Lanes {
    /// The lists that only `stream` may allocate from.
    pub fn lists(&self, stream: Option<&Stream>) -> &[ListId] {
        let lane = self.lanes.iter().find(|lane| Some(&lane.fence.stream) == stream);
        lane.map_or(&[], |lane| &lane.lists)
    }

    /// Frees a range that was used on `own`, and perhaps on `others`.
    pub fn free(&mut self, index: &mut Index, node: NodeId, own: Stream, others: Vec<Stream>) {
        if self.lanes.len() + self.waiting.len() >= 2 * self.left.max(FEW) {
            // What fails now is tried again, and reported, when memory is short.
            let _ = self.reclaim(index, false);
        }
        if !others.is_empty() {
            // A record that fails now is tried again later, which only waits for more.
            let fence = |stream: Stream| Fence { event: stream.raw().record().ok(), stream };
            self.waiting.push((node, others.into_iter().chain([own]).map(fence).collect()));
        } else if let Some(&fresh) = self.lists(Some(&own)).first() {
            index.free(node, fresh);
        } else {
            let lists = self.unused.pop().unwrap_or_else(|| [index.add_list(), index.add_list()]);
            self.lanes.push(Lane { lists, fence: Fence { stream: own, event: None } });
            index.free(node, lists[0]);
        }
    }

    /// Makes common every range that the device has passed, or with `wait` every range at all.
    /// A stream that is being captured is left alone.
    pub fn reclaim(&mut self, index: &mut Index, wait: bool) -> Result<()> {
        for at in (0..self.lanes.len()).rev() {
            if self.lanes[at].reclaim(index, wait)? {
                self.unused.push(self.lanes.swap_remove(at).lists);
            }
        }
        for at in (0..self.waiting.len()).rev() {
            let fences = &mut self.waiting[at].1;
            while fences.last_mut().map_or(Ok(false), |fence| fence.passed(wait))? {
                fences.pop();
            }
            if fences.is_empty() {
                index.free(self.waiting.swap_remove(at).0, COMMON);
            }
        }
        self.left = self.lanes.len() + self.waiting.len();
        Ok(())
    }
}

impl Lane {
    /// Whether the lane has been emptied.
    fn reclaim(&mut self, index: &mut Index, wait: bool) -> Result<bool> {
        let [fresh, fenced] = self.lists;
        loop {
            if self.fence.event.is_none() {
                if index.ranges(fresh, 1).chain(index.ranges(fenced, 1)).next().is_none() {
                    return Ok(true);
                }
                index.drain(fresh, fenced);
            }
            if !self.fence.passed(wait)? {
                return Ok(false);
            }
            index.drain(fenced, COMMON);
            self.fence.event = None;
        }
    }
}
