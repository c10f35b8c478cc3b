//! Making a cache.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::blocks::Blocks;
use super::cache::KvCache;
use super::store::{Layout, Store};
use crate::device::{Stream, Streams};
use crate::error::{Result, error};
use crate::pool::{Pool, Slab};
use crate::sync::Lock;

/// Options for a [`KvCache`].
#[derive(Debug)]
#[must_use]
pub struct KvCacheBuilder {
    pool: Pool,
    layout: Layout,
    max_blocks: Option<usize>,
    zeroed: bool,
    stream: Option<Stream>,
}

impl KvCache {
    /// Starts with the default options. Each token has `token_bytes` in each of `planes`: usually
    /// two planes for each layer, of its KV heads × their width × the element's size.
    pub fn builder(pool: &Pool, planes: usize, token_bytes: usize) -> KvCacheBuilder {
        let layout = Layout { planes, token_bytes, block_tokens: 16 };
        KvCacheBuilder { pool: pool.clone(), layout, max_blocks: None, zeroed: false, stream: None }
    }
}

impl KvCacheBuilder {
    /// The tokens in a block; 16 by default. FlashAttention wants a multiple of 256.
    pub fn block_tokens(mut self, tokens: usize) -> Self {
        self.layout.block_tokens = tokens;
        self
    }

    /// The most blocks that the cache may have, cached prefixes included. Set it if the pool has no
    /// limit, or the cache will keep every prefix.
    ///
    /// On a device with pages the cache sets addresses aside for this many. By default that is
    /// twice the limit or an eighth of the capacity, whichever is more, but at most half of the
    /// pool's longest vacant range. It stays as it is when the limit moves.
    pub fn max_blocks(mut self, blocks: usize) -> Self {
        self.max_blocks = Some(blocks);
        self
    }

    /// Whether each new block is filled with zeros. Otherwise the slots that no token has been
    /// written to have left-overs, which may be NaN to a kernel that reads whole blocks. Either
    /// way, slots that were cut off by [`truncate`](super::Sequence::truncate) keep what was
    /// written.
    pub fn zeroed(mut self, zeroed: bool) -> Self {
        self.zeroed = zeroed;
        self
    }

    /// The stream that the blocks belong to, in place of the device's own.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.stream = Some(stream.clone());
        self
    }

    /// Makes the cache. It holds no memory yet. If free pages may be in the way of its addresses,
    /// the pool is [trimmed](Pool::trim) first.
    ///
    /// # Errors
    /// `InvalidInput` if a size is 0, or for a stream of another device. `Overflow` if a block's
    /// size does. `OutOfMemory` if the pool lacks the addresses. Otherwise as that trim.
    pub fn build(self) -> Result<KvCache> {
        let Self { pool, layout, max_blocks, zeroed, stream } = self;
        let (Layout { planes, token_bytes, block_tokens }, device) = (layout, pool.device());
        if [planes, token_bytes, block_tokens, max_blocks.unwrap_or(1)].contains(&0) {
            return Err(error!(InvalidInput, "no size of a KV cache may be 0: {layout:?}"));
        }
        let bytes = planes.checked_mul(token_bytes).and_then(|it| it.checked_mul(block_tokens));
        let stride = bytes.and_then(|bytes| device.alignment().round_up(bytes));
        let stride = stride.ok_or_else(|| error!(Overflow, "a KV block overflows: {layout:?}"))?;
        if let Some(stream) = &stream {
            Stream::check(device.stream(), stream)?;
            device.note_stream(stream);
        }
        let stream = stream.or(device.stream().cloned());
        let streams = stream.as_ref().map(Streams::new);
        let (slab, blocks) =
            (Slab::new(&pool, stride, max_blocks, stream)?, Lock::new(Blocks::new()));
        let store = Arc::new(Store { layout, zeroed, blocks, streams, slab });
        store.slab.register(Arc::<Store>::downgrade(&store));
        Ok(KvCache(store))
    }
}
