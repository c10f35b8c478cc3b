//! The one table of a family's blocks that are freed by address.

#![forbid(unsafe_code)]

use std::sync::OnceLock;

use foldhash::HashMap;

use crate::block::BlockView;
use crate::lender::PoolId;
use crate::pool::blocks::{GrowableBlock, PoolBlock, Pooled};
use crate::pool::heap::{MAX_THREAD_HEAPS, heap_number};
use crate::sync::{ForkDelay, Lock, Rank};

/// A [`PoolBlock`] or a [`GrowableBlock`], for [`Pool::block_into_raw`](crate::Pool::block_into_raw).
#[derive(Debug)]
pub struct RawBlock(pub(super) Kind);

#[derive(Debug)]
pub(super) enum Kind {
    Fixed(PoolBlock),
    /// Boxed, so that an entry is no larger than a `PoolBlock`.
    Growable(Box<GrowableBlock>),
}

static_assertions::assert_eq_size!(RawBlock, PoolBlock);

impl From<PoolBlock> for RawBlock {
    #[inline]
    fn from(block: PoolBlock) -> Self {
        Self(Kind::Fixed(block))
    }
}

impl From<GrowableBlock> for RawBlock {
    fn from(block: GrowableBlock) -> Self {
        Self(Kind::Growable(Box::new(block)))
    }
}

impl RawBlock {
    #[inline]
    pub(in crate::pool) fn view(&self) -> BlockView<'_> {
        match &self.0 {
            Kind::Fixed(block) => block.view(),
            Kind::Growable(block) => block.view(),
        }
    }

    pub(in crate::pool) fn pooled(&mut self) -> &mut Pooled {
        match &mut self.0 {
            Kind::Fixed(block) => &mut block.owner,
            Kind::Growable(block) => &mut block.owner.pooled,
        }
    }

    /// Whether `pool` or one of its descendants served the block.
    pub(in crate::pool) fn counts_in(&mut self, pool: PoolId) -> bool {
        self.pooled().heap().pool.lineage().any(|it| it.id == pool)
    }
}

/// A block's address, and whose the block is: the user's, or that of one of this crate's bridges,
/// such as the allocator of ONNX Runtime. Neither can free the other's blocks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::pool) struct Key {
    pub address: usize,
    pub is_of_bridge: bool,
}

type Shard = Lock<HashMap<Key, RawBlock>>;

/// Threads that have parted for different heaps have different shards too. A thread looks in its
/// own first, since most blocks are freed where they were made.
#[derive(Default)]
pub(in crate::pool) struct RawTable([OnceLock<Shard>; MAX_THREAD_HEAPS]);

impl RawTable {
    #[inline]
    pub fn keep(&self, key: Key, block: RawBlock) {
        let own = &self.0[heap_number()];
        let shard = own.get().unwrap_or_else(|| {
            let _delay = ForkDelay::new();
            own.get_or_init(|| Lock::new(Rank::RawBlocks, HashMap::default()))
        });
        let _none = shard.lock().insert(key, block);
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.0.iter().filter_map(OnceLock::get)
    }

    #[inline]
    pub fn take(&self, key: Key) -> Option<RawBlock> {
        if let Some(own) = self.0[heap_number()].get()
            && let Some(block) = own.lock().remove(&key)
        {
            return Some(block);
        }
        self.take_from_any(key)
    }

    #[cold]
    fn take_from_any(&self, key: Key) -> Option<RawBlock> {
        self.shards().find_map(|shard| shard.lock().remove(&key))
    }

    /// Gives up the user's blocks that count in `pool`.
    pub fn take_all_of(&self, pool: PoolId) -> Vec<RawBlock> {
        let mut taken = Vec::new();
        for shard in self.shards() {
            let mut shard = shard.lock();
            let own = shard.extract_if(|key, block| !key.is_of_bridge && block.counts_in(pool));
            taken.extend(own.map(|(_, block)| block));
        }
        taken
    }

    /// Keeps every block live for good.
    pub fn leak(&self) {
        for shard in self.shards() {
            shard.lock().drain().for_each(std::mem::forget);
        }
    }

    pub fn for_each(&self, mut work: impl FnMut(&mut RawBlock)) {
        for shard in self.shards() {
            shard.lock().values_mut().for_each(&mut work);
        }
    }

    pub fn with<R>(&self, key: Key, work: impl FnOnce(&RawBlock) -> R) -> Option<R> {
        for shard in self.shards() {
            if let Some(block) = shard.lock().get(&key) {
                return Some(work(block));
            }
        }
        None
    }
}
