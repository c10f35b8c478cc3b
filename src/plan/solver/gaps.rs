//! Plans blocks that have gaps, with methods that know only solid ones.
//!
//! Once a block with gaps has an offset, its pieces are just fixed blocks. So each round gives some
//! blocks their lowest free offsets, and has the rest planned around them. That search leaves plans
//! out, so only the lower bound proves anything.

use std::collections::BTreeMap;
use std::ops::Range;

use super::bound::lower_bound;
use super::meter::{Expired, Meter, depth};
use super::order::{DOUBLING, Measure};
use super::part::{self, Part, align_up};
use super::random::{Random, luby};
use super::repair::Neighbours;
use super::{Item, Solution, schedule};

/// The work that the shortest round may spend on each solid block.
const ROUND_WORK: u64 = 4000;

/// The most urgency that noise or one overflow adds: as if the block were four times as large.
const MAX_BOOST: u64 = 2 * DOUBLING as u64;

/// A block overflows if it lies in the top one in this many of the way down to the floor.
const OVERFLOW: u64 = 4;

/// The bytes of an item that are in use for a time. Neither range is empty.
#[derive(Clone)]
pub(in super::super) struct Piece {
    pub time: Range<u64>,
    pub bytes: Range<u64>,
}

/// For each item that has gaps, its pieces in the order of time.
pub(in super::super) type Pieces = BTreeMap<usize, Vec<Piece>>;

/// As [`schedule::run`].
pub(super) fn run(
    items: &[Item],
    pieces: &Pieces,
    capacity: Option<u64>,
    meter: &mut Meter,
) -> Option<Solution> {
    let mut blocks = part::blocks(items);
    let problem = Problem { items, pieces, parts: part::split(&mut blocks) };
    let bound = problem.lower_bound();
    let floor = capacity.unwrap_or(bound);
    if bound > floor {
        return None;
    }
    // The first plan ignores the gaps of the blocks that can move.
    let mut best = problem.complete(&problem.given(), None, 0, meter)?;
    // Whether or not the deadline cuts it short, the best plan stands.
    let _ = improve(&problem, &mut best, floor, capacity, meter);
    let height = problem.height(&best);
    Some(Solution { offsets: best, height, optimal: height == bound })
}

/// Each round places first the blocks with gaps, then none, and then all.
fn improve(
    problem: &Problem,
    best: &mut Vec<u64>,
    floor: u64,
    capacity: Option<u64>,
    meter: &mut Meter,
) -> Result<(), Expired> {
    let mut random = Random::default();
    let mut height = problem.height(best);
    // Returns the best height, unless that is low enough.
    let mut offer = |plan: Option<Vec<u64>>, meter: &mut Meter| {
        if let Some(plan) = plan.filter(|plan| problem.height(plan) < height) {
            (height, *best) = (problem.height(&plan), plan);
        }
        meter.report(height);
        (height > floor).then_some(height)
    };
    let mut round = 0;
    while offer(None, meter).is_some() {
        let work = ROUND_WORK * luby(round);
        let mut urgencies = problem.urgencies(round.min(1) * MAX_BOOST, &mut random);
        round += 1;
        for places_gapped in [true, false] {
            let is_chosen = |item| places_gapped && problem.pieces.contains_key(&item);
            let offsets = problem.place(is_chosen, &urgencies, meter)?;
            if offer(problem.complete(&offsets, capacity, work, meter), meter).is_none() {
                return Ok(());
            }
        }
        // Blocks that end up on top are placed earlier in the next pass.
        let end = meter.work() + 2 * work * problem.items.len() as u64;
        while meter.work() < end {
            let plan: Vec<u64> =
                problem.place(|_| true, &urgencies, meter)?.into_iter().flatten().collect();
            let Some(height) = offer(Some(plan.clone()), meter) else { return Ok(()) };
            let target = height - (height - floor) / OVERFLOW;
            for ((item, offset), urgency) in problem.items.iter().zip(plan).zip(&mut urgencies) {
                if offset + item.size >= target {
                    *urgency += random.below(MAX_BOOST);
                }
            }
        }
    }
    Ok(())
}

struct Problem<'a> {
    items: &'a [Item],
    pieces: &'a Pieces,
    /// The items, as if they were solid.
    parts: Vec<Part<'a>>,
}

impl Problem<'_> {
    /// The offsets that need no choosing: those of fixed items and of empty ones.
    fn given(&self) -> Vec<Option<u64>> {
        self.items.iter().map(|item| item.fixed.or((item.size == 0).then_some(0))).collect()
    }

    fn urgencies(&self, noise: u64, random: &mut Random) -> Vec<u64> {
        let (measure, mut urgencies) = (random.pick(Measure::ALL), vec![0; self.items.len()]);
        for block in self.parts.iter().flat_map(|part| part.blocks) {
            urgencies[block.item] = u64::from(measure.urgency(block)) + random.below(noise);
        }
        urgencies
    }

    fn pieces(&self, index: usize) -> impl Iterator<Item = Piece> {
        let (Item { lower, upper, size, .. }, listed) =
            (self.items[index], self.pieces.get(&index));
        let whole = listed.is_none().then_some(Piece { time: lower..upper, bytes: 0..size });
        listed.into_iter().flatten().cloned().chain(whole)
    }

    /// An item's pieces as items of their own.
    fn apart(&self, index: usize, offset: Option<u64>) -> impl Iterator<Item = Item> {
        let alignment = self.items[index].alignment;
        self.pieces(index).map(move |Piece { time, bytes }| Item {
            lower: time.start,
            upper: time.end,
            size: bytes.end - bytes.start,
            alignment: 1 << (alignment | bytes.start).trailing_zeros(),
            fixed: offset.map(|offset| offset + bytes.start),
        })
    }

    fn height(&self, offsets: &[u64]) -> u64 {
        let sized = self.items.iter().zip(offsets).filter(|(item, _)| item.size > 0);
        sized.map(|(item, offset)| offset + item.size).max().unwrap_or(0)
    }

    /// What the pieces would need even if they could move apart.
    fn lower_bound(&self) -> u64 {
        let items = self.items.iter().enumerate();
        let apart: Vec<_> = items.flat_map(|(index, item)| self.apart(index, item.fixed)).collect();
        let lowest: Vec<_> = self.items.iter().map(|item| item.fixed.unwrap_or(0)).collect();
        let mut blocks = part::blocks(&apart);
        part::split(&mut blocks).into_iter().map(lower_bound).fold(self.height(&lowest), u64::max)
    }

    /// Plans the items that have no offset, as solid blocks, with this much `work` for each.
    fn complete(
        &self,
        offsets: &[Option<u64>],
        capacity: Option<u64>,
        work: u64,
        meter: &mut Meter,
    ) -> Option<Vec<u64>> {
        let (free, placed): (Vec<_>, Vec<_>) =
            (0..offsets.len()).partition(|&index| offsets[index].is_none());
        let mut all: Vec<_> = offsets.iter().map(|offset| offset.unwrap_or(0)).collect();
        if !free.is_empty() {
            let pieces = placed.into_iter().flat_map(|index| self.apart(index, offsets[index]));
            let solid: Vec<_> = free.iter().map(|&index| self.items[index]).chain(pieces).collect();
            let work = work * solid.len() as u64;
            let solution = meter.lend(work, |meter| schedule::run(&solid, capacity, meter))?;
            free.into_iter().zip(solution.offsets).for_each(|(index, at)| all[index] = at);
        }
        Some(all)
    }

    /// Gives the chosen items their lowest free offsets, the most urgent first.
    fn place(
        &self,
        is_chosen: impl Fn(usize) -> bool,
        urgencies: &[u64],
        meter: &mut Meter,
    ) -> Result<Vec<Option<u64>>, Expired> {
        let mut offsets = self.given();
        for &part in &self.parts {
            self.place_part(part, &is_chosen, urgencies, &mut offsets, meter)?;
        }
        Ok(offsets)
    }

    fn place_part(
        &self,
        part: Part,
        is_chosen: impl Fn(usize) -> bool,
        urgencies: &[u64],
        offsets: &mut [Option<u64>],
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        meter.spend(part.blocks.len() * depth(part.blocks.len()))?;
        let members = (0..part.blocks.len())
            .filter(|&at| part.blocks[at].fixed.is_some() || is_chosen(part.blocks[at].item));
        let neighbours = Neighbours::new(part, members);
        let mut order: Vec<_> = (neighbours.all().filter(|&at| part.blocks[at].fixed.is_none()))
            .map(|at| (urgencies[part.blocks[at].item], at))
            .collect();
        order.sort_unstable();

        let (mut nearby, mut barred) = (Vec::new(), Vec::new());
        for block in order.into_iter().rev().map(|(_, at)| &part.blocks[at]) {
            neighbours.during(block.span, &mut nearby);
            let own: Vec<_> = self.pieces(block.item).collect();
            // The offsets at which one of the block's pieces would meet another's.
            barred.clear();
            for other in nearby.iter().map(|&at| part.blocks[at].item) {
                let Some(offset) = offsets[other] else { continue };
                for Piece { time, bytes } in self.pieces(other) {
                    let later = &own[own.partition_point(|piece| piece.time.end <= time.start)..];
                    for piece in later.iter().take_while(|piece| piece.time.start < time.end) {
                        let meets = (offset + bytes.start + 1).saturating_sub(piece.bytes.end);
                        barred
                            .push((meets, (offset + bytes.end).saturating_sub(piece.bytes.start)));
                    }
                }
            }
            meter.spend((1 + nearby.len() + barred.len()) * depth(barred.len()))?;
            barred.sort_unstable();
            let mut offset = 0;
            for &(start, end) in &barred {
                if (start..end).contains(&offset) {
                    offset = align_up(end, block.alignment);
                }
            }
            offsets[block.item] = Some(offset);
        }
        Ok(())
    }
}
