//! A plan in which blocks can be moved by chains of evictions.

use std::collections::BinaryHeap;
use std::mem;

use super::super::meter::{Expired, Meter, depth};
use super::super::part::{Block, Part, align_up};
use super::super::random::Random;
use super::neighbours::Neighbours;

/// The offset of a block that has no place.
const NOWHERE: u64 = u64::MAX;

/// Areas are scaled to this many bits to make prices.
const PRICE_BITS: u32 = 28;

/// Prices stop growing here, so that those of all 2^24 blocks add up to less than [`PRICELESS`].
const MAX_PRICE: i64 = 1 << 38;

/// The price of a fixed block.
const PRICELESS: i64 = i64::MAX;

/// A move ignores blocks that are this many times cheaper than the one that moves. They would
/// hardly sway its choice, and there are so many of them that they would take most of its time.
const NEGLIGIBLE: i64 = 512;

/// A price rises by a random amount up to this multiple of itself. It takes steep rises for a
/// small block that keeps losing its place to outbid a large one within a short chain.
const MAX_RISE: u64 = 3;

/// The work of a move apart from what its neighbours add.
const MOVE_WORK: usize = 64;

/// The work of a neighbour for each level of the sort, which it enters twice.
const SORT_WORK: usize = 4;

pub(super) struct Layout<'a> {
    part: Part<'a>,
    /// The blocks that take part.
    pub members: Neighbours,
    pub offsets: Vec<u64>,
    /// What it costs to evict each block. It starts as the block's area and grows whenever the
    /// block evicts others, so that a chain does not go round in circles.
    prices: Vec<i64>,
    /// The evicted blocks by price. Cheap ones wait until the dear ones have stopped moving.
    evicted: BinaryHeap<(i64, usize)>,
    /// The blocks that the chain has moved, with the offset and price that each had before it.
    moved: Vec<(usize, u64, i64)>,
    is_moved: Vec<bool>,
}

impl<'a> Layout<'a> {
    pub fn new(part: Part<'a>, members: Neighbours, offsets: Vec<u64>) -> Self {
        let area = |block: &Block| u128::from(block.size) * u128::from(block.span.len());
        let largest = part.blocks.iter().map(area).max().unwrap_or(1);
        let shift = (largest.ilog2() + 1).saturating_sub(PRICE_BITS);
        let price = |block: &Block| match block.fixed {
            Some(_) => PRICELESS,
            None => (area(block) >> shift) as i64 + 1,
        };
        Self {
            part,
            members,
            prices: part.blocks.iter().map(price).collect(),
            evicted: BinaryHeap::new(),
            moved: Vec::new(),
            is_moved: vec![false; offsets.len()],
            offsets,
        }
    }

    pub fn top(&self, block: usize) -> u64 {
        self.offsets[block] + self.part.blocks[block].size
    }

    /// The height of the members, between chains.
    pub fn height(&self) -> u64 {
        let tops = self.members.all().map(|block| self.top(block));
        tops.max().unwrap_or(0)
    }

    /// Whether `block`, which has a place, takes any of the `size` bytes from `offset`.
    pub fn is_in_the_way(&self, block: usize, offset: u64, size: u64) -> bool {
        self.offsets[block] < offset + size && offset < self.top(block)
    }

    /// Takes a block out of the plan. This begins a chain, or continues one.
    pub fn evict(&mut self, block: usize) {
        if !mem::replace(&mut self.is_moved[block], true) {
            self.moved.push((block, self.offsets[block], self.prices[block]));
        }
        self.offsets[block] = NOWHERE;
        self.evicted.push((self.prices[block], block));
    }

    /// Puts the evicted blocks back under `ceiling`, in at most `patience` moves that evict others.
    /// Returns whether all have a place.
    pub fn put_back(
        &mut self,
        ceiling: u64,
        mut patience: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<bool, Expired> {
        let blocks = self.part.blocks;
        let mut nearby = Vec::new();
        while let Some(&(price, index)) = self.evicted.peek() {
            let block = &blocks[index];
            self.members.during(block.span, &mut nearby);
            meter.spend(MOVE_WORK + SORT_WORK * nearby.len() * depth(nearby.len()))?;
            nearby.retain(|&other| self.offsets[other] != NOWHERE);

            let min_price = if patience > 0 { price / NEGLIGIBLE } else { 0 };
            let obstacles = nearby.iter().copied().filter(|&other| self.prices[other] >= min_price);
            let Some(offset) = self.cheapest_place(block, obstacles, ceiling, random) else {
                return Ok(false);
            };
            nearby.retain(|&other| self.is_in_the_way(other, offset, block.size));
            if !nearby.is_empty() {
                if patience == 0 {
                    return Ok(false);
                }
                patience -= 1;
                let rise = 1 + random.below(price as u64 * MAX_RISE) as i64;
                self.prices[index] = MAX_PRICE.min(price + rise);
            }
            self.evicted.pop();
            self.offsets[index] = offset;
            nearby.iter().for_each(|&other| self.evict(other));
        }
        Ok(true)
    }

    /// Ends the chain: keeps its moves if every block has a place, and undoes them if not.
    pub fn end_chain(&mut self) {
        let has_failed = !self.evicted.is_empty();
        self.evicted.clear();
        for (block, offset, mut price) in self.moved.drain(..) {
            if has_failed {
                self.offsets[block] = offset;
                // A part of the rise stays, so that the next chain knows which blocks are awkward.
                price *= (self.prices[block] / price).isqrt().isqrt();
            }
            self.prices[block] = price;
            self.is_moved[block] = false;
        }
    }

    /// The offset under `ceiling` at which the obstacles in the way cost least, if the fixed ones
    /// leave any. That is the lowest gap if there is one. Other ties are broken at random.
    fn cheapest_place(
        &self,
        block: &Block,
        obstacles: impl Iterator<Item = usize>,
        ceiling: u64,
        random: &mut Random,
    ) -> Option<u64> {
        // The offsets at which the cost changes, as the block slides up past the obstacles.
        let mut changes = Vec::with_capacity(2 * obstacles.size_hint().1.unwrap_or(0) + 1);
        for other in obstacles {
            let meets = (self.offsets[other] + 1).saturating_sub(block.size);
            let price = self.prices[other];
            changes.extend([(meets, price), (self.top(other), -price)]);
        }
        changes.sort_unstable_by_key(|&(offset, _)| offset);
        changes.push((u64::MAX, 0));

        let last = ceiling.checked_sub(block.size)?;
        let mut cheapest = None;
        let mut least = (i128::from(PRICELESS), 0);
        let (mut from, mut cost) = (0, 0);
        for (until, change) in changes {
            let offset = align_up(from, block.alignment);
            if offset > last || least.0 == 0 {
                break;
            }
            if offset < until && cost <= least.0 {
                let bid = (cost, random.below(u64::MAX));
                if bid < least {
                    (cheapest, least) = (Some(offset), bid);
                }
            }
            from = until;
            cost += i128::from(change);
        }
        cheapest
    }
}
