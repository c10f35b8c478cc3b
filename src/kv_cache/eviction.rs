//! Which idle block goes first.
//!
//! The least recently used, except that the blocks of *returning* sequences age more slowly: a
//! conversation that has come back once is likelier to come back again, and sooner. Time counts
//! lookups.

#![forbid(unsafe_code)]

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

#[derive(Clone, Copy, Default)]
struct Link {
    older: u32,
    newer: u32,
    since: u64,
    returning: bool,
}

pub struct Eviction {
    pub now: u64,
    /// By block.
    links: Vec<Link>,
    /// The oldest and the newest idle block of the ordinary kind, and of the returning kind.
    queues: [[u32; 2]; 2],
    pub len: usize,
    /// When each prefix was published that nobody has continued yet, by its hash. An entry outlives
    /// the blocks, and a collision costs only a worse guess.
    ends: HashMap<u64, u64>,
    ends_in_order: VecDeque<(u64, u64)>,
    returns: u64,
    mean_return: f64,
}

impl Eviction {
    pub fn new() -> Self {
        let (ends, ends_in_order, links) = Default::default();
        let queues = [[NONE; 2]; 2];
        Self { now: 0, links, queues, len: 0, ends, ends_in_order, returns: 0, mean_return: 0.0 }
    }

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

    /// Adds a block that has become idle.
    pub fn push(&mut self, block: u32, returning: bool) {
        if self.links.len() <= block as usize {
            self.links.resize(block as usize + 1, Link::default());
        }
        let [oldest, newest] = &mut self.queues[usize::from(returning)];
        let older = std::mem::replace(newest, block);
        *if older == NONE { oldest } else { &mut self.links[older as usize].newer } = block;
        self.links[block as usize] = Link { older, newer: NONE, since: self.now, returning };
        self.len += 1;
    }

    pub fn remove(&mut self, block: u32) {
        let Link { older, newer, returning, .. } = self.links[block as usize];
        let [oldest, newest] = &mut self.queues[usize::from(returning)];
        *if older == NONE { oldest } else { &mut self.links[older as usize].newer } = newer;
        *if newer == NONE { newest } else { &mut self.links[newer as usize].older } = older;
        self.len -= 1;
    }

    pub fn victim(&self) -> Option<u32> {
        let age = |block: &u32| {
            let link = self.links[*block as usize];
            let age = self.now - link.since;
            let slowed = (age / SLOWER).max(age.saturating_sub(self.mean_return as u64));
            (if link.returning { slowed } else { age }, !link.returning)
        };
        self.queues.iter().map(|[oldest, _]| *oldest).filter(|&block| block != NONE).max_by_key(age)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let some = |block| Some(block).filter(|&block| block != NONE);
        let newer = move |&block: &u32| some(self.links[block as usize].newer);
        self.queues.iter().flat_map(move |[oldest, _]| std::iter::successors(some(*oldest), newer))
    }
}
