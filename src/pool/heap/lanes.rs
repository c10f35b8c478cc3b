//! Freed ranges that queued work may still use.
//!
//! A range freed on a stream goes to that stream's *lane*, from which only that stream allocates.
//! No event is recorded then. When the pool runs short, it *seals* all that the lane has gathered,
//! and one *fence* tells when the device has passed them all. Nothing here calls the driver under
//! the heap's lock: `fences.rs` takes the questions out, and brings the answers back.

#![forbid(unsafe_code)]

use super::ledger::EntryId;
use crate::device::{Event, Stream, Streams};
use crate::pool::index::{COMMON, Grid, Index, ListId, NodeId};

/// A pool that never runs short would keep every stream and event that it has seen, so it also
/// settles them whenever their number has doubled from this.
const FEW: usize = 16;

/// What a block has if freeing it is more than giving its range back.
pub struct Extra {
    /// What the pool counts as live.
    pub len: usize,
    pub streams: Option<Streams>,
    pub entry: Option<EntryId>,
    pub parked: bool,
}

#[derive(Default)]
pub struct Lanes {
    lanes: Vec<Lane>,
    /// The empty lists of lanes that have let their streams go.
    unused: Vec<[ListId; 2]>,
    pending: Vec<Pending>,
    issued: u64,
    /// How many lanes and pending ranges were left when they were last settled.
    left: usize,
}

pub struct Lane {
    stream: Stream,
    /// The ranges freed since the lane was sealed, and those freed before.
    pub lists: [ListId; 2],
    sealed: bool,
    /// The `Extra`s of freed blocks. New blocks take them, and so need no heap allocation.
    #[expect(clippy::vec_box, reason = "blocks take the boxes")]
    pub spare: Vec<Box<Extra>>,
}

struct Pending {
    id: u64,
    what: Waiting,
    fences: Vec<Fence>,
}

enum Waiting {
    /// A lane's sealed list.
    List(ListId),
    /// A range that several streams used. It stays taken until all of those have passed.
    Range(NodeId),
}

/// A point in a stream's work. Without an event, any point from now on will do.
pub struct Fence {
    pub stream: Stream,
    pub event: Option<Box<dyn Event>>,
}

impl Fence {
    /// A record that fails now is tried again later, which only waits for more.
    pub fn now(stream: Stream) -> Self {
        Self { event: stream.raw().record().ok(), stream }
    }
}

impl Lane {
    /// Takes a range from the sealed list, the common one or the top.
    #[inline(never)]
    pub fn take_elsewhere(
        &self,
        index: &mut Index,
        (len, size): (usize, usize),
        reach: usize,
    ) -> Option<(NodeId, usize)> {
        let any = Grid::multiples_of(1);
        let spot = [self.lists[1], COMMON].into_iter().find_map(|list| index.find(list, size, any));
        let spot = spot.or_else(|| index.find_at_top(&self.lists, size, any));
        let spot = spot.filter(|spot| spot.offset + len <= reach)?;
        Some((index.take(spot, size), spot.offset))
    }
}

impl Lanes {
    #[inline(always)]
    fn position(&self, stream: &Stream) -> Option<usize> {
        let same = self.lanes.iter().position(|lane| lane.stream.is_clone_of(stream));
        same.or_else(|| self.position_of_equal(stream))
    }

    /// Two handles can be the same stream of the driver's.
    #[inline(never)]
    fn position_of_equal(&self, stream: &Stream) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.stream == *stream)
    }

    #[inline(always)]
    pub fn of(&mut self, stream: &Stream) -> Option<&mut Lane> {
        self.position(stream).map(|at| &mut self.lanes[at])
    }

    #[inline(always)]
    fn open(&mut self, index: &mut Index, stream: &Stream) -> &mut Lane {
        let at = self.position(stream).unwrap_or_else(|| self.add(index, stream));
        &mut self.lanes[at]
    }

    #[cold]
    fn add(&mut self, index: &mut Index, stream: &Stream) -> usize {
        let lists = self.unused.pop().unwrap_or_else(|| [index.add_list(), index.add_list()]);
        self.lanes.push(Lane { stream: stream.clone(), lists, sealed: false, spare: Vec::new() });
        self.lanes.len() - 1
    }

    /// The lists that only `stream` may allocate from.
    pub fn lists(&self, stream: Option<&Stream>) -> &[ListId] {
        stream.and_then(|stream| self.position(stream)).map_or(&[], |at| &self.lanes[at].lists)
    }

    /// The list for a range that `stream` may be using.
    pub fn list_for(&mut self, index: &mut Index, stream: Option<&Stream>) -> ListId {
        stream.map_or(COMMON, |stream| self.open(index, stream).lists[0])
    }

    /// Frees a block's range. With `fences`, several streams used it. Gives `extra` back if it is
    /// of no more use, since dropping a stream may call the driver.
    #[inline(always)]
    pub fn free(
        &mut self,
        index: &mut Index,
        node: NodeId,
        extra: Box<Extra>,
        fences: Vec<Fence>,
    ) -> Option<(Box<Extra>, Vec<Fence>)> {
        match &extra.streams {
            _ if node == NodeId::NONE => return Some((extra, fences)),
            None => index.free(node, COMMON),
            Some(_) if !fences.is_empty() => self.wait_for(Waiting::Range(node), fences),
            Some(streams) => {
                let lane = self.open(index, &streams.own);
                index.free(node, lane.lists[0]);
                lane.spare.push(extra);
                return None;
            }
        }
        Some((extra, Vec::new()))
    }

    fn wait_for(&mut self, what: Waiting, fences: Vec<Fence>) {
        self.issued += 1;
        self.pending.push(Pending { id: self.issued, what, fences });
    }

    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.lanes.len() + self.pending.len() >= 2 * self.left.max(FEW)
    }

    /// Seals every lane that has no seal, and gives the fences of all that is pending. Others may
    /// be asking the same questions meanwhile: they get no events, and record their own.
    pub fn questions(&mut self, index: &Index) -> Vec<(u64, Vec<Fence>)> {
        for at in 0..self.lanes.len() {
            let lane = &mut self.lanes[at];
            if !lane.sealed && !index.is_empty(lane.lists[0]) {
                lane.lists.reverse();
                lane.sealed = true;
                let fence = Fence { stream: lane.stream.clone(), event: None };
                let list = lane.lists[1];
                self.wait_for(Waiting::List(list), vec![fence]);
            }
        }
        let lend =
            |fence: &mut Fence| Fence { stream: fence.stream.clone(), event: fence.event.take() };
        let question = |it: &mut Pending| (it.id, it.fences.iter_mut().map(lend).collect());
        self.pending.iter_mut().map(question).collect()
    }

    fn find(&self, id: u64) -> Option<usize> {
        self.pending.binary_search_by_key(&id, |pending| pending.id).ok()
    }

    /// The fences of `id` have not been passed, so it gets their events back.
    pub fn keep_waiting(&mut self, id: u64, fences: &mut Vec<Fence>) {
        if let Some(at) = self.find(id) {
            std::mem::swap(&mut self.pending[at].fences, fences);
        }
    }

    /// The fences of `id` have been passed, so its ranges go to `list`. Gives the fences, to be
    /// dropped outside the lock.
    pub fn pass(&mut self, index: &mut Index, id: u64, list: ListId) -> Vec<Fence> {
        let Some(at) = self.find(id) else { return Vec::new() };
        let Pending { what, fences, .. } = self.pending.remove(at);
        match what {
            Waiting::Range(node) => index.free(node, list),
            Waiting::List(sealed) => {
                index.drain(sealed, list, usize::MAX);
                let lanes = self.lanes.iter_mut();
                lanes.filter(|lane| lane.lists[1] == sealed).for_each(|lane| lane.sealed = false);
            }
        }
        fences
    }

    /// Takes out the lanes that have nothing, to be dropped.
    pub fn prune(&mut self, index: &Index) -> Vec<Lane> {
        let is_empty = |lane: &mut Lane| !lane.sealed && index.is_empty(lane.lists[0]);
        let empty: Vec<_> = self.lanes.extract_if(.., is_empty).collect();
        self.unused.extend(empty.iter().map(|lane| lane.lists));
        self.left = self.lanes.len() + self.pending.len();
        empty
    }
}
