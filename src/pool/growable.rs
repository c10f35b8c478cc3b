//! Blocks that grow in place.
//!
//! On a device with pages, such a block lies in no heap. It has addresses set aside, and is lent
//! the pages that its length reaches.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::Range;

use super::block::Pooled;
use super::heap_state::Tally;
use super::lender::{Ask, User};
use crate::block::{Backing, BlockOf, Owner, Sealed, Writable};
use crate::device::Streams;
use crate::error::{Result, Size, error};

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
    max_len: usize,
    /// Whether the bytes that it grows by are filled with zeros.
    zeroed: bool,
    /// The block's addresses.
    range: Range<usize>,
    /// Where the pages end that it is lent.
    lent_to: usize,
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
    /// request was [zeroed](super::Request::zeroed). Pages that are given up go back to the system
    /// when the pool is trimmed or reaches its limit.
    ///
    /// # Errors
    /// `InvalidInput` beyond [`max_len`](Self::max_len); otherwise as
    /// [`Pool::alloc`](super::Pool::alloc). The block is then as it was.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        if len > self.max_len() {
            let (len, max) = (Size(len), Size(self.max_len()));
            return Err(error!(InvalidInput, "cannot grow a block to {len}: its maximum is {max}"));
        }
        let old = self.len;
        self.owner.resize(len)?;
        self.len = len;
        if self.owner.zeroed
            && len > old
            && let Err(error) = self.view_mut().narrow(old..len)?.zero_sparingly_if_large()
        {
            self.resize(old)?;
            return Err(error);
        }
        Ok(())
    }
}

impl Growable {
    pub(super) fn new(pooled: Pooled, max_len: usize, range: Range<usize>, zeroed: bool) -> Self {
        Self { pooled, max_len, zeroed, lent_to: range.start, range }
    }

    fn resize(&mut self, len: usize) -> Result<()> {
        let ((heap, extra), start) = (self.pooled.parts(), self.range.start);
        let (account, lender) = (&heap.account, &heap.account.lender);
        // A tensor may have shortened the block's own length, so this is what the pool counts.
        let Some(extra) = extra else { return Ok(()) };
        let (from, end) = (extra.len, start + lender.page.outward(0..len).end);
        if lender.paged && end > self.lent_to {
            let (more, stream) = (len - from, heap.stream.as_ref());
            let ask = Ask { stream, keeps_own: true, ..Ask::new(account.id, more) };
            let pages = self.lent_to..end;
            let mut pages = std::slice::from_ref(&pages);
            account.persist(more, || match lender.lend_warm(ask, &mut pages) {
                true => Ok(()),
                false => {
                    account.check_limit(more).and_then(|()| lender.turn()?.lend(ask, &mut pages))
                }
            })?;
            self.lent_to = end;
        } else if end < self.lent_to && !account.for_graphs {
            let users = extra.streams.as_mut().map_or_else(Vec::new, users);
            // A graph that is being captured will use the pages again.
            if !users.iter().any(User::is_capturing) {
                lender.take_back_pages(
                    account.id,
                    std::slice::from_ref(&(end..self.lent_to)),
                    &users,
                );
                self.lent_to = end;
            }
        }
        extra.len = len;
        extra.entry.inspect(|&entry| account.each_ledger(|ledger| ledger.resize(entry, len)));
        account.count(Tally { live_bytes: len as isize - from as isize, ..Tally::default() });
        lender.poison(self.range.clone(), from, len);
        Ok(())
    }
}

fn users(Streams { own, others }: &mut Streams) -> Vec<User> {
    others.get_mut().iter().chain([&*own]).cloned().map(User::Stream).collect()
}

impl Drop for Growable {
    /// The pages join the heap, and `pooled` then frees them as it would any block's.
    fn drop(&mut self) {
        let (heap, pages, mut node) = (self.pooled.heap(), self.range.start..self.lent_to, None);
        if heap.account.lender.paged {
            heap.account.lender.vacate(self.range.clone(), || {
                let adopt = || heap.state.lock().index.adopt(pages.clone(), pages.clone());
                node = (!pages.is_empty()).then(adopt);
                pages.len()
            });
        }
        self.pooled.node = node.unwrap_or(self.pooled.node);
    }
}

impl fmt::Debug for Growable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Growable").field("max_len", &self.max_len).finish()
    }
}
