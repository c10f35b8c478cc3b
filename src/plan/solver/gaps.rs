//! Plans a trace in which some blocks have gaps: times at which they use only some of their bytes,
//! or none. Another block may use the idle bytes meanwhile.
//!
//! The gaps cut a block into *pieces*, which must all keep the block's one offset. Here `a` is two
//! pieces, and `b` fits between them:
//!
//! ```text
//!   offset
//!     ^   aaaa bbbb aaaa
//!     |   aaaa bbbb aaaa
//!     +-------------------> time
//! ```
//!
//! The rest of the solver knows only *solid* blocks, which have no gaps. But once `a` has an
//! offset, its pieces are just solid blocks at fixed offsets, and it does know those. So a plan is
//! made in two steps:
//!
//! 1. `place` takes some of the blocks one by one, and gives each the lowest offset that is free.
//! 2. `complete` has the rest of the solver plan the other blocks around their pieces.
//!
//! `improve` repeats this with the blocks in new orders, and keeps the lowest plan. It does not try
//! every plan, so a plan is proven optimal only if it reaches the lower bound.
//!
//! *Work* is the solver's measure of time: a count of steps, which `Meter` keeps. A block's
//! *urgency* is its priority in `place`: the logarithm of its size, lifetime or both.

use std::collections::BTreeMap;
use std::ops::Range;

use super::bound::lower_bound;
use super::meter::{Expired, Meter, depth};
use super::order::{DOUBLING, Measure};
use super::part::{self, Part, align_up};
use super::problem::{Item, Solution};
use super::random::{Random, luby};
use super::repair::Neighbours;
use super::schedule;

/// The work for each block that `complete` gets in the first round. Some later rounds get 2, 4, 8
/// and more times as much, by the Luby sequence.
const ROUND_WORK: u64 = 4000;

/// The most that one random boost adds to an urgency. With that much, a block is placed as early as
/// one four times its size.
const MAX_BOOST: u64 = 2 * DOUBLING as u64;

/// A block gets a boost if it ends in the top quarter of the distance from the height that is aimed
/// at to that of the best plan. This is the 4 of that quarter.
const OVERFLOW: u64 = 4;

/// The most barred ranges that `place` keeps for one block: 16 MiB of them.
const MAX_BARRED: usize = 1 << 20;

/// The bytes of an item that are in use for a time. Neither range is empty.
#[derive(Clone)]
pub(in super::super) struct Piece {
    pub time: Range<u64>,
    pub bytes: Range<u64>,
}

/// For each item that has gaps, its pieces in the order of time.
pub(in super::super) type Pieces = BTreeMap<usize, Vec<Piece>>;

/// The first plan found within `capacity`, or else the lowest found before the deadline. `None` if
/// the lower bound is above `capacity`.
pub(super) fn run(
    items: &[Item],
    pieces: &Pieces,
    capacity: Option<u64>,
    meter: &mut Meter,
) -> Option<Solution> {
    let mut blocks = part::blocks(items);
    let problem = Problem { items, pieces, parts: part::split(&mut blocks) };
    let bound = problem.lower_bound();
    // The height that is aimed at. A plan this low ends the search.
    let floor = capacity.unwrap_or(bound);
    if bound > floor {
        return None;
    }
    // For a quick first plan, every block without a fixed offset is taken as solid.
    let mut best = problem.complete(&problem.given(), None, 0, meter)?;
    // Whether or not the deadline cuts it short, the best plan stands.
    let _ = improve(&problem, &mut best, floor, capacity, meter);
    let height = problem.height(&best);
    Some(Solution { offsets: best, height, optimal: height == bound })
}

/// Looks for plans lower than `best`, until one is no higher than `floor` or time runs out.
///
/// Each round picks an order for the blocks, and makes three kinds of plan:
///
/// 1. `place` takes the blocks that have gaps, and `complete` the rest.
/// 2. `complete` takes every block as solid. This wins where the gaps are of little use.
/// 3. `place` takes every block. This wins where blocks with gaps must fit into one another.
fn improve(
    problem: &Problem,
    best: &mut Vec<u64>,
    floor: u64,
    capacity: Option<u64>,
    meter: &mut Meter,
) -> Result<(), Expired> {
    let mut random = Random::default();
    let mut height = problem.height(best);
    // Keeps `plan` if it is the lowest so far. Returns the best height, or `None` if that is low
    // enough to stop.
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
        // The first round takes the largest blocks first. Later ones shuffle that order a little.
        let mut urgencies = problem.urgencies(round.min(1) * MAX_BOOST, &mut random);
        round += 1;
        for places_gapped in [true, false] {
            let is_chosen = |item| places_gapped && problem.pieces.contains_key(&item);
            let offsets = problem.place(is_chosen, &urgencies, meter)?;
            if offer(problem.complete(&offsets, capacity, work, meter), meter).is_none() {
                return Ok(());
            }
        }
        // The third kind is quick, so it is repeated for as much work as the first two had. Blocks
        // that end up near the top get a boost, so that the next pass places them earlier.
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
    /// The items, taken as solid, in groups that are never live at the same time as each other.
    parts: Vec<Part<'a>>,
}

impl Problem<'_> {
    /// The offsets that need no choosing: those of fixed items and of empty ones.
    fn given(&self) -> Vec<Option<u64>> {
        self.items.iter().map(|item| item.fixed.or((item.size == 0).then_some(0))).collect()
    }

    /// An urgency for each item, with a random boost of less than `noise`.
    fn urgencies(&self, noise: u64, random: &mut Random) -> Vec<u64> {
        let (measure, mut urgencies) = (random.pick(Measure::ALL), vec![0; self.items.len()]);
        for block in self.parts.iter().flat_map(|part| part.blocks) {
            urgencies[block.item] = u64::from(measure.urgency(block)) + random.below(noise);
        }
        urgencies
    }

    /// An item's pieces. One without gaps is a single piece.
    fn pieces(&self, index: usize) -> impl Iterator<Item = Piece> {
        let (Item { lower, upper, size, .. }, listed) =
            (self.items[index], self.pieces.get(&index));
        let whole = listed.is_none().then_some(Piece { time: lower..upper, bytes: 0..size });
        listed.into_iter().flatten().cloned().chain(whole)
    }

    /// An item's pieces as solid items of their own, which are fixed if `offset` is given.
    fn apart(&self, index: usize, offset: Option<u64>) -> impl Iterator<Item = Item> {
        let alignment = self.items[index].alignment;
        self.pieces(index).map(move |Piece { time, bytes }| Item {
            lower: time.start,
            upper: time.end,
            size: bytes.end - bytes.start,
            // A piece that starts 64 bytes into its block is aligned to 64 at most.
            alignment: 1 << (alignment | bytes.start).trailing_zeros(),
            fixed: offset.map(|offset| offset + bytes.start),
        })
    }

    fn height(&self, offsets: &[u64]) -> u64 {
        let sized = self.items.iter().zip(offsets).filter(|(item, _)| item.size > 0);
        sized.map(|(item, offset)| offset + item.size).max().unwrap_or(0)
    }

    /// A height that no plan can go below: what the pieces would need even if each could have an
    /// offset of its own.
    fn lower_bound(&self) -> u64 {
        let items = self.items.iter().enumerate();
        let apart: Vec<_> = items.flat_map(|(index, item)| self.apart(index, item.fixed)).collect();
        let lowest: Vec<_> = self.items.iter().map(|item| item.fixed.unwrap_or(0)).collect();
        let mut blocks = part::blocks(&apart);
        part::split(&mut blocks).into_iter().map(lower_bound).fold(self.height(&lowest), u64::max)
    }

    /// Gives an offset to each item that has none in `offsets`. Those are planned as solid blocks,
    /// around the pieces of the others, with `work` for each block and piece.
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

    /// Gives each chosen item, the most urgent first, the lowest offset at which none of its pieces
    /// overlaps a piece that is already placed. Fixed items keep their offsets.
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

    /// As `place`, for the items of one part.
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
            // For each two pieces that are live together, one of this block and one that is placed,
            // note the range of offsets at which this block would make them overlap.
            barred.clear();
            for other in nearby.iter().map(|&at| part.blocks[at].item) {
                let Some(offset) = offsets[other] else { continue };
                for Piece { time, bytes } in self.pieces(other) {
                    let later = &own[own.partition_point(|piece| piece.time.end <= time.start)..];
                    for piece in later.iter().take_while(|piece| piece.time.start < time.end) {
                        let meets = (offset + bytes.start + 1).saturating_sub(piece.bytes.end);
                        barred
                            .push((meets, (offset + bytes.end).saturating_sub(piece.bytes.start)));
                        if barred.len() == MAX_BARRED {
                            meter.spend(MAX_BARRED * depth(MAX_BARRED))?;
                            halve(&mut barred);
                        }
                    }
                }
            }
            meter.spend((1 + nearby.len() + barred.len()) * depth(barred.len()))?;
            // Start at 0, and step over every barred range that the offset falls in.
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

/// Brings a full list of barred ranges down to half. Most are repeats. If too many are not, the
/// highest are joined into one: that bars some offsets that are free, so the plan is still valid.
fn halve(barred: &mut Vec<(u64, u64)>) {
    barred.sort_unstable();
    barred.dedup();
    let highest = barred.drain(barred.len().min(MAX_BARRED / 2)..);
    let joined = highest.reduce(|(start, end), (_, other)| (start, end.max(other)));
    barred.extend(joined);
}
