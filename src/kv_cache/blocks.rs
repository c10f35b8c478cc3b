//! The state of every block: live, idle or spare. Numbers in, numbers out.

#![forbid(unsafe_code)]

use super::eviction::Eviction;
use super::prefixes::{NodeId, Prefixes};
use crate::pool::Unused;

/// In a table, in place of a block that has been forgotten.
pub const NO_BLOCK: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Block {
    /// The tables that have it.
    users: u64,
    node: Option<NodeId>,
}

pub struct Blocks {
    blocks: Vec<Block>,
    /// The most recently freed come last, and are used first.
    spare: Vec<u32>,
    /// The fewest blocks that have been spare at any time since the last tick of `trim_after`, and
    /// since the tick before.
    rested: [usize; 2],
    /// The spare blocks that requests under way are counting on. A trim and other caches leave them.
    pub awaited: usize,
    /// How many blocks are to be evicted before the pool's free pages are traded for new ones.
    evictions_owed: usize,
    /// How often a table has let go of blocks.
    pub releases: u64,
    pub prefixes: Prefixes,
    eviction: Eviction,
    stats: KvStats,
}

/// A [`KvCache`](super::KvCache)'s figures at one moment. Counts run from when it was built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KvStats {
    live: usize,
    idle: usize,
    spare: usize,
    prompt_tokens: u64,
    hit_tokens: u64,
    evictions: u64,
}

impl KvStats {
    /// The blocks that sequences use. Only these are live bytes of the pool.
    pub fn live_blocks(&self) -> usize {
        self.live
    }

    /// The blocks that are kept only for later lookups.
    pub fn idle_blocks(&self) -> usize {
        self.idle
    }

    /// The blocks that have memory and no contents.
    pub fn spare_blocks(&self) -> usize {
        self.spare
    }

    pub(super) fn unused_blocks(&self) -> usize {
        self.idle + self.spare
    }

    /// The tokens of all prompts that were looked up.
    pub fn prompt_tokens(&self) -> u64 {
        self.prompt_tokens
    }

    /// Those of them that were found.
    pub fn hit_tokens(&self) -> u64 {
        self.hit_tokens
    }

    /// The cached blocks that were given up for memory.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }
}

impl Blocks {
    pub fn new() -> Self {
        let (blocks, spare, rested, prefixes, stats) = Default::default();
        let (awaited, evictions_owed, releases, eviction) = (0, 0, 0, Eviction::new());
        Self { blocks, spare, rested, awaited, evictions_owed, releases, prefixes, eviction, stats }
    }

    pub fn stats(&self) -> KvStats {
        KvStats { idle: self.eviction.len, spare: self.spare.len(), ..self.stats }
    }

    /// The blocks that are not live, roughly in the order in which they would go.
    pub fn unused(&self) -> impl Iterator<Item = u32> {
        self.spare.iter().rev().copied().chain(self.eviction.iter())
    }

    fn take_spare(&mut self, count: usize) -> Vec<u32> {
        let left = self.spare.len().saturating_sub(count);
        self.rested = self.rested.map(|rested| rested.min(left));
        self.spare.drain(left..).rev().collect()
    }

    /// Takes up to `count` blocks of that `kind`, whose memory is to go back.
    pub fn surrender(&mut self, count: usize, kind: Unused) -> Vec<u32> {
        let kept = if kind == Unused::Any { 0 } else { self.awaited };
        if let Unused::Cached | Unused::Any = kind {
            self.evict_for(count + kept);
            self.put_off_trading();
        }
        self.take_spare(count.min(self.spare.len().saturating_sub(kept)))
    }

    /// Whether to trade the pool's free pages for new blocks before evicting idle ones. Those pages
    /// may be left from one large request, or be wanted again at the next step, and only taking
    /// them shows which.
    pub fn may_trade(&self) -> bool {
        self.evictions_owed == 0
    }

    /// The pool has no pages to spare, so the cache evicts as many blocks as it has before it tries
    /// to trade again.
    pub fn put_off_trading(&mut self) {
        self.evictions_owed = self.stats.live + self.eviction.len;
    }

    /// One tick of `trim_after`. Gives how many blocks have been spare for two ticks.
    pub fn tick(&mut self) -> usize {
        let [for_one, for_two] = self.rested;
        self.rested = [self.spare.len() - for_two, for_one - for_two];
        for_two
    }

    /// Puts neighbours together, so that their pages go back in few calls.
    pub fn sort_spare(&mut self) {
        self.spare.sort_unstable();
    }

    pub fn add_spare(&mut self, blocks: impl DoubleEndedIterator<Item = u32>) {
        self.spare.extend(blocks.rev());
    }

    /// Evicts idle blocks until `count` are spare, or none is left.
    fn evict_for(&mut self, count: usize) {
        while self.spare.len() < count
            && let Some(victim) = self.eviction.victim()
        {
            let (node, before) = (self.blocks[victim as usize].node, self.eviction.len);
            let Self { prefixes, blocks, eviction, spare, .. } = self;
            let node = node.expect("an idle block is cached");
            prefixes.remove(node, |block| uncache(block, blocks, eviction, spare));
            self.stats.evictions += (before - self.eviction.len) as u64;
        }
    }

    pub fn clear(&mut self, name: &str) {
        let Self { prefixes, blocks, eviction, spare, .. } = self;
        prefixes.clear(name, |block| uncache(block, blocks, eviction, spare));
    }

    /// Makes `count` spare or idle blocks live, with one user each, if there are so many.
    pub fn issue(&mut self, count: usize) -> Option<Vec<u32>> {
        if self.stats().unused_blocks() < count {
            return None;
        }
        let missing = count.saturating_sub(self.spare.len());
        self.evictions_owed = self.evictions_owed.saturating_sub(missing);
        self.evict_for(count);
        let taken = self.take_spare(count);
        for &block in &taken {
            if self.blocks.len() <= block as usize {
                self.blocks.resize(block as usize + 1, Block::default());
            }
            debug_assert!(matches!(self.blocks[block as usize], Block { users: 0, node: None }));
            self.blocks[block as usize].users = 1;
        }
        self.stats.live += count;
        Some(taken)
    }

    /// Gives each of these live or cached blocks one more user.
    pub fn share(&mut self, table: &[u32]) {
        for &number in table {
            let block = &mut self.blocks[number as usize];
            block.users += 1;
            if block.users == 1 {
                self.eviction.remove(number);
                self.stats.live += 1;
            }
        }
    }

    /// Takes one user from each. The last goes first, so that it is evicted before its parent.
    pub fn release(&mut self, table: &[u32], returning: bool) {
        self.releases += u64::from(!table.is_empty());
        for &number in table.iter().rev() {
            let block = &mut self.blocks[number as usize];
            block.users -= 1;
            let node = block.node.map(|node| self.prefixes.node(node));
            let returning = node.map(|node| {
                node.returning |= returning;
                node.returning
            });
            if block.users == 0 {
                self.stats.live -= 1;
                match returning {
                    Some(returning) => self.eviction.push(number, returning),
                    None => self.spare.push(number),
                }
            }
        }
    }

    /// How many of a block's users have to copy it, if so many `writers` are to write it.
    pub fn copies(&self, block: u32, writers: usize) -> usize {
        let Block { users, node } = self.blocks[block as usize];
        writers - usize::from(node.is_none() && writers == users as usize)
    }

    /// The cached blocks at the start of `prompt`, short of its last token, each with one more
    /// user; and whether the prompt is a returning one.
    pub fn lookup(
        &mut self,
        root: NodeId,
        prompt: &[u32],
        block_tokens: usize,
    ) -> (Vec<u32>, bool) {
        self.eviction.now += u64::from(!prompt.is_empty());
        let (mut table, mut returning) = (Vec::new(), false);
        let (mut node, mut hash) = (Some(root), self.prefixes.node(root).hash);
        for tokens in prompt.chunks_exact(block_tokens) {
            hash = self.prefixes.extend(hash, tokens);
            returning |= self.eviction.is_return(hash);
            node = node.and_then(|parent| self.prefixes.child(parent, hash, tokens));
            table.extend(node.map(|node| self.prefixes.node(node).block));
        }
        table.truncate(prompt.len().saturating_sub(1) / block_tokens);
        self.share(&table);
        self.stats.prompt_tokens += prompt.len() as u64;
        self.stats.hit_tokens += (table.len() * block_tokens) as u64;
        (table, returning)
    }

    /// Caches the blocks of a prefix, each with its tokens. Where the tree has a block for the same
    /// tokens already, that one stays.
    pub fn publish<'a>(&mut self, root: NodeId, prefix: impl Iterator<Item = (&'a [u32], u32)>) {
        if self.prefixes.name(root).is_none() {
            return;
        }
        let (mut node, mut end, mut twins) = (root, None, Vec::new());
        for (tokens, block) in prefix {
            let hash = self.prefixes.node(node).hash;
            let hash = self.prefixes.extend(hash, tokens);
            if let Some(child) = self.prefixes.child(node, hash, tokens) {
                let cached = self.prefixes.node(child).block;
                twins.extend((cached != block).then_some(cached));
                node = child;
            } else if block != NO_BLOCK
                && self.blocks[block as usize].node.is_none()
                && let Some(child) = self.prefixes.insert(node, hash, tokens, block)
            {
                self.blocks[block as usize].node = Some(child);
                (node, end) = (child, Some(hash));
            } else {
                break;
            }
        }
        // They lead to this sequence's blocks, so they count as used just now.
        self.share(&twins);
        self.release(&twins, false);
        end.inspect(|&hash| self.eviction.note_end(hash, self.blocks.len()));
    }

    /// Panics unless every invariant holds.
    pub fn check(&self) {
        self.prefixes.check();
        let count = |wanted: fn(&&Block) -> bool| self.blocks.iter().filter(wanted).count();
        assert_eq!(count(|block| block.users > 0), self.stats.live);
        assert_eq!(count(|block| block.node.is_some()), self.prefixes.len());
        assert_eq!(count(|block| block.users == 0 && block.node.is_some()), self.eviction.len);
        let mut unused: Vec<_> = self.unused().collect();
        assert!(
            unused.iter().all(|&at| self.blocks.get(at as usize).is_none_or(|it| it.users == 0))
        );
        unused.sort_unstable();
        unused.dedup();
        assert_eq!(unused.len(), self.spare.len() + self.eviction.len);
    }
}

/// A block has left the tree. If it is live, it stays with its users.
fn uncache(number: u32, blocks: &mut [Block], eviction: &mut Eviction, spare: &mut Vec<u32>) {
    let block = &mut blocks[number as usize];
    block.node = None;
    if block.users == 0 {
        eviction.remove(number);
        spare.push(number);
    }
}
