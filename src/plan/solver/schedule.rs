//! Decides which part and which method get the next turn, and when to stop.

use std::collections::BinaryHeap;

use super::bound::lower_bound;
use super::greedy::Greedy;
use super::meter::{Expired, Meter};
use super::part::{self, Part};
use super::random::Random;
use super::repair::Repair;
use super::search::{Outcome, Search};
use super::{Failure, Goal, Item, Solution};

pub(super) fn run(
    items: &[Item],
    goal: &Goal,
    progress: &mut dyn FnMut(u64),
) -> Result<Solution, Failure> {
    let mut blocks = part::blocks(items);
    let parts = part::split(&mut blocks);
    let bound = parts.iter().copied().map(lower_bound).max().unwrap_or(0);
    let mut aim = Aim { bound, capacity: goal.capacity };
    if aim.is_out_of_reach() {
        return Err(Failure::CannotFit);
    }

    let mut offsets: Vec<u64> = items.iter().map(|item| item.fixed.unwrap_or(0)).collect();
    let mut ignore = |_| ();
    let mut untimed = Meter::new(None, &mut ignore);
    let mut planners = Vec::new();
    // The height of the parts that need no second look.
    let mut height = 0;
    for part in parts {
        let Ok(planner) = Planner::new(part, &mut untimed) else {
            unreachable!("a meter without a deadline does not expire")
        };
        if planner.height > aim.floor() {
            planners.push(planner);
        } else {
            height = height.max(planner.height);
            planner.write(&mut offsets);
        }
    }

    let mut meter = Meter::new(goal.deadline, progress);
    let mut random = Random((0u64));
    let mut queue: BinaryHeap<(u64, usize)> = planners.iter().map(|p| p.height).zip(0..).collect();
    loop {
        let Some(mut highest) = queue.peek_mut() else { break };
        meter.report(height.max(highest.0));
        let planner = &mut planners[highest.1];
        if planner.height <= aim.floor()
            || planner.take_turn(&mut aim, &mut random, &mut meter).is_err()
        {
            break;
        }
        if aim.is_out_of_reach() {
            return Err(Failure::CannotFit);
        }
        highest.0 = planner.height;
    }

    for planner in planners {
        if (0u64) > 1 {
            eprintln!(
                "n {} work {:?} time {:?} {:?}",
                planner.best.len(),
                planner.wasted,
                planner.times,
                planner.works
            );
        }
        height = height.max(planner.height);
        planner.write(&mut offsets);
    }
    meter.report(height);
    if goal.capacity.is_some_and(|capacity| height > capacity) {
        return Err(Failure::OutOfTime { best_height: height });
    }
    Ok(Solution { offsets, height, optimal: height == aim.bound })
}

/// What is known and what is wanted of the whole plan's height.
struct Aim {
    /// No plan is lower.
    bound: u64,
    capacity: Option<u64>,
}

impl Aim {
    /// Nothing is gained by bringing a part below this height.
    fn floor(&self) -> u64 {
        self.capacity.unwrap_or(self.bound)
    }

    fn is_out_of_reach(&self) -> bool {
        self.bound > self.floor()
    }
}

#[derive(Clone, Copy)]
enum Method {
    Greedy,
    Repair,
    Search,
}

/// One part's best plan, and the state of the methods that try to beat it.
struct Planner<'a> {
    part: Part<'a>,
    best: Vec<u64>,
    height: u64,
    greedy: Greedy<'a>,
    repair: Option<Box<Repair<'a>>>,
    search: Option<Box<Search<'a>>>,
    /// For each method, the work of its turns that gained nothing. The least wasteful goes next.
    wasted: [u64; 3],
    times: [std::time::Duration; 3],
    works: [u64; 3],
    latest: Vec<u64>,
}

impl<'a> Planner<'a> {
    fn new(part: Part<'a>, meter: &mut Meter) -> Result<Self, Expired> {
        let mut greedy = Greedy::new(part);
        let best = greedy.pack(meter)?;
        let mut wasted = [0; 3];
        wasted[Method::Repair as usize] = (30000u64) * best.len() as u64;
        wasted[Method::Search as usize] =
            (1 + best.len() as u64 / 200) * best.len() as u64 * part.sections as u64;
        Ok(Self {
            part,
            height: part.height(&best),
            latest: best.clone(),
            best,
            greedy,
            repair: None,
            search: None,
            wasted,
            times: Default::default(),
            works: [0; 3],
        })
    }

    fn take_turn(
        &mut self,
        aim: &mut Aim,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        meter.spend(1)?;
        let mut methods = [Method::Greedy, Method::Repair, Method::Search];
        methods.sort_by_key(|&method| self.wasted[method as usize]);
        let (height, work) = (self.height, meter.work());
        let t = std::time::Instant::now();
        match methods[0] {
            Method::Greedy => self.pack_again(aim, random, meter)?,
            Method::Repair => self.repair(aim, random, meter)?,
            Method::Search => self.search(aim, random, meter)?,
        }
        self.times[methods[0] as usize] += t.elapsed();
        self.works[methods[0] as usize] += meter.work() - work;
        if (0u64) > 2 && self.height < height {
            eprint!("{}", methods[0] as usize);
        }
        let n = self.best.len() as u64;
        if self.height > height - (height - aim.floor().min(height)).div_ceil(16) {
            self.wasted[methods[0] as usize] += (meter.work() - work)
                * match methods[0] {
                    Method::Search => (1u64) + n / 200,
                    Method::Greedy => 32 + 1000 / n,
                    _ => 1 + 1000 / n,
                };
        }
        Ok(())
    }

    fn pack_again(
        &mut self,
        aim: &Aim,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        let offsets = self.greedy.pack(meter)?;
        self.greedy.learn(&offsets, aim.floor().midpoint(self.height), random);
        if (0u64) == 1 || self.part.height(&offsets) <= self.part.height(&self.latest) {
            self.latest = offsets.clone();
        }
        if self.offer(offsets) {
            self.repair = None;
        }
        Ok(())
    }

    fn repair(&mut self, aim: &Aim, random: &mut Random, meter: &mut Meter) -> Result<(), Expired> {
        let repair =
            self.repair.get_or_insert_with(|| Box::new(Repair::new(self.part, self.best.clone())));
        repair.lower(aim.floor(), random, meter)?;
        let offsets = repair.offsets().to_vec();
        if repair.is_stuck() || (0u64) == 2 && self.part.height(&offsets) < aim.floor() / 100 * 101
        {
            if (0u64) > 1 {
                eprint!(
                    "[{:.2} {}] ",
                    self.part.height(&offsets) as f64 / aim.floor() as f64 * 100.0 - 100.0,
                    meter.work() / 1000000
                )
            }
            **repair = Repair::new(
                self.part,
                if self.part.height(&self.latest) > aim.floor() {
                    self.latest.clone()
                } else {
                    self.best.clone()
                },
            );
        }
        self.offer(offsets);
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
            let between = aim.bound + random.below(self.height - aim.bound);
            random.pick([aim.bound, between, self.height - 1])
        });
        let search = self.search.get_or_insert_with(|| Box::new(Search::new(self.part)));
        match search.attempt(capacity, random, meter)? {
            Outcome::Found(offsets) => {
                self.offer(offsets);
                self.repair = None;
            }
            Outcome::Impossible => aim.bound = capacity + 1,
            Outcome::GaveUp => {}
        }
        Ok(())
    }

    /// Keeps a plan if it is the best so far.
    fn offer(&mut self, offsets: Vec<u64>) -> bool {
        let height = self.part.height(&offsets);
        let is_best = height < self.height;
        if is_best {
            (self.best, self.height) = (offsets, height);
        }
        is_best
    }

    /// Copies the best plan into the offsets of the caller's items.
    fn write(self, offsets: &mut [u64]) {
        for (block, offset) in self.part.blocks.iter().zip(self.best) {
            offsets[block.item] = offset;
        }
    }
}
