//! Looks for a good fusion by hill climbing, and has `search` plan the blocks that it leaves.
//!
//! A fusion is better the fewer different spans its roots have. That is because a seam that belongs in
//! a perfect plan makes a block that fuses again, while a chance match makes one that fits nothing.
//!
//! Each step undoes the seams around one moment, fuses those blocks afresh, and keeps the result
//! unless it is worse.

use super::super::bound::lower_bound;
use super::super::meter::{Expired, Meter};
use super::super::part::{self, Part, Span};
use super::super::problem::Item;
use super::super::random::{Random, luby};
use super::super::search::{Outcome, Search};
use super::forest::Forest;
use super::seams::Root;

/// The first fusion makes only one in so many of a round's seams, so that sure ones come first.
const CAUTION: usize = 4;

/// The work that a turn spends on changes.
const TURN_WORK: u64 = 1 << 21;

/// One change in so many is kept although it leaves one more span, as a way out of a dead end.
const LENIENCE: u64 = 30;

/// One in so many of the seams that a change could reach is left alone, so that changes differ.
const SPARED: u64 = 8;

/// The attempts of the search in the shortest turn.
const ATTEMPTS: u64 = 4;

/// A fusion is started afresh when its forest has so many nodes for each block.
const MAX_GROWTH: usize = 64;

pub(in super::super) struct Fusion<'a> {
    part: Part<'a>,
    forest: Forest,
    roots: Vec<Root>,
    /// The blocks that are fixed or specially aligned, and so never fuse.
    apart: Vec<Root>,
    turns: u64,
}

impl<'a> Fusion<'a> {
    pub fn new(part: Part<'a>, random: &mut Random, meter: &mut Meter) -> Result<Self, Expired> {
        let (mut roots, mut apart) = (Vec::new(), Vec::new());
        for (node, block) in (0..).zip(part.blocks) {
            let can_fuse = block.fixed.is_none() && block.alignment == part.grain;
            let root = Root { span: block.span, size: part.padded(block), node };
            if can_fuse { roots.push(root) } else { apart.push(root) }
        }
        let mut forest = Forest::new(part.blocks.len());
        forest.fuse(&mut roots, CAUTION, None, random, meter)?;
        Ok(Self { part, forest, roots, apart, turns: 0 })
    }

    /// A plan within `capacity`, if this turn finds one.
    pub fn take_turn(
        &mut self,
        capacity: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<Option<Vec<u64>>, Expired> {
        if self.forest.nodes() > MAX_GROWTH * self.part.blocks.len() {
            *self = Self { turns: self.turns, ..Self::new(self.part, random, meter)? };
        }
        let end = meter.work() + TURN_WORK;
        while self.turns > 0 && spans(&self.roots) > 1 && meter.work() < end {
            self.change(random, meter)?;
        }
        self.turns += 1;
        self.search(capacity, ATTEMPTS * luby(self.turns), random, meter)
    }

    /// Takes the roots apart that meet at one moment, and fuses them anew unless that is worse.
    fn change(&mut self, random: &mut Random, meter: &mut Meter) -> Result<(), Expired> {
        meter.spend(self.roots.len())?;
        let chosen = self.roots[random.below(self.roots.len() as u64) as usize];
        let Span { start, end } = chosen.span;
        let moment = random.pick([self.forest.seam(chosen).unwrap_or(start), start, end]);
        let (mut waiting, mut roots, mut barred) = (self.roots.clone(), Vec::new(), None);
        while let Some(root) = waiting.pop() {
            let is_opened = match self.forest.seam(root) {
                None => false,
                Some(seam) if seam == moment => {
                    // Left to itself, the same seam would mostly be made again.
                    barred = random.pick([barred, Some((moment, root.size))]);
                    true
                }
                _ if root == chosen => true,
                _ if root.span.start == moment || root.span.end == moment => random.below(2) == 0,
                _ => self.forest.has_seam(root, moment, meter)? && random.below(SPARED) > 0,
            };
            if is_opened { waiting.extend(self.forest.members(root)) } else { roots.push(root) }
        }
        let nodes = self.forest.nodes();
        self.forest.fuse(&mut roots, 1, barred, random, meter)?;
        if spans(&roots) <= spans(&self.roots) + usize::from(random.below(LENIENCE) == 0) {
            self.roots = roots;
        } else {
            self.forest.truncate(nodes);
        }
        Ok(())
    }

    fn search(
        &self,
        capacity: u64,
        attempts: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<Option<Vec<u64>>, Expired> {
        meter.spend(self.part.blocks.len())?;
        let roots = [&self.roots[..], &self.apart].concat();
        let item = |root: &Root| {
            let block = self.part.blocks.get(root.node as usize);
            Item {
                lower: root.span.start.into(),
                upper: root.span.end.into(),
                size: block.map_or(root.size, |block| block.size),
                alignment: block.map_or(self.part.grain, |block| block.alignment),
                fixed: block.and_then(|block| block.fixed),
            }
        };
        let mut blocks = part::blocks(&roots.iter().map(item).collect::<Vec<_>>());
        let mut offsets = vec![0; self.part.blocks.len()];
        for part in part::split(&mut blocks) {
            if lower_bound(part) > capacity {
                return Ok(None);
            }
            let mut search = Search::new(part);
            let mut outcomes = (0..attempts).map(|_| search.attempt(capacity, random, meter));
            let outcome = outcomes.find(|outcome| !matches!(outcome, Ok(Outcome::GaveUp)));
            let Some(Outcome::Found(plan)) = outcome.transpose()? else { return Ok(None) };
            for (block, offset) in part.blocks.iter().zip(plan) {
                self.forest.place(roots[block.item], offset, &mut offsets);
            }
        }
        Ok(Some(offsets))
    }
}

/// How many different spans the sorted `roots` have.
fn spans(roots: &[Root]) -> usize {
    roots.chunk_by(|a, b| a.span == b.span).count()
}
