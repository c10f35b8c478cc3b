//! Which idle block goes first.
//!
//! The least recently used, except that the blocks of *returning* sequences age more slowly: a
//! conversation that has come back once is likelier to come back again, and sooner. Time counts
//! lookups.

use std::collections::VecDeque;

use foldhash::HashMap;

const NONE: u32 = u32::MAX;
/// A returning block ages this many times more slowly, until it has gained the mean time that a
/// return takes. Beyond that its past says little, and a large cache comes close to plain LRU.
const SLOWER: u64 = 3;
/// The mean is over about this many returns.
const RETURNS: u64 = 256;
/// The ends that are remembered, at least: as many as there are blocks, if that is more.
const MIN_ENDS: usize = 4096;

/// What the lookups so far have shown. All the tiers of a cache share it.
#[derive(Default)]
pub struct History {
    pub now: u64,
    /// When each prefix was published that nobody has continued yet, by its hash. An entry outlives
    /// the blocks, and a collision costs only a worse guess.
    ends: HashMap<u64, u64>,
    ends_in_order: VecDeque<(u64, u64)>,
    returns: u64,
    mean_return: f64,
}

impl History {
    /// Notes that a published prefix ends at `hash`, in a cache of so many `blocks`.
    pub fn note_end(&mut self, hash: u64, blocks: usize) {
        self.ends.insert(hash, self.now);
        self.ends_in_order.push_back((hash, self.now));
        while self.ends_in_order.len() > blocks.max(MIN_ENDS)
            && let Some((hash, when)) = self.ends_in_order.pop_front()
        {
            if self.ends.get(&hash) == Some(&when) {
                self.ends.remove(&hash);
            }
        }
    }

    /// Whether a prompt with this prefix is the first to continue a published one.
    pub fn is_return(&mut self, hash: u64) -> bool {
        let Some(when) = self.ends.remove(&hash) else { return false };
        self.returns = (self.returns + 1).min(RETURNS);
        self.mean_return += ((self.now - when) as f64 - self.mean_return) / self.returns as f64;
        true
    }

    /// Of two blocks, the one with the higher rank is evicted first.
    fn rank(&self, Use { when, returning }: Use) -> (u64, bool) {
        let age = self.now - when;
        let slowed = (age / SLOWER).max(age.saturating_sub(self.mean_return as u64));
        (if returning { slowed } else { age }, !returning)
    }
}

/// A block's last use.
#[derive(Clone, Copy, Default)]
pub struct Use {
    pub when: u64,
    pub returning: bool,
}

#[derive(Clone, Copy, Default)]
struct Link {
    older: u32,
    newer: u32,
    used: Use,
    /// When it became idle, by [`Idle::clock`].
    since: u64,
}

/// The idle blocks of one tier, in two queues: the ordinary ones, and the returning ones.
pub struct Idle {
    /// By block.
    links: Vec<Link>,
    /// The oldest and the newest block of each queue.
    queues: [[u32; 2]; 2],
    pub len: usize,
    /// The time by a clock that all caches share, so that a pool can tell whose blocks are oldest.
    pub clock: u64,
}

impl Default for Idle {
    fn default() -> Self {
        Self { links: Vec::new(), queues: [[NONE; 2]; 2], len: 0, clock: 0 }
    }
}

impl Idle {
    pub fn push(&mut self, block: u32, used: Use) {
        let [_, newest] = self.queues[usize::from(used.returning)];
        self.insert(block, Link { older: newest, newer: NONE, used, since: self.clock });
        self.len += 1;
    }

    pub fn remove(&mut self, block: u32) {
        let Link { older, newer, used, .. } = self.links[block as usize];
        self.join(older, newer, used);
        self.len -= 1;
    }

    /// When the block that has been idle for longest became so.
    pub fn oldest(&self) -> Option<u64> {
        let heads = self.queues.iter().filter_map(|&[oldest, _]| self.links.get(oldest as usize));
        heads.map(|link| link.since).min()
    }

    /// Gives `new` the place of `old` in its queue.
    pub fn replace(&mut self, old: u32, new: u32) {
        self.insert(new, self.links[old as usize]);
    }

    /// Puts `block` between the two that `link` names.
    fn insert(&mut self, block: u32, link: Link) {
        if self.links.len() <= block as usize {
            self.links.resize(block as usize + 1, Link::default());
        }
        self.links[block as usize] = link;
        self.join(link.older, block, link.used);
        self.join(block, link.newer, link.used);
    }

    /// Makes two blocks neighbours in the queue for `used`. `NONE` stands for its end.
    fn join(&mut self, older: u32, newer: u32, used: Use) {
        let [oldest, newest] = &mut self.queues[usize::from(used.returning)];
        match older {
            NONE => *oldest = newer,
            _ => self.links[older as usize].newer = newer,
        }
        match newer {
            NONE => *newest = older,
            _ => self.links[newer as usize].older = older,
        }
    }

    pub fn last_use(&self, block: u32) -> Use {
        self.links[block as usize].used
    }

    /// The blocks in the order in which they would be evicted.
    pub fn victims(&self, history: &History) -> impl Iterator<Item = u32> {
        let mut heads = self.queues.map(|[oldest, _]| oldest);
        std::iter::from_fn(move || {
            let waiting = heads.iter_mut().filter(|block| **block != NONE);
            let head = waiting.max_by_key(|block| history.rank(self.last_use(**block)))?;
            Some(std::mem::replace(head, self.links[*head as usize].newer))
        })
    }
}
