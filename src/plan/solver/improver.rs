//! One part's best plan, and the methods that take turns to beat it.

use super::fuse::Fusion;
use super::greedy::Greedy;
use super::meter::{Expired, Meter};
use super::part::Part;
use super::random::Random;
use super::repair::Descent;
use super::search::{Outcome, Search};

/// Around this many blocks, repair overtakes the exact search as the most likely to gain.
const SEARCHABLE: u64 = 512;

/// A part is tight if its sections hold this much of its peak on average, in percent. Few plans of
/// it are good, and local moves seldom find them.
const TIGHT: u128 = 90;

/// In a tight part, the search and fusion are worth their time up to this many times more blocks.
const TIGHT_REACH: u64 = 8;

/// Greedy passes soon have little left to give, so they get this many times less work.
const GREEDY_HANDICAP: u64 = 8;

/// A turn is a success if it goes at least one in this many of the way to the floor.
const NOTABLE_GAIN: u64 = 16;

/// What is known and what is wanted of the whole plan's height.
pub(super) struct Aim {
    /// No plan is lower.
    pub bound: u64,
    pub capacity: Option<u64>,
}

impl Aim {
    /// Nothing is gained by bringing a part below this height.
    pub fn floor(&self) -> u64 {
        self.capacity.unwrap_or(self.bound)
    }

    pub fn is_out_of_reach(&self) -> bool {
        self.bound > self.floor()
    }
}

#[derive(Clone, Copy)]
enum Method {
    Greedy,
    Repair,
    Search,
    Fuse,
}

impl Method {
    const ALL: [Self; 4] = [Self::Greedy, Self::Repair, Self::Search, Self::Fuse];

    /// What a unit of fruitless work adds to the method's debt, in a part of so many blocks.
    fn handicap(self, blocks: u64, is_tight: bool) -> u64 {
        let blocks = if is_tight { blocks.div_ceil(TIGHT_REACH) } else { blocks };
        // In a small part the search gets nearly all the work, and in a large one nearly none.
        let when_small = 1 + (SEARCHABLE / blocks).pow(2).min(GREEDY_HANDICAP);
        match self {
            Self::Greedy => GREEDY_HANDICAP * when_small,
            Self::Repair => when_small,
            Self::Search | Self::Fuse => (1 + blocks / SEARCHABLE).pow(2).min(SEARCHABLE),
        }
    }
}

fn is_tight(part: Part) -> bool {
    let loads = part.loads(|block| part.padded(block)).into_iter().map(u128::from);
    let (sum, peak) = loads.fold((0, 0), |(sum, peak), load| (sum + load, peak.max(load)));
    100 * sum >= TIGHT * peak * part.sections as u128
}

#[derive(Clone)]
struct Plan {
    offsets: Vec<u64>,
    height: u64,
}

pub(super) struct Improver<'a> {
    part: Part<'a>,
    best: Plan,
    /// Whether a descent has started from `best`.
    has_descended: bool,
    /// Where descents start once one has failed to improve `best`, which may be a dead end.
    best_greedy: Plan,
    greedy: Greedy<'a>,
    // Boxed and made on demand, because there can be millions of parts.
    descent: Option<Box<Descent<'a>>>,
    search: Option<Box<Search<'a>>>,
    fusion: Option<Box<Fusion<'a>>>,
    /// For each method, its fruitless work so far. The one with the least debt goes next.
    debts: [u64; 4],
    is_tight: bool,
}

impl<'a> Improver<'a> {
    /// Starts from the first plan.
    pub fn new(part: Part<'a>, greedy: Greedy<'a>, offsets: Vec<u64>) -> Self {
        let best = Plan { height: part.height(&offsets), offsets };
        // One attempt of the search takes quadratic work, so the others get as much first.
        let blocks = part.blocks.len() as u64;
        let (is_tight, mut debts) = (is_tight(part), [0; 4]);
        let attempt = blocks * part.sections as u64 * Method::Search.handicap(blocks, is_tight);
        debts[Method::Search as usize] = attempt;
        debts[Method::Fuse as usize] = if is_tight { attempt / TIGHT_REACH } else { u64::MAX };
        Self {
            part,
            best_greedy: best.clone(),
            best,
            has_descended: false,
            greedy,
            descent: None,
            search: None,
            fusion: None,
            debts,
            is_tight,
        }
    }

    pub fn height(&self) -> u64 {
        self.best.height
    }

    /// Copies the best plan into the offsets of the caller's items.
    pub fn write(&self, offsets: &mut [u64]) {
        for (block, &offset) in self.part.blocks.iter().zip(&self.best.offsets) {
            offsets[block.item] = offset;
        }
    }

    /// Lets one method try to lower the plan, which is above the floor, or to raise the bound.
    pub fn take_turn(
        &mut self,
        aim: &mut Aim,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        let method = (Method::ALL.into_iter())
            .filter(|_| self.greedy.has_tried_every_measure())
            .min_by_key(|&method| self.debts[method as usize])
            .unwrap_or(Method::Greedy);
        let notable = self.height() - (self.height() - aim.floor()).div_ceil(NOTABLE_GAIN);
        let work_before = meter.work();
        match method {
            Method::Greedy => self.pack_again(aim.floor(), random, meter)?,
            Method::Repair => self.descend(aim.floor(), random, meter)?,
            Method::Search => self.search(aim, random, meter)?,
            Method::Fuse => self.fuse(aim.floor(), random, meter)?,
        }
        if self.height() > notable {
            let handicap = method.handicap(self.part.blocks.len() as u64, self.is_tight);
            self.debts[method as usize] += (meter.work() - work_before) * handicap;
        }
        Ok(())
    }

    fn pack_again(
        &mut self,
        floor: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        let offsets = self.greedy.pack(meter)?;
        self.greedy.learn(&offsets, floor.midpoint(self.height()), random);
        let height = self.part.height(&offsets);
        if height <= self.best_greedy.height {
            self.best_greedy = Plan { offsets: offsets.clone(), height };
        }
        if self.offer(offsets) {
            self.descent = None;
        }
        Ok(())
    }

    fn descend(
        &mut self,
        floor: u64,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        let mut descent = match self.descent.take() {
            Some(descent) => descent,
            None => {
                let start = if self.has_descended { &self.best_greedy } else { &self.best };
                self.has_descended = true;
                Box::new(Descent::new(
                    self.part,
                    start.offsets.clone(),
                    self.height() - floor,
                    meter,
                )?)
            }
        };
        descent.take_turn(floor, random, meter)?;
        if descent.height() < self.height() {
            self.offer(descent.complete(random, meter)?);
        }
        self.descent = (!descent.is_over(floor)).then_some(descent);
        Ok(())
    }

    fn search(
        &mut self,
        aim: &mut Aim,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        // The bound is often reachable, and a tight capacity prunes best. Just under the best plan
        // is where a proof can end the work. In between is where most gains are.
        let capacity = aim.capacity.unwrap_or_else(|| {
            let between = aim.bound + random.below(self.height() - aim.bound);
            random.pick([aim.bound, between, self.height() - 1])
        });
        let search = self.search.get_or_insert_with(|| Box::new(Search::new(self.part)));
        match search.attempt(capacity, random, meter)? {
            Outcome::Found(offsets) => {
                self.offer(offsets);
                self.descent = None;
            }
            Outcome::Impossible => aim.bound = capacity + 1,
            Outcome::GaveUp => {}
        }
        Ok(())
    }

    fn fuse(&mut self, floor: u64, random: &mut Random, meter: &mut Meter) -> Result<(), Expired> {
        let fusion = match &mut self.fusion {
            Some(fusion) => fusion,
            none => none.insert(Box::new(Fusion::new(self.part, random, meter)?)),
        };
        if let Some(offsets) = fusion.take_turn(floor, random, meter)? {
            self.offer(offsets);
        }
        Ok(())
    }

    /// Keeps a plan if it is the best so far, and returns whether it is.
    fn offer(&mut self, offsets: Vec<u64>) -> bool {
        let height = self.part.height(&offsets);
        let is_best = height < self.height();
        if is_best {
            self.best = Plan { offsets, height };
            self.has_descended = false;
        }
        is_best
    }
}
