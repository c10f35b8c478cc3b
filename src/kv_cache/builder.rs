//! Making a cache.

#![forbid(unsafe_code)]

use super::cache::KvCache;
use super::index::{Blocks, Tier, Window};
use super::layout::Layout;
use super::storage::{Owner, Slab, Store};
use crate::device::{Stream, Streams};
use crate::error::{Result, error};
use crate::pool::Pool;

/// Options for a [`KvCache`].
#[derive(Debug)]
#[must_use]
pub struct KvCacheBuilder {
    pool: Pool,
    layout: Layout,
    max_blocks: Option<usize>,
    window: Option<usize>,
    keep_first: usize,
    lower: Option<KvCache>,
    null_block: bool,
    zeroed: bool,
    saves_prefixes: bool,
    stream: Option<Stream>,
}

impl KvCache {
    /// Starts with the default options. Each token has `token_bytes` in each of `planes`: usually
    /// two planes for each layer, of its KV heads × their width × the element's size.
    pub fn builder(pool: &Pool, planes: usize, token_bytes: usize) -> KvCacheBuilder {
        let builder = KvCacheBuilder {
            pool: pool.clone(),
            layout: Layout { runs: Default::default(), block_tokens: 16 },
            max_blocks: None,
            window: None,
            keep_first: 0,
            lower: None,
            null_block: false,
            zeroed: true,
            saves_prefixes: false,
            stream: None,
        };
        builder.more_planes(planes, token_bytes)
    }
}

impl KvCacheBuilder {
    /// Adds planes of another size, as where keys are wider than values. They are numbered after
    /// the earlier ones.
    pub fn more_planes(mut self, planes: usize, token_bytes: usize) -> Self {
        self.layout.add(planes, token_bytes);
        self
    }

    /// The tokens in a block; 16 by default. FlashAttention wants a multiple of 256.
    pub fn block_tokens(mut self, tokens: usize) -> Self {
        self.layout.block_tokens = tokens;
        self
    }

    /// The most blocks that the cache may have, cached prefixes included. With neither this nor a
    /// limit, idle prefixes keep to a quarter of the device's memory.
    ///
    /// On a device with pages the cache reserves addresses for this many when it is built. By
    /// default a device's first cache gets enough for twice the pool's limit, up to half of the
    /// capacity, and later caches get fewer. So set this if you will raise the limit, or build more
    /// than a few caches on one device.
    pub fn max_blocks(mut self, blocks: usize) -> Self {
        self.max_blocks = Some(blocks);
        self
    }

    /// Says that a token attends to no more than so many tokens before it. A hit then needs only
    /// the blocks in the window that ends there. Whenever a sequence grows, it forgets the blocks that
    /// lie more than a block before the window, so it can always be cut by a block's tokens.
    pub fn window(mut self, tokens: usize) -> Self {
        self.window = Some(tokens);
        self
    }

    /// Keeps the blocks of each sequence's first `tokens` for good, as attention sinks need. They
    /// are never forgotten, and a hit needs them as well as its window.
    pub fn keep_first(mut self, tokens: usize) -> Self {
        self.keep_first = tokens;
        self
    }

    /// Copies blocks to `lower` before they are evicted, and back on a hit. It has the same planes
    /// and block tokens, is usually on another device, and may spill in turn.
    ///
    /// A cache is the lower tier of one other at a time, since equal tokens have other keys in
    /// other layers or models. For the same reason it forgets its prefixes when it gets its next
    /// cache. Several lower tiers can share a pool.
    pub fn spill_to(mut self, lower: &KvCache) -> Self {
        self.lower = Some(lower.clone());
        self
    }

    /// Whether the [null block](KvCache::null_block) is made at once, and not when a plane or a table
    /// is first asked for.
    pub fn null_block(mut self, wanted: bool) -> Self {
        self.null_block = wanted;
        self
    }

    /// Whether slots that no token has been written to read as zeros, as they do by default. Without
    /// that they hold left-overs: another tenant's keys, or NaN that survives a kernel's mask.
    pub fn zeroed(mut self, zeroed: bool) -> Self {
        self.zeroed = zeroed;
        self
    }

    /// Whether idle prefixes are saved when the pool [sleeps](Pool::sleep). As many as there is room for wake
    /// with it. By default they go to the lower tier, or are lost, since they can fill all of a limit.
    pub fn save_prefixes(mut self, saved: bool) -> Self {
        self.saves_prefixes = saved;
        self
    }

    /// The stream that the blocks belong to, in place of the device's own.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.stream = Some(stream.clone());
        self
    }

    /// Makes the cache. It holds no memory yet, but for a null block.
    ///
    /// # Errors
    /// `InvalidInput` if a size is 0, for a stream of another device, or for a lower tier that has
    /// other planes or is taken. `Overflow` if a block's
    /// size does. `OutOfMemory` if the pool lacks the addresses.
    pub fn build(self) -> Result<KvCache> {
        let Self { pool, layout, max_blocks, window, lower, zeroed, stream, .. } = self;
        let (device, sleep) = (pool.device(), &pool.state().sleep);
        sleep.check()?;
        if layout.has_zero() || max_blocks == Some(0) || window == Some(0) {
            return Err(error!(
                InvalidInput,
                "no size of a KV cache may be 0: {layout:?}, max_blocks {max_blocks:?}, window {window:?}"
            ));
        }
        let stride = layout.checked_block_bytes().and_then(|it| device.alignment().round_up(it));
        let stride = stride.ok_or_else(|| error!(Overflow, "a KV block overflows: {layout:?}"))?;
        if let Some(stream) = &stream {
            Stream::check(device.stream(), stream)?;
            device.note_stream(stream);
        }
        let stream = stream.or(device.stream().cloned());
        let streams = stream.as_ref().map(|it| Streams::of_cache(it).sleeping_with(Some(sleep)));
        let window = Window {
            first: self.keep_first.div_ceil(layout.block_tokens),
            last: window.map_or(usize::MAX, |tokens| tokens.div_ceil(layout.block_tokens)),
        };
        let lower = lower.map(|cache| cache.0);
        let slab = Slab::new(pool.state(), stride, max_blocks)?;
        let blocks = Blocks::new(slab.geometry, streams.is_some(), sleep.clone());
        let blocks = match &lower {
            Some(lower) => above(lower, &layout, blocks)?,
            None => Tier::lowest(blocks),
        };
        blocks.lock().index.windowed |= self.window.is_some();
        let store = Owner::new(pool, lower.clone(), |ticket| Store {
            slab,
            ticket,
            layout,
            window,
            zeroed,
            saves_prefixes: self.saves_prefixes,
            discards: 0.into(),
            null_block: Default::default(),
            blocks,
            streams,
            lower: lower.map(|lower| lower.store()),
        });
        let cache = KvCache(store);
        if std::mem::take(&mut cache.0.blocks.lock().index.has_lost_a_tier) {
            cache.clear();
        }
        if self.null_block {
            cache.0.ensure_null_block()?;
        }
        Ok(cache)
    }
}

/// The tier of a cache with this `layout` that spills to `lower`.
fn above(lower: &Store, layout: &Layout, blocks: Blocks) -> Result<Tier> {
    if lower.layout != *layout {
        return Err(error!(InvalidInput, "cannot spill from {layout:?} to {:?}", lower.layout));
    }
    lower.blocks.add_upper(blocks).ok_or_else(|| {
        error!(
            InvalidInput,
            "another KV cache spills to that one; build a lower tier for each, in one pool if need be"
        )
    })
}
