//! Lowers a plan by local moves: a block that is too high takes the cheapest place below the
//! target, and the blocks that it evicts do the same, until all have a place or patience runs out.
//!
//! A chain of evictions touches only the blocks near the trouble, and a failed one is undone alone,
//! so a long trace with many tight spots is mended one spot at a time.

use std::collections::BinaryHeap;

use super::meter::{Expired, Meter, depth};
use super::neighbours::Neighbours;
use super::part::{Block, Part, align_up};
use super::random::{Random, luby};
use super::settle::settle;

/// The offset of a block that has been evicted.
const NOWHERE: u64 = u64::MAX;

/// The price of the largest block at the start of a chain is below 2 to this power.
const PRICE_BITS: u32 = 30;

/// Prices stop growing here, so that those of all 2^24 blocks add up to less than [`PRICELESS`].
const MAX_PRICE: i64 = 1 << 38;

/// The price of a fixed block.
const PRICELESS: i64 = i64::MAX;

pub(super) struct Repair<'a> {
    part: Part<'a>,
    neighbours: Neighbours<'a>,
    offsets: Vec<u64>,
    /// What it costs to evict each block. It starts as the block's area and grows whenever the
    /// block evicts others, so that a chain does not go round in circles.
    prices: Vec<i64>,
    /// For the blocks that the current chain has moved: the offset and price to go back to.
    moved: Vec<(usize, u64, i64)>,
    is_moved: Vec<bool>,
    /// The evicted blocks by price. Cheap ones wait until the dear ones have stopped moving.
    homeless: BinaryHeap<(i64, usize)>,
    /// Chains that have failed since the last one that succeeded.
    failures: u64,
    settled_at: u64,
    k: [u64; 12],
}

impl<'a> Repair<'a> {
    pub fn new(part: Part<'a>, offsets: Vec<u64>) -> Self {
        let pw = (100u64) as f64 / 100.0;
        let area = |block: &Block| {
            u128::from(block.size) * ((block.span.len() as f64).powf(pw) * 16.0) as u128
        };
        let largest = part.blocks.iter().map(area).max().unwrap_or(1);
        let shift = (largest.ilog2() + 1).saturating_sub(PRICE_BITS);
        let price = |block: &Block| match block.fixed {
            Some(_) => PRICELESS,
            None => (area(block) >> shift) as i64 + 1,
        };
        Self {
            part,
            neighbours: Neighbours::new(part),
            prices: part.blocks.iter().map(price).collect(),
            moved: Vec::new(),
            is_moved: vec![false; offsets.len()],
            homeless: BinaryHeap::new(),
            failures: 0,
            settled_at: 0,
            offsets,
            k: [
                (100u64),
                (8u64),
                (4u64),
                (0u64),
                (100u64),
                (12u64),
                (9u64),
                (0u64),
                (0u64),
                (0u64),
                (0u64),
                (0u64),
            ],
        }
    }

    /// The plan as it stands. It is valid between turns.
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    pub fn is_stuck(&self) -> bool {
        self.failures >= self.k[5]
    }

    /// Moves the highest blocks a step towards `floor`, and stops at the first that will not go.
    pub fn lower(
        &mut self,
        floor: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        let blocks = self.part.blocks;
        let height = self.part.height(&self.offsets);
        let target = height - (height - floor).div_ceil(self.k[1] + random.below(self.k[7]));
        let tops = blocks.iter().zip(&self.offsets).map(|(b, at)| at + b.size);
        let mut too_high: BinaryHeap<_> = tops.zip(0..).filter(|&(top, _)| top > target).collect();
        meter.spend(2 * blocks.len())?;

        while let Some((_, index)) = too_high.pop() {
            if self.offsets[index] + blocks[index].size <= target {
                continue;
            }
            if !self.chain(index, target, random, meter)? {
                self.failures += 1;
                self.settled_at += 1;
                if self.k[2] > 0 && self.settled_at % self.k[2] == 0 {
                    settle(self.part, &mut self.offsets, meter)?;
                }
                return Ok(());
            }
        }
        self.failures = 0;
        Ok(())
    }

    /// Brings block `first` under `target`, or changes nothing and returns false.
    fn chain(
        &mut self,
        first: usize,
        mut target: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<bool, Expired> {
        let mut patience = self.k[0] * luby(self.failures);
        let mut nearby = Vec::new();
        let top = self.offsets[first] + self.part.blocks[first].size;
        let mut relaxed = false;
        self.evict(first);
        let succeeded = loop {
            let Some((_, index)) = self.homeless.pop() else { break true };
            nearby.clear();
            nearby.extend(self.neighbours.of(index).filter(|&i| self.offsets[i] != NOWHERE));
            let dear: Vec<usize> = nearby
                .iter()
                .copied()
                .filter(|&o| self.prices[o] > self.prices[index] >> self.k[6])
                .collect();
            meter.spend(64 + 4 * nearby.len() + 4 * dear.len() * depth(dear.len()))?;

            let block = &self.part.blocks[index];
            let Some(offset) = self.cheapest_place(block, &dear, target, random) else {
                break false;
            };
            self.offsets[index] = offset;
            nearby.retain(|&other| {
                let at = self.offsets[other];
                at < offset + block.size && offset < at + self.part.blocks[other].size
            });
            if nearby.is_empty() {
                continue;
            }
            if patience == 0 && self.k[9] > 0 && !relaxed {
                relaxed = true;
                patience = self.k[0] * luby(self.failures);
                target = top + (top - target) * (self.k[9] - 1);
            }
            if patience == 0 {
                break false;
            }
            patience -= 1;
            let paid: i64 = nearby.iter().map(|&o| self.prices[o]).sum();
            nearby.iter().for_each(|&other| self.evict(other));
            let price = &mut self.prices[index];
            *price = MAX_PRICE.min(
                *price
                    + 1
                    + random.below(*price as u64 * self.k[4] / 100) as i64
                    + paid * self.k[10] as i64 / 100,
            );
        };

        self.homeless.clear();
        for (index, offset, price) in self.moved.drain(..) {
            self.is_moved[index] = false;
            self.prices[index] = match self.k[8] {
                0 => price,
                1 => price + (self.prices[index] - price).min(price) / 4,
                2 => ((price as f64).powf(0.9) * (self.prices[index] as f64).powf(0.1)) as i64,
                _ => {
                    if succeeded {
                        price
                    } else {
                        ((price as f64).powf(0.7) * (self.prices[index] as f64).powf(0.3)) as i64
                    }
                }
            };
            if !succeeded {
                self.offsets[index] = offset;
            }
        }
        Ok(succeeded && !relaxed)
    }

    fn evict(&mut self, index: usize) {
        if !std::mem::replace(&mut self.is_moved[index], true) {
            self.moved.push((index, self.offsets[index], self.prices[index]));
        }
        self.offsets[index] = NOWHERE;
        self.homeless.push((self.prices[index], index));
    }

    /// The offset under `target` at which the blocks in the way cost least, if fixed ones leave any.
    fn cheapest_place(
        &self,
        block: &Block,
        nearby: &[usize],
        target: u64,
        random: &mut Random,
    ) -> Option<u64> {
        // The offsets at which the cost changes, as the block slides up past its neighbours.
        let mut changes = Vec::with_capacity(2 * nearby.len() + 1);
        for &other in nearby {
            let (at, price) = (self.offsets[other], self.prices[other]);
            changes.push(((at + 1).saturating_sub(block.size), price));
            changes.push((at + self.part.blocks[other].size, -price));
        }
        changes.push((u64::MAX, 0));
        changes.sort_unstable_by_key(|&(offset, _)| offset);

        let mut cheapest = None;
        let mut least = i128::from(PRICELESS) - 1;
        let (mut offset, mut cost) = (0, 0);
        let mut ties = 0;
        for (next, change) in changes {
            if offset + block.size > target {
                break;
            }
            if offset < next {
                if cost < least {
                    (cheapest, least, ties) = (Some(offset), cost, 1);
                    if cost == 0 && self.k[3] != 1 {
                        break;
                    }
                } else if cost == least && self.k[3] > 0 {
                    ties += 1;
                    if random.below(ties) == 0 {
                        cheapest = Some(offset)
                    }
                }
                if next > target {
                    break;
                }
                offset = align_up(next, block.alignment);
            }
            cost += i128::from(change);
        }
        cheapest
    }
}
