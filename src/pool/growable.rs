//! Blocks that grow in place.
//!
//! On a device with pages, such a block lies in no heap. It has addresses set aside: first the
//! pages that it uses, then a *tail* of held ones that the pool may take, then vacant ones.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::block::Pooled;
use super::heap::Settle;
use super::pages::Tail;
use super::place::Need;
use super::refusal::Refusal;
use super::shared::{Core, Locked};
use super::transit::Transit;
use crate::block::{Backing, BlockOf, Owner, Sealed, Writable};
use crate::error::{Result, Size, error};
use crate::sync::Backoff;

/// How many places of dropped blocks are remembered.
const MAX_HINTS: usize = 1 << 16;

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
    pub(super) pooled: Pooled,
    pub(super) core: Arc<Core>,
    pub(super) max_len: usize,
    /// The block's addresses.
    pub(super) range: Range<usize>,
}

impl Sealed for Growable {
    #[inline]
    fn backing(&self) -> &dyn Backing {
        &self.pooled
    }
}

impl Owner for Growable {}
impl Writable for Growable {}

impl Core {
    /// Sets addresses aside. Any pages that they hold become the block's tail.
    pub(super) fn set_aside(&self, need: &Need<'_>) -> Result<(Locked<'_>, Range<usize>), Refusal> {
        for thorough in [false, true] {
            if thorough {
                self.wake(self.lock());
                self.first.settle(Settle::Wait)?;
                self.merge_addresses(need)?;
            }
            let mut all = self.lock();
            let (range, held) = if let Some(node) = all.take_held(need) {
                (all.heaps[0].index.range(node), Some(node))
            } else if let Some(site) =
                if thorough { all.search_site(need, false) } else { all.find_site_to_grow(need) }
            {
                let [lead, _] = all.take_site(&site, 0);
                (site.block, lead)
            } else {
                continue;
            };
            if let Some(pages) = held.map(|node| all.heaps[0].index.disown(node)) {
                let reached = [pages.end; 2];
                all.books.pages.tails.insert(range.start, Tail { pages, reached });
            }
            all.books.pages.set_aside += range.len();
            return Ok((all, range));
        }
        Err(self.lock().no_addresses())
    }
}

impl GrowableBlock {
    /// The length that the block can reach.
    pub fn max_len(&self) -> usize {
        self.owner.max_len
    }

    /// Changes the length. The bytes that stay are unchanged; new ones are left-overs. Pages that
    /// are given up go back to the system when the pool is trimmed or reaches its limit.
    ///
    /// # Errors
    /// `InvalidInput` beyond [`max_len`](Self::max_len); otherwise as
    /// [`Pool::alloc`](super::Pool::alloc). The block is then as it was.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        if len > self.max_len() {
            let (len, max) = (Size(len), Size(self.max_len()));
            return Err(error!(InvalidInput, "cannot grow a block to {len}: its maximum is {max}"));
        }
        let (from, Growable { pooled, core, range, .. }) = (self.owner.len(), &mut self.owner);
        let used = [from, len].map(|len| core.page.outward(range.start..range.start + len).end);
        let more = len.saturating_sub(from);
        let mut all = match core.paged && used[0] != used[1] {
            true => core.persist(more, || core.move_end(range.start, used, more))?,
            false => core.lock(),
        };
        all.allow(0, more);
        let heap = &mut *all.heaps[0];
        heap.counts.headroom = heap.counts.headroom + from - len;
        if let Some(extra) = &mut *pooled.extra {
            extra.len = len;
            extra.entry.inspect(|&entry| heap.ledger.resize(entry, len));
        }
        core.first.device.poison(|| range.clone(), from, len);
        self.len = len;
        all.finish();
        core.consolidate(range.start, used[0]..used[1]);
        Ok(())
    }
}

impl Core {
    /// Moves the end of the pages that the block at `start` uses, for `more` live bytes.
    fn move_end(
        &self,
        start: usize,
        [from, to]: [usize; 2],
        more: usize,
    ) -> Result<Locked<'_>, Refusal> {
        let mut transit = Transit::new(self);
        let mut all = self.lock();
        if all.books.pages.shedding.contains(&start) {
            return Err(Refusal::Busy);
        }
        if more > 0 {
            all.check_limit(more)?;
        }
        let tail = all.books.pages.tails.remove(&start);
        let (mut held, [lately, before]) =
            tail.map_or((from, [0; 2]), |tail| (tail.pages.end, tail.reached));
        let mut result = Ok(());
        if to > held {
            transit.begin(&mut all.books.pages, held - from);
            let short = transit.take_room(&mut all.books.pages, to - held);
            drop(all);
            result = (|| {
                if short > 0 {
                    self.first.settle(Settle::Wait)?;
                    transit.gather(to - held)?;
                }
                Ok(transit.commit(held..to, true).map(|()| held = to)?)
            })();
            all = self.lock();
            transit.end(&mut all.books.pages);
        }
        let pages = if result.is_ok() { to } else { from }..held;
        if !pages.is_empty() {
            let reached = [lately.max(from).max(pages.start), before];
            all.books.pages.tails.insert(start, Tail { pages, reached });
        }
        result.map(|()| all)
    }
}

impl Growable {
    /// What the pool counts as live. A tensor may have shortened the block's own length.
    fn len(&self) -> usize {
        self.pooled.extra.as_ref().map_or(0, |extra| extra.len)
    }
}

impl Drop for Growable {
    /// The held pages join the heap, and `pooled` then frees them as it would any block's.
    fn drop(&mut self) {
        let (core, Range { start, end }) = (&self.core, self.range.clone());
        if !core.paged || start == end {
            return;
        }
        let (mut all, mut backoff) = (core.lock(), Backoff::default());
        while all.books.pages.shedding.contains(&start) {
            drop(all);
            backoff.pause();
            all = core.lock();
        }
        let (used, pages) =
            (core.page.outward(start..start + self.len()).end, &mut all.books.pages);
        let held = pages.tails.remove(&start).map_or(used, |tail| tail.pages.end);
        pages.set_aside -= end - start;
        pages.vacant.insert(held..end);
        if held > start {
            if held < end && pages.vacated.len() < MAX_HINTS {
                pages.vacated.insert((end - start, held));
            }
            self.pooled.node = all.heaps[0].index.adopt(start..held);
        }
    }
}

impl fmt::Debug for Growable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Growable").field("max_len", &self.max_len).finish()
    }
}
