//! Blocks that grow in place.

use super::block::Pooled;
use super::state::State;
use crate::block::{Backing, BlockOf, Owner, Sealed, Writable};
use crate::error::{Result, Size, error};

/// A pool block that changes its length without moving, such as a KV cache.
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
#[derive(Debug)]
pub struct Growable {
    pub(super) pooled: Pooled,
    pub(super) max_len: usize,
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
        if len == self.len {
            return Ok(());
        }
        let shared = self.owner.pooled.shared.clone();
        let resized = shared.change(|state| {
            state.resize(&self.owner.pooled, len)?;
            (self.len, self.owner.pooled.len) = (len, len);
            Ok(())
        });
        resized.inspect_err(|error| shared.note_failure(error))
    }
}

impl State {
    fn resize(&mut self, block: &Pooled, len: usize) -> Result<()> {
        let (device, claim) = (&*block.shared.device, self.index.range(block.node));
        let used = claim.start..claim.start + len;
        // Whatever stood in the way, it may have been memory that waits on a stream.
        if len > block.len && self.back(device, used.clone()) != Ok(true) {
            self.lanes.reclaim(&mut self.index, true)?;
            if !self.back(device, used.clone())? {
                return Err(self.over_limit(device, len - block.len));
            }
        }
        self.tails.insert(claim.start, used.end..claim.end);
        self.counts.resized(block.len, len);
        self.poison(block.shared.data, block.node, block.len, len);
        if let Some(entry) = block.extra.as_ref().and_then(|extra| extra.entry) {
            self.ledger.resize(entry, len);
        }
        Ok(())
    }
}
