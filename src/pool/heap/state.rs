//! A heap, and taking a block from it.

use std::ops::Range;
use std::sync::Arc;

use super::counts::Counts;
use super::lanes::{Extra, Lanes};
use super::ledger::Ledger;
use super::unmerged::Unmerged;
use crate::device::{Data, Device, Stream, poison};
use crate::pool::index::{COMMON, Index, ListId, NodeId};
use crate::sync::Lock;

/// The pool's device. It goes with the last heap.
pub struct PoolDevice {
    pub device: Box<dyn Device>,
    poisoned: poison::Regions,
}

impl PoolDevice {
    pub fn new(device: Box<dyn Device>) -> Arc<Self> {
        Arc::new(Self { poisoned: poison::Regions::of(&*device), device })
    }

    /// Tells AddressSanitizer that the block at the start of `range` has changed its length.
    #[inline]
    pub fn poison(&self, range: impl FnOnce() -> Range<usize>, from: usize, to: usize) {
        /// Poison costs an eighth of the bytes that it covers, and a range can be vast.
        const GUARD: usize = 64 << 10;
        if poison::ENABLED {
            let (Range { start, end }, data) = (range(), self.device.data());
            let end = end.min(self.device.capacity()).min(start + from.max(to) + GUARD);
            self.poisoned.forbid(data, start + to..end);
            poison::allow(data, start + from.min(to)..start + to);
        }
    }
}

impl Drop for PoolDevice {
    fn drop(&mut self) {
        self.poisoned.allow_all(&*self.device);
    }
}

pub struct Heap {
    pub state: Lock<State>,
    /// The device's `data`, and its position.
    pub data: Data,
    pub base: usize,
    pub device: Arc<PoolDevice>,
}

pub struct State {
    pub counts: Counts,
    pub index: Index,
    unmerged: Unmerged,
    pub lanes: Lanes,
    /// Only the pool's first heap writes in it.
    pub ledger: Ledger,
    /// Blocks that were dropped while a graph that uses them was being captured.
    pub captured: Vec<Freed>,
    /// With `trim_after`, the lists of ranges that were free at the last tick, and at the last two.
    pub resting: Option<[ListId; 2]>,
    /// The thread that stays when threads meet here, or 0.
    pub resident: usize,
    /// The heap itself, until its owners are gone. Blocks therefore need no `Arc` of their own.
    pub itself: Option<Arc<Heap>>,
}

/// A dropped block that the heap has yet to take back.
pub struct Freed {
    pub node: NodeId,
    pub extra: Box<Extra>,
}

impl Heap {
    /// An empty heap, with the pool as its one owner.
    pub fn new(device: &Arc<PoolDevice>) -> Arc<Self> {
        let state = Lock::new(State {
            counts: Counts { owners: 1, ..Counts::default() },
            index: Index::new(),
            unmerged: Unmerged::new(),
            lanes: Lanes::default(),
            ledger: Ledger::default(),
            captured: Vec::new(),
            resting: None,
            resident: 0,
            itself: None,
        });
        let data = device.device.data();
        let heap = Arc::new(Self { state, data, base: data.position(), device: device.clone() });
        heap.state.lock().itself = Some(heap.clone());
        heap
    }

    #[inline(never)]
    pub fn take_on(
        &self,
        stream: &Stream,
        len: usize,
        size: usize,
    ) -> Option<(NodeId, usize, Box<Extra>)> {
        self.state.lock().take_on(stream, len, size)
    }
}

impl State {
    /// The fastest path: the range of a block of this length that has just been freed.
    #[inline(always)]
    pub fn take_again(&mut self, len: usize) -> Option<(NodeId, usize)> {
        // Whatever else lowers the headroom or the reach merges those ranges first.
        let node = self.unmerged.take(len)?;
        self.counts.allocated(len);
        Some((node, self.index.start(node)))
    }

    /// The fast path: a block of `len` bytes in a range of `size`, unless that would raise the live
    /// peak or the high-water mark.
    #[inline(always)]
    pub fn take(&mut self, len: usize, size: usize) -> Option<(NodeId, usize)> {
        self.merge();
        if len > self.counts.headroom {
            return None;
        }
        let taken = self.index.take_closest(COMMON, (len, size), self.counts.reach)?;
        self.counts.allocated(len);
        Some(taken)
    }

    /// Frees a plain block's range. True if the caller has to [`merge`](Self::merge) now.
    #[inline(always)]
    pub fn free_plain(&mut self, node: NodeId) -> bool {
        let len = self.index.block_len(node);
        self.counts.headroom += len;
        // Over the limit the reach is 0, and no block may be served again.
        self.unmerged.push(node, len) || self.counts.reach == 0
    }

    /// Frees the [`Unmerged`] ranges into the index, which then has every free range.
    #[inline(always)]
    pub fn merge(&mut self) {
        for node in self.unmerged.drain() {
            self.index.free(node, COMMON);
        }
    }

    /// The fast path for a stream that has freed a block here before.
    #[inline(always)]
    fn take_on(
        &mut self,
        stream: &Stream,
        len: usize,
        size: usize,
    ) -> Option<(NodeId, usize, Box<Extra>)> {
        let Self { counts, index, lanes, .. } = self;
        let lane =
            lanes.of(stream).filter(|lane| !lane.spare.is_empty() && len <= counts.headroom)?;
        let (node, offset) = index
            .take_closest(lane.lists[0], (len, size), counts.reach)
            .or_else(|| lane.take_elsewhere(index, (len, size), counts.reach))?;
        counts.allocated(len);
        let mut extra = lane.spare.pop()?;
        extra.len = len;
        Some((node, offset, extra))
    }

    /// Takes one owner away. The result is to be dropped once the lock is released.
    #[inline(always)]
    #[must_use]
    pub fn lose_owner(&mut self) -> Option<Arc<Heap>> {
        self.counts.owners -= 1;
        if self.counts.owners == 0 { self.itself.take() } else { None }
    }
}
