//! Blocks that grow in place.
//!
//! On a device with pages, such a block lies in no heap. It has addresses set aside, and is lent
//! the pages that its length reaches.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::Range;

use super::block::{HeapRange, Pooled};
use crate::block::{Backing, BlockOf, Owner, Sealed, Writable};
use crate::device::{Fate, Streams};
use crate::error::{Result, Size, error};
use crate::lender::{Claim, Lender, Loan, Need, Refusal, Taker, Terms, User};
use crate::pool::diagnostics::Changes;
use crate::pool::heap::NodeId;
use crate::sync::Quiet;

/// A pool block that changes its length without moving.
///
/// It has addresses for its maximum from the start. Only its current length is live, takes memory
/// and counts against the limit. On a device that cannot return pages, the maximum counts.
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::builder(CpuDevice::new()?).limit(1 << 30).build()?;
/// let mut keys = pool.growable(4096 * 768 * 4)?;
/// let start = keys.data();
/// for tokens in 1..=3 {
///     keys.resize(tokens * 768 * 4)?;
///     keys.view_mut().into_tensor::<f32>(&[tokens, 768])?.narrow(0, tokens - 1..tokens)?.zero()?;
/// }
/// assert_eq!((keys.data(), pool.stats().live_bytes()), (start, 3 * 768 * 4));
/// # Ok::<(), device_arena::Error>(())
/// ```
pub type GrowableBlock = BlockOf<Growable>;

/// The owner of a [`GrowableBlock`].
pub struct Growable {
    pub(in crate::pool) pooled: Pooled,
    max_len: usize,
    /// Whether the bytes that it grows by are filled with zeros.
    zeroed: bool,
    /// The block's addresses.
    range: Range<usize>,
    /// Where the pages end that it is lent. `None` if all of its range lies in a heap.
    lent_to: Option<usize>,
}

impl Sealed for Growable {
    #[inline]
    fn backing(&self) -> &dyn Backing {
        &self.pooled
    }
}

impl Owner for Growable {}
impl Writable for Growable {}

impl GrowableBlock {
    /// The length that the block can reach.
    pub fn max_len(&self) -> usize {
        self.owner.max_len
    }

    /// Changes the length. The bytes that stay are unchanged; new ones are left-overs, unless the
    /// request was [zeroed](crate::pool::Request::zeroed). Pages that are given up go back to the system
    /// when the pool is trimmed or reaches its limit.
    ///
    /// # Errors
    /// `InvalidInput` beyond [`max_len`](Self::max_len); otherwise as
    /// [`Pool::alloc`](crate::Pool::alloc). The block is then as it was.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        if len > self.max_len() {
            let (len, max) = (Size(len), Size(self.max_len()));
            return Err(error!(InvalidInput, "cannot grow a block to {len}: its maximum is {max}"));
        }
        self.check_awake()?;
        let old = self.len;
        self.owner.resize(len)?;
        self.len = len;
        if self.owner.zeroed
            && len > old
            && let Err(error) = self.zero_with_padding_from(old)
        {
            self.resize(old)?;
            return Err(error);
        }
        Ok(())
    }
}

impl Growable {
    /// For an empty block. Its `range` is set aside, unless `pooled` has it in a heap.
    pub(in crate::pool) fn new(
        pooled: Pooled,
        max_len: usize,
        range: Range<usize>,
        zeroed: bool,
    ) -> Self {
        let lent_to =
            (pooled.range.node() == NodeId::NONE && !range.is_empty()).then_some(range.start);
        Self { pooled, max_len, zeroed, range, lent_to }
    }

    fn resize(&mut self, len: usize) -> Result<()> {
        let (heap, Some(extra)) = self.pooled.parts() else { return Ok(()) };
        let (pool, lender, _quiet) = (&heap.pool, &*heap.pool.lender, Quiet::new());
        // A tensor may have shortened the block's own length, so this is what the pool counts.
        let from = extra.len;
        let end = self.range.start + lender.page().outward(0..len).end;
        match self.lent_to {
            Some(lent_to) if end > lent_to => {
                let mut growth = Growth { lender, pages: lent_to..end, len: len - from };
                let (size, stream) = (growth.pages.len(), heap.stream.as_ref());
                pool.serve(&Need { size, stream, ..pool.need(growth.len) }, &mut growth)
                    .map_err(|error| error.final_unless(pool.could_fit(len)))?;
                self.lent_to = Some(end);
            }
            Some(lent_to) if end < lent_to && !pool.for_graphs => {
                // A graph will use the pages again.
                let is_free =
                    |it: &Streams| matches!(it.fate(lender.has_pytorch_rules()), Fate::Free);
                if extra.streams.as_ref().is_none_or(is_free) {
                    let streams = extra.streams.iter().flat_map(Streams::all);
                    let users: Vec<_> = streams.map(User::Stream).collect();
                    lender.with(|state| {
                        state.take_back_pages(
                            pool.id,
                            std::slice::from_ref(&(end..lent_to)),
                            &users,
                        );
                        state.claim(&[Claim::used(pool.id, -((lent_to - end) as isize))]);
                        state.note_release();
                    });
                    self.lent_to = Some(end);
                }
            }
            _ => {}
        }
        extra.len = len;
        if let Some(entry) = extra.entry {
            pool.each_log(|log| log.resize(entry, len));
        }
        pool.count(Changes { live_bytes: len as isize - from as isize, ..Changes::default() });
        lender.poison(self.range.clone(), from, len);
        Ok(())
    }
}

/// The request for the `pages` that a block needs to grow by `len` bytes.
struct Growth<'a> {
    lender: &'a Lender,
    pages: Range<usize>,
    len: usize,
}

impl Taker for Growth<'_> {
    fn live_bytes(&mut self) -> usize {
        self.len
    }

    fn book(&mut self, need: &Need<'_>, terms: Terms) -> Result<Loan, Refusal> {
        self.lender.offer(need, terms, |offer| offer.accept(std::slice::from_ref(&self.pages)))
    }
}

impl Drop for Growable {
    /// Pages that no stream uses go straight back, as the warmest start for the next growable block.
    /// Others join the heap, and `pooled` then frees them as it would any block's.
    fn drop(&mut self) {
        let Some(lent_to) = self.lent_to else { return };
        let (heap, pages) = (self.pooled.heap(), self.range.start..lent_to);
        if heap.stream.is_none() && !heap.pool.for_graphs {
            let (id, lender) = (heap.pool.id, &heap.pool.lender);
            lender.poison(pages.clone(), pages.len(), 0);
            return lender.with(|state| {
                state.take_back_pages(id, std::slice::from_ref(&pages), &[]);
                state.claim(&[Claim::used(id, -(pages.len() as isize))]);
                state.vacate(id, self.range.clone(), 0);
            });
        }
        let mut state = heap.state.lock();
        let node = (!pages.is_empty()).then(|| state.index.adopt(pages.clone(), pages.clone()));
        heap.pool
            .lender
            .with(|lender| lender.vacate(heap.pool.id, self.range.clone(), pages.len()));
        drop(state);
        self.pooled.range = HeapRange::new(node.unwrap_or(NodeId::NONE), 0);
    }
}

impl fmt::Debug for Growable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Growable").field("max_len", &self.max_len).finish()
    }
}
